#pragma once

#include <string>
#include <vector>

#include "core/address.h"

namespace ferry::server {

// What `--join etcd://HOST:PORT[,HOST:PORT...]/CLUSTER` names.
struct EtcdAddress {
  static constexpr char kScheme[] = "etcd://";

  static absl::StatusOr<EtcdAddress> Parse(absl::string_view text);
  std::string ToString() const;

  // All the cluster's keys start with this.
  std::string KeyPrefix() const { return "/tensorferry/" + cluster + "/"; }

  std::vector<HostPort> endpoints;
  std::string cluster;
};

}  // namespace ferry::server
