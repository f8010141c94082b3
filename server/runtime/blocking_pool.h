#pragma once

#include <condition_variable>
#include <deque>

#include "absl/functional/any_invocable.h"
#include "core/mutex.h"

namespace ferry::server {

// Threads for work that waits on the network. Each piece of work starts at once, on a thread of its
// own, since one group's wait must never hold up another's. Idle threads exit.
class BlockingPool {
 public:
  ~BlockingPool() { Stop(); }

  void Run(absl::AnyInvocable<void()> work);

  // Waits for all work, and any that it leads to.
  void Stop();

 private:
  void Work();

  Mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable exited_;
  std::deque<absl::AnyInvocable<void()>> queue_ ABSL_GUARDED_BY(mutex_);
  size_t thread_count_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t idle_count_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ferry::server
