#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "server/transport/transport.h"

namespace ferry::server {

enum class TransportFlag { kAuto, kGloo, kUcx };

// How a daemon's payloads reach other daemons.
struct TransportChoice {
  struct Options {
    TransportFlag flag = TransportFlag::kAuto;
    std::string ucx_library;
    std::string host;       // For Gloo.
    std::string interface;  // For UCX over TCP.
    bool encrypts = false;
    bool trusts_network = false;
    std::string rdma_devices = "/sys/class/infiniband";
  };
  // Call before any thread starts.
  static absl::StatusOr<TransportChoice> Make(const Options& options);

  // Weights have Gloo threads of their own, so that no collective waits behind a model.
  TransportFactory for_groups;
  TransportFactory for_weights;

  // For `ferry doctor`.
  struct Report {
    std::string description;
    bool falls_back = false;  // To TCP, where RDMA was there or was asked for.
    // Of the links that use Gloo because another daemon has no UCX.
    std::shared_ptr<std::atomic<int64_t>> fallback_count = std::make_shared<std::atomic<int64_t>>();
  };
  Report report;
};

}  // namespace ferry::server
