#include "server/rpc/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <set>

#include "core/os/resolver.h"
#include "core/os/unix_socket.h"
#include "core/text.h"
#include "server/runtime/descriptor_limit.h"
#include "server/runtime/log.h"
#include "server/runtime/log_limiter.h"

namespace ferry::server {
namespace {

absl::Status CheckCredentials(int connection, std::optional<gid_t> group) {
  FERRY_ASSIGN_OR_RETURN(const uid_t user, PeerUser(connection));
  if (user == geteuid() || user == 0 || (group && PeerIsInGroup(connection, *group))) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      absl::StrFormat("the daemon of user %d does not admit user %d; use one of your own, or join "
                      "its --socket_group",
                      geteuid(), user));
}

ino_t InodeOf(int fd) {
  struct stat info = {};
  return fstat(fd, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

// Counts the open connections. gRPC does not say when it closes one.
class Census {
 public:
  absl::Status operator()(int connection) {
    inodes_.erase(connection);
    const int limit = MostTcpConnections();
    if (std::ssize(inodes_) >= limit) {
      std::erase_if(inodes_, [](const auto& open) { return InodeOf(open.first) != open.second; });
    }
    if (std::ssize(inodes_) >= limit) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "the daemon has reached the limit of %d TCP connections; raise its ulimit -n", limit));
    }
    inodes_[connection] = InodeOf(connection);
    return absl::OkStatus();
  }

 private:
  std::map<int, ino_t> inodes_;
};

// Sets `port`, if it is 0.
absl::StatusOr<UniqueFd> ListenAt(const addrinfo& address, int& port) {
  sockaddr_in6 own = {};  // Both families have the port in the same place.
  socklen_t size = address.ai_addrlen;
  std::memcpy(&own, address.ai_addr, size);
  own.sin6_port = htons(port);
  UniqueFd fd(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  constexpr int kOn = 1, kOff = 0;
  setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &kOn, sizeof(kOn));
  setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &kOn, sizeof(kOn));  // Connections inherit it.
  setsockopt(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, &kOff, sizeof(kOff));
  if (bind(fd.get(), reinterpret_cast<sockaddr*>(&own), size) != 0 ||
      listen(fd.get(), SOMAXCONN) != 0 ||
      getsockname(fd.get(), reinterpret_cast<sockaddr*>(&own), &size) != 0) {
    if (errno == EADDRINUSE) return absl::AbortedError("the address is in use; choose another");
    return ErrnoError("cannot listen there; give an address of this node");
  }
  port = ntohs(own.sin6_port);
  return fd;
}

}  // namespace

struct Listener::State : std::enable_shared_from_this<State> {
  void Watch(int socket) {
    loop->Watch(socket,
                [weak = weak_from_this(), socket] {
                  if (const auto self = weak.lock()) self->Accept(socket);
                })
        .IgnoreError();
  }

  void Accept(int socket) {
    UniqueFd connection(accept4(socket, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (connection.valid()) {
      absl::Status refusal = CheckRoomForConnection(connection.get());
      if (refusal.ok()) refusal = screen(connection.get());
      Complain(refusal);
      return handler(std::move(connection), refusal);
    }
    if (errno == EAGAIN || errno == ECONNABORTED) return;
    // Out of descriptors, most likely. The socket stays readable, so pause and do not spin.
    Complain(ErrnoError("accept"));
    loop->Unwatch(socket);
    loop->After(absl::Milliseconds(100), [weak = weak_from_this(), socket] {
      if (const auto self = weak.lock()) self->Watch(socket);
    });
  }

  void Complain(const absl::Status& refusal) {
    if (!refusal.ok() && complaints.Allows())
      LogWarning("refused a connection: %s", refusal.message());
  }

  ~State() {
    if (loop == nullptr) return;
    for (const UniqueFd& socket : sockets) loop->Unwatch(socket.get());
  }

  std::vector<UniqueFd> sockets;
  std::function<absl::Status(int connection)> screen;
  EventLoop* loop = nullptr;
  Handler handler;
  LogLimiter complaints;
};

absl::StatusOr<Listener> Listener::OnUnix(const std::string& path, int type,
                                          std::optional<gid_t> group) {
  const auto state = std::make_shared<State>();
  FERRY_ASSIGN_OR_RETURN(state->sockets.emplace_back(), ListenUnix(path, type));
  if (group && (chown(path.c_str(), -1, *group) != 0 || chmod(path.c_str(), 0660) != 0)) {
    return ErrnoError(absl::StrFormat(
        "cannot give %s to group %d; the daemon's user must be in its --socket_group", Quote(path),
        *group));
  }
  state->screen = [group](int connection) { return CheckCredentials(connection, group); };
  return Listener(state);
}

absl::StatusOr<Listener> Listener::OnTcp(const HostPort& address) {
  const absl::StatusOr<AddressList> list = ResolveHost(address.host);
  if (!list.ok()) {
    return absl::UnavailableError(
        absl::StrFormat("%s; give a name or an address of this node", list.status().message()));
  }
  const auto state = std::make_shared<State>();
  std::set<std::string> seen;  // /etc/hosts may list one twice.
  absl::Status failure;
  int port = address.port;
  for (const addrinfo* next = list->get(); next != nullptr; next = next->ai_next) {
    if (!seen.emplace(reinterpret_cast<const char*>(next->ai_addr), next->ai_addrlen).second)
      continue;
    absl::StatusOr<UniqueFd> socket = ListenAt(*next, port);
    if (absl::IsAborted(socket.status())) return absl::UnavailableError(socket.status().message());
    failure.Update(socket.status());
    if (socket.ok()) state->sockets.push_back(*std::move(socket));
  }
  if (state->sockets.empty()) return failure;
  state->screen = Census();
  return Listener(state, port);
}

Listener::~Listener() = default;

void Listener::Start(EventLoop& loop, Handler handler) {
  state_->loop = &loop;
  state_->handler = std::move(handler);
  for (const UniqueFd& socket : state_->sockets) state_->Watch(socket.get());
}

}  // namespace ferry::server
