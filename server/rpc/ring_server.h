#pragma once

#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "core/mutex.h"
#include "core/os/ring.h"
#include "server/node.h"
#include "server/rpc/ring_port.h"

namespace ferry::server {

// The thread that takes local clients' calls from their shared-memory rings. It polls the recently
// used rings round-robin, and sleeps once all are idle.
class RingServer {
 public:
  static absl::StatusOr<std::unique_ptr<RingServer>> Start(Node& node);
  ~RingServer() { Stop(); }

  // Any thread may call it.
  void Serve(Ring ring, std::shared_ptr<Client> client);

  // No call is taken after this returns. Results are still written.
  void Stop();

 private:
  using Clock = EventLoop::Clock;
  struct Arrival {
    Ring ring;
    std::shared_ptr<Client> client;
  };
  struct Awake {
    Clock::time_point last_used;
    bool has_hung_up = false;
  };

  RingServer(Node& node, UniqueFd epoll, UniqueFd news)
      : node_(node), epoll_(std::move(epoll)), news_(std::move(news)) {}

  void Run();
  bool AnswerBells(bool may_sleep);
  bool Admit();
  bool TakeTurns(bool may_spin);

  Node& node_;
  const UniqueFd epoll_;
  const UniqueFd news_;  // An eventfd.

  Mutex mutex_;
  std::vector<Arrival> arrivals_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  // Used only by `thread_`. Both are keyed by socket.
  std::map<int, std::shared_ptr<RingPort>> ports_;
  std::map<int, Awake> awake_;
  std::thread thread_;
};

}  // namespace ferry::server
