// Unix sockets, and descriptors passed over them.
#pragma once

#include <sys/types.h>

#include <string>

#include "absl/time/time.h"
#include "core/os/unique_fd.h"
#include "core/status.h"

namespace ferry {

// `type` is SOCK_STREAM or SOCK_SEQPACKET. Connecting, and every later call, gives up after
// `timeout`.
absl::StatusOr<UniqueFd> ConnectUnix(const std::string& path, int type, absl::Duration timeout);

// Non-blocking.
absl::StatusOr<UniqueFd> ListenUnix(const std::string& path, int type);

// The user of the process at the other end, when it connected or listened.
absl::StatusOr<uid_t> PeerUser(int socket);
// Whether that process was in the group at that time.
bool PeerIsInGroup(int socket, gid_t group);

struct Packet {
  std::string bytes;
  UniqueFd fd;  // Optional.
};

// `bytes` must not be empty. `fd` may be -1.
absl::Status SendPacket(int socket, absl::string_view bytes, int fd);

// Unavailable when the other end has closed.
absl::StatusOr<Packet> ReceivePacket(int socket);

}  // namespace ferry
