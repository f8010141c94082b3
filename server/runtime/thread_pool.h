#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "core/mutex.h"

namespace ferry::server {

// The threads that compute. Work given to them must never block. Jobs take turns chunk by chunk,
// so a small op does not wait for a huge one.
class ThreadPool {
 public:
  // 0 means one for each core that this process may use.
  explicit ThreadPool(int thread_count);
  ~ThreadPool() { Stop(); }

  int thread_count() const { return thread_count_; }

  // Runs `body` for each chunk in [0, chunk_count), in parallel, and then `done`. Does not block.
  void ParallelFor(int64_t chunk_count, absl::AnyInvocable<void(int64_t) const> body,
                   absl::AnyInvocable<void()> done);

  void Run(absl::AnyInvocable<void()> work);

  // Finishes all work, and any that it leads to.
  void Stop();

 private:
  struct Job {
    absl::AnyInvocable<void(int64_t) const> body;
    absl::AnyInvocable<void()> done;
    int64_t unstarted = 0;
    int64_t unfinished = 0;
    int64_t next_chunk = 0;
  };

  void Work();

  const int thread_count_;
  Mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::shared_ptr<Job>> jobs_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace ferry::server
