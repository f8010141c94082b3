// Blocking waits, for use on a BlockingPool's threads. A stop request ends each wait.
#pragma once

#include <condition_variable>
#include <memory>
#include <optional>
#include <stop_token>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "core/mutex.h"
#include "core/status.h"
#include "server/runtime/blocking_pool.h"

namespace ferry::server {

inline absl::Status StoppedWaitingError() { return absl::CancelledError("stopped"); }

// A Status or a StatusOr that is set once. Copies share it, and any thread may use it.
template <typename Result>
class Future {
 public:
  // Only the first result is kept.
  void Set(Result result) const {
    const MutexLock lock(state_->mutex);
    if (!state_->result) state_->result = std::move(result);
    state_->arrived.notify_all();
  }

  auto Setter() const {
    return [self = *this](Result result) { self.Set(std::move(result)); };
  }

  Result Await(const std::stop_token& stop) const {
    MutexLock lock(state_->mutex);
    if (!state_->arrived.wait(lock, stop, [this] { return IsSet(); })) {
      return StoppedWaitingError();
    }
    return *state_->result;
  }

  // Returns StoppedWaitingError() if `time` passes first.
  Result AwaitFor(absl::Duration time) const {
    MutexLock lock(state_->mutex);
    state_->arrived.wait_for(lock, absl::ToChronoNanoseconds(time), [this] { return IsSet(); });
    return state_->result.value_or(StoppedWaitingError());
  }

 private:
  bool IsSet() const {
    state_->mutex.AssertHeld();
    return state_->result.has_value();
  }

  struct State {
    Mutex mutex;
    std::condition_variable_any arrived;
    std::optional<Result> result ABSL_GUARDED_BY(mutex);
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

absl::Status Pause(absl::Duration time, const std::stop_token& stop);

// Runs `work` for each index on a thread of its own, and returns the first error once all have
// ended. An error also requests a stop on the token that every `work` call gets.
absl::Status RunTogether(BlockingPool& threads, int count, const std::stop_token& stop,
                         absl::FunctionRef<absl::Status(int, const std::stop_token&)> work);

}  // namespace ferry::server
