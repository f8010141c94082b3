#include "client/cpp/internal/rpc/worker.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace ferry::internal {

struct Worker::State {
  void Work() {
    for (std::unique_lock lock(mutex);; lock.lock()) {
      wake.wait(lock, [this] { return stopping || !jobs.empty(); });
      if (jobs.empty()) return;
      absl::AnyInvocable<void()> job = std::move(jobs.front());
      jobs.pop_front();
      lock.unlock();
      job();
    }
  }

  std::mutex mutex;
  std::condition_variable wake;
  std::deque<absl::AnyInvocable<void()>> jobs;
  bool started = false;
  bool stopping = false;
};

Worker::Worker() : state_(std::make_shared<State>()) {}

Worker::~Worker() {
  const std::lock_guard lock(state_->mutex);
  state_->stopping = true;
  state_->wake.notify_one();
}

void Worker::Run(absl::AnyInvocable<void()> job) {
  const std::shared_ptr<State> state = state_;  // The job may destroy this worker.
  const std::lock_guard lock(state->mutex);
  state->jobs.push_back(std::move(job));
  if (!std::exchange(state->started, true)) std::thread(&State::Work, state).detach();
  state->wake.notify_one();
}

}  // namespace ferry::internal
