// Running in the background, for a daemon that a client starts and that outlives it.
#pragma once

#include <string>

#include "core/os/unique_fd.h"
#include "core/status.h"

namespace ferry::server {

class Detacher {
 public:
  // Before any thread starts. Returns only in a new process with a session of its own. The calling
  // one exits with 0 on Release(), or with the new one's code if that exits first.
  static absl::StatusOr<Detacher> Fork();

  // Redirects the standard streams, which the parent may be reading until EOF, and lets it exit.
  absl::Status Release(const std::string& socket_path);

 private:
  explicit Detacher(UniqueFd ready) : ready_(std::move(ready)) {}

  UniqueFd ready_;
};

}  // namespace ferry::server
