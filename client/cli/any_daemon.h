#pragma once

#include <memory>

#include "client/cpp/client.h"
#include "client/cpp/local_cluster.h"

namespace ferry::cli {

// A daemon for commands to which it does not matter which one answers: the one at the address
// given, or, if none was, one that is started for the command.
struct AnyDaemon {
  static absl::StatusOr<AnyDaemon> Find(const ConnectOptions& given) {
    if (!given.address.empty()) return AnyDaemon{.connect = given};
    FERRY_ASSIGN_OR_RETURN(std::unique_ptr<LocalCluster> cluster, LocalCluster::Start());
    return AnyDaemon{.connect = {.address = cluster->addresses()[0]},
                     .started = std::move(cluster)};
  }

  ConnectOptions connect;
  std::unique_ptr<LocalCluster> started;
};

}  // namespace ferry::cli
