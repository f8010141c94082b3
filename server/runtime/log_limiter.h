#pragma once

#include <chrono>

#include "core/mutex.h"

namespace ferry::server {

// For a message that a caller with no token can cause, so that it cannot fill the log. Thread-safe.
class LogLimiter {
 public:
  // Allows `burst` messages every 10 seconds.
  explicit LogLimiter(int burst = 1) : burst_(burst) {}

  bool Allows() {
    const MutexLock lock(mutex_);
    if (const auto now = std::chrono::steady_clock::now(); now >= refill_time_) {
      refill_time_ = now + std::chrono::seconds(10);
      left_ = burst_;
    }
    return left_ > 0 && left_-- > 0;
  }

 private:
  const int burst_;
  Mutex mutex_;
  std::chrono::steady_clock::time_point refill_time_ ABSL_GUARDED_BY(mutex_);
  int left_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ferry::server
