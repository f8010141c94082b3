// Real daemons for tests, on sockets and ports that they pick themselves.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "client/cpp/client.h"
#include "client/cpp/local_cluster.h"
#include "tests/harness/places.h"

namespace ferry {

inline constexpr char kDaemonProgram[] = "server/ferryd";

// Whether ./dev test --full is running.
bool FullSize();

// When to give up on something that should be prompt.
absl::Time Deadline();

// Adds what over_links.sh asks of every process, since none inherits FERRY_ variables.
std::vector<std::string> WithLinkVariables(std::vector<std::string> environment = {});

std::unique_ptr<LocalCluster> StartCluster(int nodes, std::vector<std::string> flags = {});

// The nodes that all tests of a binary share; see places.h. Tests that harm daemons start their
// own.
LocalCluster& SharedCluster();

ConnectOptions OptionsFor(const LocalCluster& cluster, int node, Access access);
Client Connect(const LocalCluster& cluster, int node = 0, Access access = Access::kLocal);

DeviceClient Connect(const LocalCluster& cluster, const Place& place, Access access);

// Of a device that has been used, by the daemon's name for it.
v1::NodeStatus::Memory MemoryOn(const v1::NodeStatus& status, const std::string& device);

// Asks for the daemon's status until it meets the condition. False at the deadline.
bool StatusBecomes(const Client& observer,
                   const std::function<bool(const v1::NodeStatus&)>& condition);

}  // namespace ferry
