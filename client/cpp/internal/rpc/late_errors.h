// Internal: the collectives whose wait has returned while they still run on a GPU.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <optional>
#include <set>

#include "core/mutex.h"
#include "core/status.h"

namespace ferry::internal {

// If such a collective fails, the program has already used wrong values, so its next call must
// report this *late error*. Safe to use from several threads.
class LateErrors {
 public:
  // Each Expect() is followed by a Settle().
  void Expect(uint64_t group_id);
  void Settle(uint64_t group_id, const absl::Status& outcome);

  // Blocks until the group's collectives, or all groups', have ended. Each has a deadline.
  void Await(std::optional<uint64_t> group_id);

  // Returns the first late error, if any, and clears it.
  absl::Status Take();

  // If `error` may mean that the group has ended, waits for the group's running collectives and
  // returns their late error, which matters more. Otherwise, or if there is none, returns `error`.
  absl::Status Explain(uint64_t group_id, const absl::Status& error);

 private:
  Mutex mutex_;
  std::condition_variable settled_;
  std::multiset<uint64_t> running_ ABSL_GUARDED_BY(mutex_);
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::internal
