#include "server/rpc/tls_sniffer.h"

#include <netdb.h>
#include <sys/socket.h>

#include <array>
#include <memory>

#include "absl/strings/strip.h"
#include "core/address.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kLongestSilence = absl::Seconds(30);
constexpr char kTlsHandshakeRecord = 0x16;

// The numeric host that getsockname() or getpeername() gives, or empty.
std::string HostOf(int connection, decltype(&getsockname) get) {
  sockaddr_storage address = {};
  socklen_t size = sizeof(address);
  std::array<char, NI_MAXHOST> text{};
  if (get(connection, reinterpret_cast<sockaddr*>(&address), &size) != 0) return "";
  getnameinfo(reinterpret_cast<sockaddr*>(&address), size, text.data(), text.size(), nullptr, 0,
              NI_NUMERICHOST);
  return std::string(absl::StripPrefix(text.data(), "::ffff:"));
}

}  // namespace

void SniffTls(UniqueFd connection, EventLoop& loop,
              std::function<void(UniqueFd connection, bool is_tls)> handler) {
  const auto waiting = std::make_shared<UniqueFd>(std::move(connection));
  const auto take = [&loop, waiting] {
    if (waiting->valid()) loop.Unwatch(waiting->get());
    return UniqueFd(waiting->release());
  };
  const EventLoop::Timer timer = loop.After(kLongestSilence, [take] { take(); });
  const auto on_readable = [&loop, waiting, take, timer, handler = std::move(handler)] {
    char first = 0;
    const ssize_t count = recv(waiting->get(), &first, 1, MSG_PEEK);
    if (count < 0 && errno == EAGAIN) return;
    loop.Cancel(timer);
    UniqueFd ready = take();
    if (count == 1) handler(std::move(ready), first == kTlsHandshakeRecord);
  };
  loop.Watch(waiting->get(), on_readable).IgnoreError();
}

bool IsFromThisHost(int connection) {
  const HostPort peer = {HostOf(connection, getpeername)};
  return peer.IsLoopback() || (!peer.host.empty() && peer.host == HostOf(connection, getsockname));
}

}  // namespace ferry::server
