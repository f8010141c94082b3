#include "server/rpc/ring_server.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <array>

#include "core/os/spin.h"
#include "server/rpc/submit_stream.h"

namespace ferry::server {
namespace {

constexpr std::chrono::microseconds kLongestTurn(200);
// While other rings keep the thread busy, an idle ring is still polled for this long.
constexpr std::chrono::milliseconds kLongestWake(1);

absl::Status Watch(int epoll, int fd) {
  epoll_event event = {.events = EPOLLIN, .data = {.fd = fd}};
  return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) == 0 ? absl::OkStatus()
                                                          : ErrnoError("cannot watch a ring");
}

}  // namespace

absl::StatusOr<std::unique_ptr<RingServer>> RingServer::Start(Node& node) {
  UniqueFd epoll(epoll_create1(EPOLL_CLOEXEC));
  UniqueFd news(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!epoll.valid() || !news.valid()) return ErrnoError("cannot serve rings");
  FERRY_RETURN_IF_ERROR(Watch(epoll.get(), news.get()));
  std::unique_ptr<RingServer> server(new RingServer(node, std::move(epoll), std::move(news)));
  server->thread_ = std::thread(&RingServer::Run, server.get());
  return server;
}

void RingServer::Serve(Ring ring, std::shared_ptr<Client> client) {
  const MutexLock lock(mutex_);
  if (stopping_) return ring.Close("it is shutting down");
  arrivals_.push_back({std::move(ring), std::move(client)});
  eventfd_write(news_.get(), 1);
}

void RingServer::Stop() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    eventfd_write(news_.get(), 1);
  }
  if (thread_.joinable()) thread_.join();
}

void RingServer::Run() {
  Spin spin;
  for (bool may_spin = true; AnswerBells(/*may_sleep=*/awake_.empty());) {
    if (TakeTurns(may_spin)) {
      spin.Restart();
      may_spin = true;
    } else {
      may_spin = spin.Again();
    }
  }
  for (const auto& [socket, port] : std::exchange(ports_, {})) port->Abandon();
}

// False when it is time to stop.
bool RingServer::AnswerBells(bool may_sleep) {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), may_sleep ? -1 : 0);
  for (int i = 0; i < count; ++i) {
    const int socket = events[i].data.fd;
    if (socket == news_.get()) {
      if (!Admit()) return false;
      continue;
    }
    const bool has_hung_up = !ports_.at(socket)->AnswerBell();
    awake_[socket] = {Clock::now(), has_hung_up};
    if (has_hung_up) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket, nullptr);
  }
  return true;
}

bool RingServer::Admit() {
  MutexLock lock(mutex_);
  eventfd_t count = 0;
  eventfd_read(news_.get(), &count);
  std::vector<Arrival> arrivals = std::exchange(arrivals_, {});
  if (stopping_) return false;
  lock.unlock();
  for (Arrival& arrival : arrivals) {
    const auto port =
        std::make_shared<RingPort>(std::move(arrival.ring), node_.memory.overhead_budget());
    if (const absl::Status watched = Watch(epoll_.get(), port->socket()); !watched.ok()) {
      port->Finish(watched);
      continue;
    }
    ports_[port->socket()] = port;
    awake_[port->socket()] = {Clock::now()};
    std::make_shared<SubmitStream>(node_, std::move(arrival.client), port)->Serve();
  }
  return true;
}

// Returns whether there was anything to do.
bool RingServer::TakeTurns(bool may_spin) {
  bool worked = false;
  Clock::time_point now = Clock::now();
  for (auto entry = awake_.begin(); entry != awake_.end();) {
    auto& [socket, awake] = *entry;
    RingPort& port = *ports_.at(socket);
    const Clock::time_point end_of_turn = now + kLongestTurn;
    bool is_quiet = true;
    while (now < end_of_turn && port.Step()) {
      awake.last_used = now = Clock::now();
      is_quiet = false;
      worked = true;
    }
    if (is_quiet && awake.has_hung_up) {
      port.Abandon();
      ports_.erase(socket);
    } else if (!is_quiet || (may_spin && now - awake.last_used < kLongestWake) || !port.Doze()) {
      ++entry;
      continue;
    }
    entry = awake_.erase(entry);
  }
  return worked;
}

}  // namespace ferry::server
