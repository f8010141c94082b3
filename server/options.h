#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "core/address.h"

namespace ferry::server {

// What ferryd's flags of the same names set.
struct ServerOptions {
  std::string socket = DefaultSocketPath();
  std::optional<HostPort> listen;
  std::optional<std::string> token;
  bool insecure = false;
};

}  // namespace ferry::server
