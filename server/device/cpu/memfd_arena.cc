#include "server/device/cpu/memfd_arena.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "absl/strings/str_cat.h"
#include "core/os/pages.h"
#include "core/text.h"
#include "server/runtime/descriptor_limit.h"

namespace ferry::server {
namespace {

flock LockOf(HolderId holder, short type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(holder), .l_len = 1};
}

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
  // and its last mapping are gone, in whichever processes they are. Each holder locks its own byte.
  absl::StatusOr<UniqueFd> Export(HolderId holder) override {
    UniqueFd fd(open(absl::StrCat("/proc/self/fd/", fd_.get()).c_str(), O_RDWR | O_CLOEXEC));
    const flock lock = LockOf(holder, F_RDLCK);
    if (!fd.valid() || fcntl(fd.get(), F_OFD_SETLK, &lock) != 0) {
      return ErrnoError("cannot export an arena");
    }
    return fd;
  }

  bool IsHeldBy(HolderId holder) const override {
    flock lock = LockOf(holder, F_WRLCK);
    return fcntl(fd_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
  }

  void LeaveToHolders() override { left_to_holders_ = true; }

  absl::Status Seal() override {
    const int seals = F_SEAL_FUTURE_WRITE | F_SEAL_SEAL;
    if (fcntl(fd_.get(), F_ADD_SEALS, seals) == 0 ||
        (fcntl(fd_.get(), F_GET_SEALS) & seals) == seals) {
      return absl::OkStatus();
    }
    return ErrnoError("cannot seal a shard");
  }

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
    base = MapAligned(fd.get(), 0, bytes, PROT_READ | PROT_WRITE, MAP_SHARED);
  }
  if (base == MAP_FAILED) return ErrnoError("cannot allocate " + FormatSize(bytes));
  const int file = fd.get();
  auto arena = std::make_unique<MemfdArena>(std::move(fd), base, bytes);

  // Unsealed, a client could shrink the file, and our next access would take SIGBUS. A read-only
  // descriptor would protect nothing, since it can be reopened; the seal spares only our mapping.
  int seals = F_SEAL_SHRINK | F_SEAL_GROW;
  if (protection == Protection::kReadOnly) seals |= F_SEAL_FUTURE_WRITE;
  if (protection != Protection::kSealable) seals |= F_SEAL_SEAL;
  if (fcntl(file, F_ADD_SEALS, seals) != 0) {
    return ErrnoError("cannot seal an arena");
  }
  return arena;
}

}  // namespace ferry::server
