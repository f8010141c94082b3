#pragma once

#include <deque>
#include <memory>

#include "core/mutex.h"
#include "server/runtime/blocking_pool.h"

namespace ferry::server {

// Runs work that may block, one piece at a time and in order. Queued work still runs after the
// Strand is destroyed. Thread-safe.
class Strand {
 public:
  explicit Strand(BlockingPool& threads) : threads_(threads) {}

  void Run(absl::AnyInvocable<void()> work) const {
    const MutexLock lock(state_->mutex);
    state_->queue.push_back(std::move(work));
    if (!std::exchange(state_->running, true)) threads_.Run([state = state_] { state->Drain(); });
  }

 private:
  struct State {
    void Drain() {
      for (MutexLock lock(mutex); (running = !queue.empty()); lock.lock()) {
        absl::AnyInvocable<void()> work = std::move(queue.front());
        queue.pop_front();
        lock.unlock();
        std::exchange(work, nullptr)();
      }
    }

    Mutex mutex;
    std::deque<absl::AnyInvocable<void()>> queue ABSL_GUARDED_BY(mutex);
    bool running ABSL_GUARDED_BY(mutex) = false;
  };

  BlockingPool& threads_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace ferry::server
