#pragma once

#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "client/cpp/client.h"
#include "client/cpp/local_cluster.h"

namespace ferry::cli {

// For commands that any daemon can answer: the daemon at the given address, or, with no address,
// one that is started for the command.
struct AnyDaemon {
  static absl::StatusOr<AnyDaemon> Find(const ConnectOptions& given) {
    if (!given.address.empty()) return AnyDaemon{.connect = given};
    FERRY_ASSIGN_OR_RETURN(std::unique_ptr<LocalCluster> cluster,
                           LocalCluster::Start({.environment = GpuVariables}));
    return AnyDaemon{.connect = {.address = cluster->addresses()[0]},
                     .started = std::move(cluster)};
  }

  // The user's environment variables that choose a daemon's GPUs and libraries.
  static std::vector<std::string> GpuVariables(int /*node*/) {
    std::vector<std::string> entries;
    for (const std::string name : {"FERRY_GPUS", "FERRY_NCCL_LIBRARY", "FERRY_FLAGCX_LIBRARY"}) {
      if (const char* value = std::getenv(name.c_str())) entries.push_back(name + "=" + value);
    }
    return entries;
  }

  ConnectOptions connect;
  std::unique_ptr<LocalCluster> started;
};

}  // namespace ferry::cli
