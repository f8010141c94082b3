#include "client/cpp/internal/rpc/worker.h"

#include <condition_variable>
#include <deque>
#include <thread>
#include <utility>

#include "core/mutex.h"

namespace ferry::internal {

struct Worker::State {
  void Work() {
    for (MutexLock lock(mutex);; lock.lock()) {
      while (!stopping && jobs.empty()) wake.wait(lock);
      if (jobs.empty()) return;
      absl::AnyInvocable<void()> job = std::move(jobs.front());
      jobs.pop_front();
      lock.unlock();
      job();
    }
  }

  Mutex mutex;
  std::condition_variable wake;
  std::deque<absl::AnyInvocable<void()>> jobs ABSL_GUARDED_BY(mutex);
  bool started ABSL_GUARDED_BY(mutex) = false;
  bool stopping ABSL_GUARDED_BY(mutex) = false;
};

Worker::Worker() : state_(std::make_shared<State>()) {}

Worker::~Worker() {
  const MutexLock lock(state_->mutex);
  state_->stopping = true;
  state_->wake.notify_one();
}

void Worker::Run(absl::AnyInvocable<void()> job) {
  const std::shared_ptr<State> state = state_;  // The job may destroy this worker.
  const MutexLock lock(state->mutex);
  state->jobs.push_back(std::move(job));
  if (!std::exchange(state->started, true)) std::thread(&State::Work, state).detach();
  state->wake.notify_one();
}

}  // namespace ferry::internal
