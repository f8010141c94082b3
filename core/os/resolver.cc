#include "core/os/resolver.h"

namespace ferry {

absl::StatusOr<AddressList> ResolveHost(const std::string& host, int port, int flags) {
  const addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first);
  if (error != 0) return absl::UnavailableError(gai_strerror(error));
  return AddressList(first, freeaddrinfo);
}

}  // namespace ferry
