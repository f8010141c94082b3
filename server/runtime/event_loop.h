#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "absl/time/time.h"
#include "core/mutex.h"
#include "core/os/unique_fd.h"
#include "core/status.h"

namespace ferry::server {

// The one thread that owns deadlines and watches descriptors. Callbacks must not block. Any thread
// may call any method, but a callback that has been picked may still run after Cancel() or
// Unwatch(), so it should hold what it uses weakly.
class EventLoop {
 public:
  using Clock = std::chrono::steady_clock;
  using Timer = std::pair<Clock::time_point, uint64_t>;

  static absl::StatusOr<std::unique_ptr<EventLoop>> Start();
  ~EventLoop() { Stop(); }

  Timer After(absl::Duration delay, absl::AnyInvocable<void()> callback);
  void Cancel(const Timer& timer);

  // Calls back for as long as `fd` is readable or hung up. Unwatch it before closing it.
  absl::Status Watch(int fd, std::function<void()> callback);
  void Unwatch(int fd);

  // No callback runs after this returns.
  void Stop();

 private:
  EventLoop(UniqueFd epoll, UniqueFd alarm) : epoll_(std::move(epoll)), alarm_(std::move(alarm)) {}

  void Run();
  void RunDueTimers();
  void SetAlarm(Clock::time_point time) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const UniqueFd epoll_;
  const UniqueFd alarm_;

  Mutex mutex_;
  std::map<Timer, absl::AnyInvocable<void()>> timers_ ABSL_GUARDED_BY(mutex_);
  std::map<int, std::function<void()>> watches_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point alarm_time_ ABSL_GUARDED_BY(mutex_) = Clock::time_point::max();
  uint64_t timer_count_ ABSL_GUARDED_BY(mutex_) = 0;

  bool stopping_ = false;  // Only the loop's thread uses it.
  std::thread thread_;
};

}  // namespace ferry::server
