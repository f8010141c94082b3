#include "server/process/socket_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "core/address.h"
#include "core/os/unix_socket.h"
#include "core/text.h"

namespace ferry::server {
namespace {

absl::Status PrepareFolder(const std::string& socket_path, std::optional<gid_t> group) {
  const std::string folder = std::filesystem::path(socket_path).parent_path();
  if (folder.empty()) return absl::OkStatus();
  std::error_code error;
  if (std::filesystem::create_directories(folder, error)) {
    const bool is_shared = group && chown(folder.c_str(), -1, *group) == 0;
    chmod(folder.c_str(), S_IRWXU | (is_shared ? S_IXGRP : 0));
  }
  if (error) {
    return InvalidArgument("cannot create the folder %s: %s; choose another --socket",
                           Quote(folder), error.message());
  }
  // Anyone could have made the default folder first, and could then swap the socket in it.
  struct stat info = {};
  if (socket_path == DefaultSocketPath() &&
      (lstat(folder.c_str(), &info) != 0 || !S_ISDIR(info.st_mode) || info.st_uid != geteuid() ||
       (info.st_mode & (S_IWGRP | S_IWOTH)) != 0)) {
    return absl::PermissionDeniedError(absl::StrCat(
        Quote(folder), " is not this user's private folder; remove it or choose another --socket"));
  }
  return absl::OkStatus();
}

absl::Status InUseError(const std::string& path) {
  return absl::AlreadyExistsError(absl::StrCat(
      "the socket ", Quote(path), " is in use; stop the daemon on it or choose another --socket"));
}

absl::Status RemoveIfStale(const std::string& path, int type) {
  struct stat info = {};
  if (lstat(path.c_str(), &info) != 0) return absl::OkStatus();
  if (!S_ISSOCK(info.st_mode)) {
    return InvalidArgument("%s exists and is no socket; choose another --socket", Quote(path));
  }
  if (ConnectUnix(path, type, absl::Seconds(1)).ok()) return InUseError(path);
  if (unlink(path.c_str()) != 0) return ErrnoError(absl::StrCat("cannot remove ", Quote(path)));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<SocketLock>> SocketLock::Acquire(const std::string& socket_path,
                                                                std::optional<gid_t> group) {
  FERRY_RETURN_IF_ERROR(CheckSocketPath(socket_path));
  FERRY_RETURN_IF_ERROR(PrepareFolder(socket_path, group));
  const std::string lock_path = socket_path + ".lock";
  UniqueFd lock(
      open(lock_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR));
  if (!lock.valid() || flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) return InUseError(socket_path);
    return ErrnoError(absl::StrCat("cannot lock ", Quote(lock_path)));
  }
  FERRY_RETURN_IF_ERROR(RemoveIfStale(socket_path, SOCK_STREAM));
  FERRY_RETURN_IF_ERROR(RemoveIfStale(DescriptorSocketPath(socket_path), SOCK_SEQPACKET));
  return std::unique_ptr<SocketLock>(new SocketLock(socket_path, std::move(lock)));
}

SocketLock::~SocketLock() {
  unlink(socket_path_.c_str());
  unlink(DescriptorSocketPath(socket_path_).c_str());
}

}  // namespace ferry::server
