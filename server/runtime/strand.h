#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "server/runtime/blocking_pool.h"

namespace ferry::server {

// Runs work that may block, one piece at a time and in order. Destroying it drops none. Any thread
// may use it.
class Strand {
 public:
  explicit Strand(BlockingPool& threads) : threads_(threads) {}

  void Run(absl::AnyInvocable<void()> work) const {
    const std::lock_guard lock(state_->mutex);
    state_->queue.push_back(std::move(work));
    if (!std::exchange(state_->running, true)) threads_.Run([state = state_] { state->Drain(); });
  }

 private:
  struct State {
    void Drain() {
      for (std::unique_lock lock(mutex); (running = !queue.empty()); lock.lock()) {
        absl::AnyInvocable<void()> work = std::move(queue.front());
        queue.pop_front();
        lock.unlock();
        std::exchange(work, nullptr)();
      }
    }

    std::mutex mutex;
    std::deque<absl::AnyInvocable<void()>> queue;
    bool running = false;
  };

  BlockingPool& threads_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace ferry::server
