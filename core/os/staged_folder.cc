#include "core/os/staged_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "core/os/file.h"
#include "core/text.h"

namespace ferry {
namespace {

namespace fs = std::filesystem;

UniqueFd OpenFolder(const fs::path& path) {
  return UniqueFd(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
}

// Passes if a folder can be renamed to `path`.
absl::Status CheckVacant(const fs::path& path) {
  struct stat own = {};
  struct stat parent = {};
  if (lstat(path.c_str(), &own) != 0) return absl::OkStatus();
  std::error_code error;
  if (!S_ISDIR(own.st_mode) || !fs::is_empty(path, error)) {
    return InvalidArgument("%s exists already; remove it, or give a new folder",
                           Quote(path.string()));
  }
  const bool is_mount =
      stat(path.parent_path().c_str(), &parent) == 0 && parent.st_dev != own.st_dev;
  if (!is_mount && !fs::equivalent(path, ".", error)) return absl::OkStatus();
  return InvalidArgument("%s is %s, and cannot be replaced; give a new folder within it",
                         Quote(path.string()), is_mount ? "a mount point" : "the current folder");
}

// Calls `visit(path)` for each entry.
template <typename Visit>
absl::Status ForEachIn(const std::string& folder, Visit visit) {
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    FERRY_RETURN_IF_ERROR(visit(entry->path().string()));
  }
  errno = error.value();
  return error ? ErrnoError("cannot list " + Quote(folder)) : absl::OkStatus();
}

absl::Status SyncTree(const std::string& path) {
  if (const UniqueFd folder = OpenFolder(path); folder.valid()) {
    FERRY_RETURN_IF_ERROR(ForEachIn(path, SyncTree));
    fsync(folder.get());  // Not every file system can sync a folder.
    return absl::OkStatus();
  }
  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(path, File::Mode::kWrite));
  return file.Sync();
}

}  // namespace

absl::StatusOr<StagedFolder> StagedFolder::Begin(const std::string& given) {
  if (given.empty()) return InvalidArgument("the folder's name is empty; give a new folder");
  const std::string cannot = "cannot make " + Quote(given);
  std::error_code error;
  fs::path path = fs::weakly_canonical(fs::absolute(given, error), error);
  if (!path.has_filename()) path = path.parent_path();
  FERRY_RETURN_IF_ERROR(CheckVacant(path));
  if (!error) fs::create_directories(path.parent_path(), error);
  errno = error.value();
  if (error) return ErrnoError(cannot);

  const std::string staging = path.parent_path() / ("." + path.filename().string() + ".partial");
  if (mkdir(staging.c_str(), 0777) != 0 && errno != EEXIST) return ErrnoError(cannot);
  UniqueFd lock = OpenFolder(staging);
  if (!lock.valid()) return ErrnoError(cannot);
  // Some network file systems cannot lock a folder, which is no reason to refuse them.
  const bool is_busy = flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  // The lock's last holder may have renamed the folder since we opened it.
  struct stat locked = {};
  struct stat named = {};
  if (is_busy || fstat(lock.get(), &locked) != 0 || lstat(staging.c_str(), &named) != 0 ||
      locked.st_ino != named.st_ino) {
    return InvalidArgument("another process is writing %s; wait for it, or give another folder",
                           Quote(given));
  }
  FERRY_RETURN_IF_ERROR(ForEachIn(staging, [](const std::string& stale) {
    std::error_code failure;
    fs::remove_all(stale, failure);
    errno = failure.value();
    return failure ? ErrnoError("cannot remove " + Quote(stale)) : absl::OkStatus();
  }));
  return StagedFolder(path, staging, std::move(lock));
}

StagedFolder::~StagedFolder() {
  std::error_code ignored;
  if (lock_.valid()) fs::remove_all(staging_, ignored);
}

absl::Status StagedFolder::MakeParentsOf(const std::string& name) const {
  std::error_code error;
  fs::create_directories(fs::path(PathOf(name)).parent_path(), error);
  errno = error.value();
  return error ? ErrnoError("cannot make the folder of " + Quote(name)) : absl::OkStatus();
}

absl::Status StagedFolder::Commit() {
  FERRY_RETURN_IF_ERROR(SyncTree(staging_));
  if (rename(staging_.c_str(), path_.c_str()) != 0)
    return ErrnoError("cannot make " + Quote(path_));
  lock_ = UniqueFd();
  fsync(OpenFolder(fs::path(path_).parent_path()).get());
  return absl::OkStatus();
}

}  // namespace ferry
