#include "tests/harness/cluster.h"

#include <cstdlib>

#include "absl/time/clock.h"
#include "tests/harness/matchers.h"

namespace ferry {

bool FullSize() { return std::getenv("FERRY_TEST_FULL") != nullptr; }

absl::Time Deadline() { return absl::Now() + absl::Seconds(FullSize() ? 600 : 60); }

std::unique_ptr<LocalCluster> StartCluster(int nodes, std::vector<std::string> flags) {
  return Must(
      LocalCluster::Start({.nodes = nodes, .flags = std::move(flags), .program = kDaemonProgram}));
}

LocalCluster& SharedCluster() {
  static const std::unique_ptr<LocalCluster> cluster = StartCluster(3);
  return *cluster;
}

ConnectOptions OptionsFor(const LocalCluster& cluster, int node, Access access) {
  if (access == Access::kLocal) return {.address = cluster.addresses()[node]};
  return {.address = cluster.tcp_addresses()[node], .token = cluster.token()};
}

Client Connect(const LocalCluster& cluster, int node, Access access) {
  return Must(Client::Connect(OptionsFor(cluster, node, access)));
}

bool StatusBecomes(const Client& observer,
                   const std::function<bool(const v1::NodeStatus&)>& condition) {
  for (const absl::Time deadline = Deadline(); absl::Now() < deadline;) {
    if (condition(Must(observer.GetStatus()))) return true;
  }
  return false;
}

}  // namespace ferry
