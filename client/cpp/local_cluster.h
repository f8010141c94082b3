#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/os/subprocess.h"
#include "core/status.h"

namespace ferry {

struct LocalClusterOptions {
  int nodes = 1;
  // Added to each daemon's command line.
  std::vector<std::string> flags;
  // The ferryd to run. If empty: the one beside the running program, or else the one on PATH.
  std::string program;
  // Optional. Gives "NAME=value" entries for one node, such as FERRY_GPUS=2,3.
  std::function<std::vector<std::string>(int node)> environment;
};

// Real ferryd processes on loopback that act as the nodes of one cluster, node 0 coordinating.
// They stop when this object is destroyed, or when the process that holds it dies.
class LocalCluster {
 public:
  static absl::StatusOr<std::unique_ptr<LocalCluster>> Start(
      const LocalClusterOptions& options = {});
  ~LocalCluster();

  // By node: "unix:PATH", for zero-copy clients.
  const std::vector<std::string>& addresses() const { return addresses_; }
  // By node: "HOST:PORT", for remote clients, which need the token.
  const std::vector<std::string>& tcp_addresses() const { return tcp_addresses_; }
  const std::string& token() const { return token_; }
  std::vector<pid_t> pids() const;

 private:
  LocalCluster() = default;

  absl::Status CreateFolder();
  absl::Status AddNode(const std::string& program, const LocalClusterOptions& cluster);

  const pid_t owner_ = getpid();  // A fork must leave the daemons alone.
  std::string folder_;
  std::string token_;
  std::vector<std::unique_ptr<Subprocess>> daemons_;
  std::vector<std::string> addresses_;
  std::vector<std::string> tcp_addresses_;
};

}  // namespace ferry
