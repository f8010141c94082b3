#include "client/cpp/internal/memory/kept_arena.h"

#include "core/os/pages.h"
#include "core/text.h"

namespace ferry::internal {

absl::StatusOr<std::shared_ptr<KeptArena>> KeptArena::Map(const UniqueFd& fd, int64_t size,
                                                          bool for_writing) {
  void* const data =
      MapAligned(fd.get(), 0, size, for_writing ? PROT_READ | PROT_WRITE : PROT_READ, MAP_SHARED);
  if (data == MAP_FAILED) return ErrnoError("cannot map " + FormatSize(size));
  // A forked data loader would keep the pages, and nothing would tell it to let go.
  madvise(data, size, MADV_DONTFORK);
  if (for_writing) FaultIn(static_cast<std::byte*>(data), size);
  return std::shared_ptr<KeptArena>(new KeptArena(static_cast<std::byte*>(data), size));
}

KeptArena::~KeptArena() {
  registration_ = nullptr;
  munmap(data_, size_);
}

absl::StatusOr<std::shared_ptr<void>> KeptArena::OpenForWriting() {
  if (mprotect(data_, size_, PROT_READ | PROT_WRITE) != 0) {
    return ErrnoError("cannot open a shard for writing");
  }
  is_open_ = true;
  return std::shared_ptr<void>(data_, [this](void*) {
    is_open_ = false;
    mprotect(data_, size_, PROT_READ);
  });
}

void KeptArena::Register(cuda::Gpu& gpu) {
  const MutexLock lock(mutex_);
  // A process that also fetches its own shards may have registered them for reading only.
  const int access = is_open_ ? PROT_WRITE : PROT_READ;
  if (registered_for_ >= access) return;
  registered_for_ = access;
  registration_ = nullptr;
  registration_ = gpu.Register(data_, size_, !is_open_).value_or(nullptr);
}

}  // namespace ferry::internal
