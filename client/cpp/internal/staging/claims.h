// Internal: a *claim* marks an array that one of the client's unfinished ops has yet to write.
#pragma once

#include <future>
#include <list>

#include "client/cpp/internal/rpc/interrupter.h"
#include "core/array.h"
#include "core/mutex.h"

namespace ferry::internal {

// The daemon orders the ops on its tensors, but it cannot see a staged output being copied back.
// Safe to use from several threads.
class Claims {
 private:
  struct Claim {
    Array array;
    Extent extent;
    std::shared_future<void> released;
  };

 public:
  using Id = std::list<Claim>::iterator;

  Id Add(const Array& array, std::shared_future<void> released);
  void Remove(Id id);

  // Waits for the claims that overlap `array`.
  absl::Status Await(const Array& array, const Interrupter& interrupter, absl::Duration timeout);

 private:
  Mutex mutex_;
  std::list<Claim> claims_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::internal
