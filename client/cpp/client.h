// The C++ client. Start here.
#pragma once

#include <memory>
#include <string>

#include "core/status.h"
#include "plan/reshape.h"

namespace ferry {

namespace internal {
class Channel;
}

struct ConnectOptions {
  // unix:PATH or HOST:PORT. If empty: $FERRY_ADDRESS, or else this user's default socket.
  std::string address;
  // For HOST:PORT. If empty: the contents of $FERRY_TOKEN_FILE, if that is set.
  std::string token;
};

// A connection to one daemon. Copies share it, and any thread may call any method.
class Client {
 public:
  static absl::StatusOr<Client> Connect(const ConnectOptions& options = {});

  // See plan/reshape.h.
  absl::StatusOr<ReshapeMap> PlanReshape(const Topology& source, const Topology& target) const;
  absl::StatusOr<bool> CanReshape(const Topology& source, const Topology& target) const;

 private:
  explicit Client(std::shared_ptr<internal::Channel> channel) : channel_(std::move(channel)) {}

  std::shared_ptr<internal::Channel> channel_;
};

}  // namespace ferry
