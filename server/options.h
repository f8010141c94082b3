#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/time/time.h"
#include "core/address.h"
#include "core/limits.h"
#include "core/os/tls.h"
#include "server/cluster/etcd_address.h"
#include "server/transport/transport_choice.h"

namespace ferry::server {

// What the flags that start with --etcd_ set.
struct EtcdAccess {
  TlsFiles tls;
  bool plaintext = false;
  std::string user;
  std::optional<std::string> password;
};

// What ferryd's flags of the same names set.
struct ServerOptions {
  std::string socket = DefaultSocketPath();
  std::optional<gid_t> socket_group;
  std::optional<HostPort> listen;
  // Default: the host of `listen`, or this host's name if that is a wildcard.
  std::string advertise;
  std::optional<HostPort> metrics;
  std::variant<std::monostate, HostPort, EtcdAddress> join;
  EtcdAccess etcd;
  absl::Duration peer_timeout = absl::Seconds(10);
  std::optional<std::string> token;
  bool insecure = false;
  bool trusted_network = false;
  TransportFlag transport = TransportFlag::kAuto;
  std::string ucx_library = "libucp.so.0";
  TlsFiles tls;
  bool tls_anonymous_clients = false;
  std::string state_dir;
  std::string node_name;                // Default: the host's name.
  std::optional<int64_t> memory_limit;  // Default: half of the host's memory, or of the cgroup's.
  int threads = 0;                      // Default: one for each usable core.

  int64_t parcel_size = kMiB;

  std::optional<std::vector<std::string>> gpus;  // Each "cuda:N" or a UUID. Default: all.
  std::optional<int64_t> gpu_memory_limit;       // For each. Default: half of its memory.
  std::string nccl_library = "libnccl.so.2";
  std::string flagcx_library = "libflagcx.so";
};

}  // namespace ferry::server
