#pragma once

#include <string>

#include "core/os/unique_fd.h"
#include "core/status.h"

namespace ferry {

// A folder that appears atomically. It is filled under a hidden sibling name, and removed unless
// committed. The next Begin() for the path clears whatever a killed process left there.
class StagedFolder {
 public:
  // Creates missing parents. Fails if `path` exists and is not an empty folder.
  static absl::StatusOr<StagedFolder> Begin(const std::string& path);

  StagedFolder(StagedFolder&&) = default;
  ~StagedFolder();

  // Where a file is until the commit.
  std::string PathOf(const std::string& name) const { return staging_ + "/" + name; }

  // For a name with slashes.
  absl::Status MakeParentsOf(const std::string& name) const;

  // Syncs the files to disk, and renames the folder into place.
  absl::Status Commit();

 private:
  StagedFolder(std::string path, std::string staging, UniqueFd lock)
      : path_(std::move(path)), staging_(std::move(staging)), lock_(std::move(lock)) {}

  std::string path_;
  std::string staging_;
  UniqueFd lock_;  // On the staging folder, for as long as that is ours to remove.
};

}  // namespace ferry
