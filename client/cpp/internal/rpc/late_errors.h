// Internal: the collectives whose wait has returned while they still run on a GPU.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <optional>
#include <set>

#include "core/mutex.h"
#include "core/status.h"

namespace ferry::internal {

// If one of those fails, the program has gone on with wrong values, and its next call must say so.
// Safe to use from several threads.
class LateErrors {
 public:
  // Each Expect() is followed by a Settle().
  void Expect(uint64_t group_id);
  void Settle(uint64_t group_id, const absl::Status& outcome);

  // Blocks until those of the group, or all, have ended. Each has a deadline.
  void Await(std::optional<uint64_t> group_id);

  // Gives an error once.
  absl::Status Take();

  // For the error of a call on a group. If it says that the group has ended, it matters more
  // whether an earlier collective has failed too.
  absl::Status Explain(uint64_t group_id, const absl::Status& error);

 private:
  Mutex mutex_;
  std::condition_variable settled_;
  std::multiset<uint64_t> running_ ABSL_GUARDED_BY(mutex_);
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::internal
