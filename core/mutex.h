// std::mutex with the attributes that clang's thread safety analysis needs, which libstdc++ lacks.
// Not absl::Mutex: ThreadSanitizer cannot see that one lock in a library built without it.
#pragma once

#include <mutex>

#include "absl/base/thread_annotations.h"

namespace ferry {

class ABSL_LOCKABLE Mutex : private std::mutex {
 public:
  // For a lambda that its caller runs under the lock, which the analysis cannot follow.
  void AssertHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

 private:
  friend class MutexLock;
};

// Holds the mutex for its scope. A std::condition_variable can wait on it.
class ABSL_SCOPED_LOCKABLE MutexLock : public std::unique_lock<std::mutex> {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : unique_lock(mutex) {}
  ~MutexLock() ABSL_UNLOCK_FUNCTION() {}

  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { unique_lock::lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { unique_lock::unlock(); }
};

}  // namespace ferry
