#pragma once

#include <netdb.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace ferry {

using AddressList = std::shared_ptr<const addrinfo>;

// The TCP addresses of `host`, with getaddrinfo's `flags`. Unavailable, with the resolver's error.
absl::StatusOr<AddressList> ResolveHost(const std::string& host, int port = 0, int flags = 0);

}  // namespace ferry
