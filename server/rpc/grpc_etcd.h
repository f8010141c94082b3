#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/os/tls.h"
#include "server/cluster/etcd.h"

namespace ferry::server {

struct EtcdCredentials {
  std::optional<TlsKeys> tls;
  std::string user;  // Empty if etcd needs no password.
  std::string password;
};

// Connects on first use. A call goes to the endpoint that answered last, and on to the next if that
// one is down.
std::unique_ptr<Etcd> NewGrpcEtcd(EtcdAddress address, EtcdCredentials credentials);

}  // namespace ferry::server
