#include "server/runtime/event_loop.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <algorithm>

namespace ferry::server {

absl::StatusOr<std::unique_ptr<EventLoop>> EventLoop::Start() {
  UniqueFd epoll(epoll_create1(EPOLL_CLOEXEC));
  UniqueFd alarm(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!epoll.valid() || !alarm.valid()) return ErrnoError("cannot create the event loop");
  std::unique_ptr<EventLoop> loop(new EventLoop(std::move(epoll), std::move(alarm)));
  FERRY_RETURN_IF_ERROR(loop->Watch(loop->alarm_.get(), [&loop = *loop] { loop.RunDueTimers(); }));
  loop->thread_ = std::thread(&EventLoop::Run, loop.get());
  return loop;
}

EventLoop::Timer EventLoop::After(absl::Duration delay, absl::AnyInvocable<void()> callback) {
  delay = std::clamp(delay, absl::ZeroDuration(), absl::Hours(1'000'000));
  const Clock::time_point time = Clock::now() + absl::ToChronoNanoseconds(delay);
  const MutexLock lock(mutex_);
  const Timer timer = {time, ++timer_count_};
  timers_.emplace(timer, std::move(callback));
  if (time < alarm_time_) SetAlarm(time);
  return timer;
}

void EventLoop::Cancel(const Timer& timer) {
  decltype(timers_)::node_type destroyed_unlocked;
  const MutexLock lock(mutex_);
  destroyed_unlocked = timers_.extract(timer);
}

absl::Status EventLoop::Watch(int fd, std::function<void()> callback) {
  const MutexLock lock(mutex_);
  epoll_event event = {.events = EPOLLIN, .data = {.fd = fd}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) return ErrnoError("epoll_ctl");
  watches_[fd] = std::move(callback);
  return absl::OkStatus();
}

void EventLoop::Unwatch(int fd) {
  decltype(watches_)::node_type destroyed_unlocked;
  const MutexLock lock(mutex_);
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
  destroyed_unlocked = watches_.extract(fd);
}

void EventLoop::Stop() {
  if (!thread_.joinable()) return;
  After(absl::ZeroDuration(), [this] { stopping_ = true; });
  thread_.join();

  // Callbacks may own objects that must go before the loop's other users do.
  decltype(timers_) timers;
  decltype(watches_) watches;
  const MutexLock lock(mutex_);
  timers.swap(timers_);
  watches.swap(watches_);
}

void EventLoop::Run() {
  while (!stopping_) {
    // One at a time, so that no event is left over for a descriptor that a callback has closed.
    epoll_event event = {};
    if (epoll_wait(epoll_.get(), &event, 1, -1) != 1) continue;
    std::function<void()> callback;
    {
      const MutexLock lock(mutex_);
      const int fd = event.data.fd;
      if (const auto watch = watches_.find(fd); watch != watches_.end()) callback = watch->second;
    }
    if (callback) callback();
  }
}

void EventLoop::RunDueTimers() {
  while (true) {
    decltype(timers_)::node_type due;
    {
      const MutexLock lock(mutex_);
      const auto next = timers_.empty() ? Clock::time_point::max() : timers_.begin()->first.first;
      if (next > Clock::now()) return SetAlarm(next);
      due = timers_.extract(timers_.begin());
    }
    due.mapped()();
  }
}

// Setting a timerfd also clears it.
void EventLoop::SetAlarm(Clock::time_point time) {
  alarm_time_ = time;
  itimerspec setting = {};
  if (time != Clock::time_point::max()) {
    setting.it_value = absl::ToTimespec(absl::FromChrono(time.time_since_epoch()));
  }
  timerfd_settime(alarm_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

}  // namespace ferry::server
