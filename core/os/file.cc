#include "core/os/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/text.h"

namespace ferry {

absl::StatusOr<File> File::Open(const std::string& path, Mode mode) {
  const int access = mode == Mode::kRead    ? O_RDONLY
                     : mode == Mode::kWrite ? O_WRONLY
                                            : O_WRONLY | O_CREAT | O_EXCL;
  File file(path, UniqueFd());
  // Without O_NONBLOCK, opening a FIFO would wait for its other end.
  file.fd_ = UniqueFd(open(path.c_str(), access | O_CLOEXEC | O_NONBLOCK, 0666));
  struct stat info = {};
  if (!file.fd_.valid() || fstat(file.fd_.get(), &info) != 0) return file.Failure("open");
  if (!S_ISREG(info.st_mode)) return InvalidArgument("%s is not a file; give one", Quote(path));
  file.size_ = info.st_size;
  file.modified_ns_ = info.st_mtim.tv_sec % 1'000'000'000 * 1'000'000'000 + info.st_mtim.tv_nsec;
  return file;
}

absl::StatusOr<File> File::Temporary(const std::string& folder) {
  File file(folder + "/.ferry-XXXXXX", UniqueFd());
  file.fd_ = UniqueFd(mkostemp(file.path_.data(), O_CLOEXEC));
  if (!file.fd_.valid() || unlink(file.path_.c_str()) != 0) return file.Failure("make");
  return file;
}

absl::Status File::Read(int64_t offset, void* data, int64_t size) const {
  for (int64_t done = 0; done < size;) {
    const ssize_t got =
        pread(fd_.get(), static_cast<char*>(data) + done, size - done, offset + done);
    if (got == 0) return absl::DataLossError(Quote(path_) + " has shrunk while it was being read");
    if (got < 0 && errno != EINTR) return Failure("read");
    done += std::max<ssize_t>(got, 0);
  }
  return absl::OkStatus();
}

absl::Status File::Write(int64_t offset, const void* data, int64_t size) const {
  for (int64_t done = 0; done < size;) {
    const ssize_t put =
        pwrite(fd_.get(), static_cast<const char*>(data) + done, size - done, offset + done);
    if (put < 0 && errno != EINTR) return Failure("write");
    done += std::max<ssize_t>(put, 0);
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const {
  return fsync(fd_.get()) == 0 ? absl::OkStatus() : Failure("write");
}

absl::StatusOr<std::shared_ptr<const std::byte>> File::Map(int64_t offset, int64_t size,
                                                           bool populate) const {
  const int64_t skew = offset % sysconf(_SC_PAGESIZE);
  void* const base = mmap(nullptr, size + skew, PROT_READ,
                          MAP_SHARED | (populate ? MAP_POPULATE : 0), fd_.get(), offset - skew);
  if (base == MAP_FAILED) return Failure("map");
  return std::shared_ptr<const std::byte>(static_cast<const std::byte*>(base) + skew,
                                          [=](const std::byte*) { munmap(base, size + skew); });
}

absl::Status File::Failure(absl::string_view verb) const {
  const int error = errno;
  const std::string what = absl::StrFormat("cannot %s %s", verb, Quote(path_));
  errno = error;
  return ErrnoError(what);
}

}  // namespace ferry
