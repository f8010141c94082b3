// Where daemons listen.
#pragma once

#include <string>

#include "core/status.h"

namespace ferry {

struct HostPort {
  // "HOST:PORT", with an IPv6 host in brackets. Port 0 asks for any free one.
  static absl::StatusOr<HostPort> Parse(absl::string_view text);
  std::string ToString() const;

  // Whether the host stands for all of this node's addresses.
  bool IsWildcard() const { return host == "0.0.0.0" || host == "::"; }

  // Whether the host is spelt as a loopback address, so that no name server can lead elsewhere.
  bool IsLoopback() const;

  std::string host;
  int port = 0;
};

// This user's socket on this node, in a folder that only this user should be able to write.
std::string DefaultSocketPath();

// What ferryd exits with if another daemon has its socket.
inline constexpr int kSocketInUseExitCode = 3;

// The socket beside a daemon's gRPC socket, over which it hands out memory.
std::string DescriptorSocketPath(absl::string_view socket_path);

// The socket's path as a gRPC target, which is a URI.
std::string GrpcTargetOfSocket(absl::string_view socket_path);

// Refuses a path that a Unix socket address cannot hold.
absl::Status CheckSocketPath(absl::string_view socket_path);

}  // namespace ferry
