#include "server/device/cpu/memfd_arena.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "absl/strings/str_cat.h"
#include "core/text.h"
#include "server/runtime/descriptor_limit.h"

namespace ferry::server {
namespace {

class MemfdArena : public Arena {
 public:
  MemfdArena(UniqueFd fd, void* base, int64_t size)
      : fd_(std::move(fd)), base_(base), size_(size) {}

  ~MemfdArena() override {
    munmap(base_, size_);
    // A client's cached mapping would otherwise keep the pages.
    if (!left_to_holders_) {
      fallocate(fd_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, size_);
    }
  }

  std::byte* base() const override { return static_cast<std::byte*>(base_); }

  // Reopening makes a new open file description. A lock on that lasts until its last descriptor
  // and its last mapping are gone, in whichever processes they are.
  absl::StatusOr<UniqueFd> Export() override {
    UniqueFd fd(open(absl::StrCat("/proc/self/fd/", fd_.get()).c_str(), O_RDWR | O_CLOEXEC));
    const flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET};
    if (!fd.valid() || fcntl(fd.get(), F_OFD_SETLK, &lock) != 0) {
      return ErrnoError("cannot export an arena");
    }
    return fd;
  }

  bool IsHeldElsewhere() const override {
    flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    return fcntl(fd_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
  }

  void LeaveToHolders() override { left_to_holders_ = true; }

 private:
  const UniqueFd fd_;
  void* const base_;
  const int64_t size_;
  bool left_to_holders_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Arena>> NewMemfdArena(int64_t bytes, Protection protection) {
  FERRY_RETURN_IF_ERROR(CheckDescriptorsToSpare(1));
  UniqueFd fd(memfd_create("ferry-arena", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  void* base = MAP_FAILED;
  if (fd.valid() && ftruncate(fd.get(), bytes) == 0) {
    base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd.get(), 0);
  }
  if (base == MAP_FAILED) return ErrnoError("cannot allocate " + FormatSize(bytes));
  const int file = fd.get();
  auto arena = std::make_unique<MemfdArena>(std::move(fd), base, bytes);

  // Unsealed, a client could shrink the file, and our next access would take SIGBUS. A read-only
  // descriptor would protect nothing, since it can be reopened; the seal spares only our mapping.
  const int write_seal = protection == Protection::kReadOnly ? F_SEAL_FUTURE_WRITE : 0;
  if (fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL | write_seal) != 0) {
    return ErrnoError("cannot seal an arena");
  }
  return arena;
}

}  // namespace ferry::server
