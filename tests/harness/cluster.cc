#include "tests/harness/cluster.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "tests/harness/matchers.h"

namespace ferry {

bool FullSize() { return std::getenv("FERRY_TEST_FULL") != nullptr; }

absl::Time Deadline() { return absl::Now() + absl::Seconds(FullSize() ? 600 : 60); }

std::vector<std::string> WithLinkVariables(std::vector<std::string> environment) {
  if (const char* const more = std::getenv("TEST_LINK_VARIABLES")) {
    for (const absl::string_view entry : absl::StrSplit(more, ' ')) environment.emplace_back(entry);
  }
  return environment;
}

std::unique_ptr<LocalCluster> StartCluster(int nodes, std::vector<std::string> flags) {
  const auto environment = [](int node) { return WithLinkVariables(NodeEnvironment(node)); };
  return Must(LocalCluster::Start({.nodes = nodes,
                                   .flags = std::move(flags),
                                   .program = kDaemonProgram,
                                   .environment = environment}));
}

LocalCluster& SharedCluster() {
  static const std::unique_ptr<LocalCluster> cluster = StartCluster(SharedNodeCount());
  return *cluster;
}

ConnectOptions OptionsFor(const LocalCluster& cluster, int node, Access access) {
  if (access == Access::kLocal) return {.address = cluster.addresses()[node]};
  return {.address = cluster.tcp_addresses()[node], .token = cluster.token()};
}

Client Connect(const LocalCluster& cluster, int node, Access access) {
  return Must(Client::Connect(OptionsFor(cluster, node, access)));
}

DeviceClient Connect(const LocalCluster& cluster, const Place& place, Access access) {
  return {Connect(cluster, place.node, access), place.Device(access)};
}

v1::NodeStatus::Memory MemoryOn(const v1::NodeStatus& status, const std::string& device) {
  const auto found = std::ranges::find(status.memory(), device, &v1::NodeStatus::Memory::device);
  if (found == status.memory().end()) throw std::runtime_error("the status has no " + device);
  return *found;
}

bool StatusBecomes(const Client& observer,
                   const std::function<bool(const v1::NodeStatus&)>& condition) {
  for (const absl::Time deadline = Deadline(); absl::Now() < deadline;) {
    if (condition(Must(observer.GetStatus()))) return true;
  }
  return false;
}

}  // namespace ferry
