// Internal: the client's end of a local daemon's descriptor socket. `socket_path` is gRPC's.
#pragma once

#include <string>

#include "core/os/unique_fd.h"
#include "core/status.h"
#include "proto/clients.pb.h"

namespace ferry::internal {

// Refuses a daemon of a user whom this one has no reason to trust.
absl::StatusOr<UniqueFd> ConnectToDescriptorSocket(const std::string& socket_path);

// Why the daemon has turned this process away, if it has. gRPC's socket can only hang up.
absl::Status FindRefusal(const std::string& socket_path);

// Has the daemon watch this process for the client. Both close a socket that has failed.
absl::Status AttachProcess(UniqueFd& socket, const std::string& client_secret);
absl::StatusOr<UniqueFd> RequestDescriptor(UniqueFd& socket, const v1::DescriptorRequest& request);

}  // namespace ferry::internal
