#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <optional>

#include "core/address.h"
#include "core/os/unique_fd.h"
#include "server/runtime/event_loop.h"

namespace ferry::server {

// Accepts connections on the event loop, and screens them before any of their bytes is read.
// gRPC's own listener checks no credentials, and stops for good after one failed accept.
class Listener {
 public:
  // Gets a non-blocking connection, and why it is refused, if it is. It may still run just after
  // the listener has been destroyed, so it must own what it uses.
  using Handler = std::function<void(UniqueFd connection, const absl::Status& refusal)>;

  // Admits this user, root, and the members of `group`.
  static absl::StatusOr<Listener> OnUnix(const std::string& path, int type,
                                         std::optional<gid_t> group);
  // On all of the host's addresses. Admits a bounded number at once.
  static absl::StatusOr<Listener> OnTcp(const HostPort& address);

  Listener(Listener&&) = default;
  ~Listener();

  int port() const { return port_; }

  // Starts accepting. Earlier connections wait in the listen backlog.
  void Start(EventLoop& loop, Handler handler);

 private:
  struct State;
  explicit Listener(std::shared_ptr<State> state, int port = 0)
      : state_(std::move(state)), port_(port) {}

  std::shared_ptr<State> state_;
  int port_;
};

}  // namespace ferry::server
