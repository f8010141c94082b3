// Internal: the client's end of the socket over which a local daemon passes file descriptors.
// `socket_path` is always the path of the daemon's gRPC socket.
#pragma once

#include <string>

#include "core/os/unique_fd.h"
#include "core/status.h"
#include "proto/clients.pb.h"

namespace ferry::internal {

// Refuses a daemon that runs as a user whom this process has no reason to trust.
absl::StatusOr<UniqueFd> ConnectToDescriptorSocket(const std::string& socket_path);

// Why the daemon has turned this process away, if it has. gRPC's socket can only hang up.
absl::Status FindRefusal(const std::string& socket_path);

// AttachProcess() has the daemon watch this process. Both functions close `socket` if it fails.
absl::Status AttachProcess(UniqueFd& socket, const std::string& client_secret);
absl::StatusOr<UniqueFd> RequestDescriptor(UniqueFd& socket, const v1::DescriptorRequest& request);

}  // namespace ferry::internal
