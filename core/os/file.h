#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/os/unique_fd.h"
#include "core/status.h"

namespace ferry {

// An open, regular file. Errors include its path. Any thread may use it.
class File {
 public:
  enum class Mode { kRead, kWrite, kCreate };  // kCreate refuses a file that exists.

  static absl::StatusOr<File> Open(const std::string& path, Mode mode = Mode::kRead);

  // An unnamed file that only this user can read and write. It is deleted when closed.
  static absl::StatusOr<File> Temporary(const std::string& folder);

  // As of when the file was opened.
  int64_t size() const { return size_; }
  int64_t modified_ns() const { return modified_ns_; }

  absl::Status Read(int64_t offset, void* data, int64_t size) const;
  absl::Status Write(int64_t offset, const void* data, int64_t size) const;

  // Blocks until its bytes are on the disk.
  absl::Status Sync() const;

  // A read-only mapping, prefaulted if `populate`, that may outlive this object. Requires size > 0.
  absl::StatusOr<std::shared_ptr<const std::byte>> Map(int64_t offset, int64_t size,
                                                       bool populate) const;

 private:
  File(std::string path, UniqueFd fd) : path_(std::move(path)), fd_(std::move(fd)) {}

  absl::Status Failure(absl::string_view verb) const;

  std::string path_;
  UniqueFd fd_;
  int64_t size_ = 0;
  int64_t modified_ns_ = 0;
};

}  // namespace ferry
