#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/os/unique_fd.h"
#include "core/status.h"

namespace ferry::server {

// The sole right to a socket path and its descriptor socket. Without it, a second daemon would
// unlink the first one's socket and take its clients.
class SocketLock {
 public:
  // Creates the folder if need be, and clears the sockets that a killed daemon left.
  static absl::StatusOr<std::unique_ptr<SocketLock>> Acquire(const std::string& socket_path,
                                                             std::optional<gid_t> group);

  // Removes the sockets. The lock file stays, since removing it would race with a new daemon.
  ~SocketLock();

 private:
  SocketLock(std::string socket_path, UniqueFd lock)
      : socket_path_(std::move(socket_path)), lock_(std::move(lock)) {}

  const std::string socket_path_;
  const UniqueFd lock_;
};

}  // namespace ferry::server
