#pragma once

#include <string>

#include "core/os/unique_fd.h"
#include "core/status.h"

namespace ferry {

// A folder that appears whole or not at all. It is filled under a hidden name beside its own, and
// is removed unless it is committed. What a killed process leaves there goes with the next try.
class StagedFolder {
 public:
  // Makes any missing parents. Refuses a path at which there is more than an empty folder.
  static absl::StatusOr<StagedFolder> Begin(const std::string& path);

  StagedFolder(StagedFolder&&) = default;
  ~StagedFolder();

  // Where a file is until the commit.
  std::string PathOf(const std::string& name) const { return staging_ + "/" + name; }

  // Blocks until all is on the disk.
  absl::Status Commit();

 private:
  StagedFolder(std::string path, std::string staging, UniqueFd lock)
      : path_(std::move(path)), staging_(std::move(staging)), lock_(std::move(lock)) {}

  std::string path_;
  std::string staging_;
  UniqueFd lock_;  // On the staging folder, for as long as that is ours to remove.
};

}  // namespace ferry
