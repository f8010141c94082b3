#pragma once

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/mutex.h"
#include "server/exec/client.h"
#include "server/runtime/thread_pool.h"

namespace ferry::server {

// The clients that have not ended, by secret. Any thread may use it.
class ClientRegistry {
 public:
  ClientRegistry(MemoryManager& memory, EventLoop& loop, ThreadPool& threads)
      : memory_(memory), loop_(loop), threads_(threads) {}

  absl::StatusOr<std::shared_ptr<Client>> Connect(ClientOptions options);
  absl::StatusOr<std::shared_ptr<Client>> Find(absl::string_view secret);
  std::vector<std::shared_ptr<Client>> All();

  // `cause` completes "this client has ended: ". Only the first call for a client counts.
  void End(const Client& client, const std::string& cause);

  // If there has been no client for `limit`, admits no more, and returns zero. Otherwise returns
  // how long to wait before asking again.
  absl::Duration CloseIfUnusedFor(absl::Duration limit);

  // Ends all clients, and admits no more.
  void Close();

 private:
  struct Entry {
    std::shared_ptr<Client> client;
    EventLoop::Timer idle_check;
  };

  EventLoop::Timer ScheduleIdleCheck(const std::string& secret, absl::Duration delay);
  void CheckIdle(const std::string& secret);

  MemoryManager& memory_;
  EventLoop& loop_;
  ThreadPool& threads_;

  Mutex mutex_;
  std::unordered_map<std::string, Entry> clients_ ABSL_GUARDED_BY(mutex_);
  EventLoop::Clock::time_point last_end_ ABSL_GUARDED_BY(mutex_) = EventLoop::Clock::now();
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ferry::server
