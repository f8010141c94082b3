#include "server/cluster/test_port.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "core/address.h"
#include "core/os/resolver.h"
#include "core/os/unique_fd.h"
#include "core/text.h"
#include "server/runtime/descriptor_limit.h"

namespace ferry::server {
namespace {

// Makes a socket, and calls bind or connect with it.
absl::StatusOr<UniqueFd> OpenSocket(const HostPort& address, decltype(&connect) use) {
  FERRY_RETURN_IF_ERROR(CheckDescriptorsToSpare(1));
  const absl::StatusOr<AddressList> list = ResolveHost(address.host, address.port, AI_NUMERICHOST);
  if (!list.ok()) {
    return absl::UnavailableError(Quote(address.host) + " is no address of that node");
  }
  const addrinfo* const found = list->get();
  UniqueFd fd(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (use(fd.get(), found->ai_addr, found->ai_addrlen) != 0 && errno != EINPROGRESS) {
    return ErrnoError(address.ToString());
  }
  return fd;
}

absl::Status AwaitConnection(int fd, const std::string& address, absl::Time deadline) {
  pollfd watched = {.fd = fd, .events = POLLOUT};
  const timespec left = absl::ToTimespec(std::max(deadline - absl::Now(), absl::ZeroDuration()));
  int error = ETIMEDOUT;
  socklen_t size = sizeof(error);
  if (ppoll(&watched, 1, &left, nullptr) == 1) getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size);
  errno = error;
  return error == 0 ? absl::OkStatus() : ErrnoError(address);
}

}  // namespace

absl::StatusOr<std::string> OpenTestPort(const std::string& host, EventLoop& loop) {
  FERRY_ASSIGN_OR_RETURN(UniqueFd fd, OpenSocket({host, 0}, bind));
  sockaddr_in6 own = {};  // Both families have the port in the same place.
  socklen_t size = sizeof(own);
  if (listen(fd.get(), 1) != 0 ||
      getsockname(fd.get(), reinterpret_cast<sockaddr*>(&own), &size) != 0) {
    return ErrnoError("listen");
  }
  loop.After(absl::Seconds(5), [open = std::make_shared<UniqueFd>(std::move(fd))] {});
  return HostPort{host, ntohs(own.sin6_port)}.ToString();
}

std::vector<absl::Status> TryTestPorts(const std::vector<std::string>& addresses,
                                       absl::Duration timeout) {
  std::vector<absl::StatusOr<UniqueFd>> sockets;
  for (const std::string& text : addresses) {
    const absl::StatusOr<HostPort> address = HostPort::Parse(text);
    sockets.push_back(address.ok() ? OpenSocket(*address, connect) : address.status());
  }
  const absl::Time deadline = absl::Now() + timeout;
  std::vector<absl::Status> outcomes;
  for (size_t i = 0; i < sockets.size(); ++i) {
    outcomes.push_back(sockets[i].ok() ? AwaitConnection(sockets[i]->get(), addresses[i], deadline)
                                       : sockets[i].status());
  }
  return outcomes;
}

}  // namespace ferry::server
