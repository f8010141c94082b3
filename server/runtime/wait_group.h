#pragma once

#include <memory>

#include "core/mutex.h"
#include "core/status.h"

namespace ferry::server {

// Ends work that has parallel parts. `done` gets the first error, once every part has ended and
// every copy of this is gone. Any thread may use it.
class WaitGroup {
 public:
  explicit WaitGroup(Done done) : state_(new State{std::move(done)}) {}

  Done Part() const {
    return [part = *this](const absl::Status& outcome) mutable {
      WaitGroup(std::move(part)).Add(outcome);
    };
  }

  void Add(const absl::Status& outcome) const {
    const MutexLock lock(state_->mutex);
    state_->status.Update(outcome);
  }

  bool has_failed() const {
    const MutexLock lock(state_->mutex);
    return !state_->status.ok();
  }

 private:
  struct State {
    ~State() { done(status); }

    Done done;
    Mutex mutex;
    absl::Status status ABSL_GUARDED_BY(mutex);
  };

  std::shared_ptr<State> state_;
};

}  // namespace ferry::server
