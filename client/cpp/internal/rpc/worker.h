// Internal: a thread for follow-up work that is too slow for the thread that reads results.
#pragma once

#include <memory>

#include "absl/functional/any_invocable.h"

namespace ferry::internal {

// Runs jobs in order. Its thread starts with the first, and is never joined, so a job may hold the
// last reference to the worker's owner. Any thread may use it.
class Worker {
 public:
  Worker();
  ~Worker();

  void Run(absl::AnyInvocable<void()> job);

 private:
  struct State;
  const std::shared_ptr<State> state_;
};

}  // namespace ferry::internal
