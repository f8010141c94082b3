#pragma once

#include <cstdint>

#include "core/status.h"

namespace ferry {

// Bounds a plan's memory and time, since a few thousand pieces can overlap in millions of ways.
class PlanBudget {
 public:
  explicit PlanBudget(int64_t max_copies) : max_copies_(max_copies) {}

  absl::Status AddCopies(int64_t count) {
    return (copies_ += count) > max_copies_ ? Exhausted() : absl::OkStatus();
  }

  // A step is one look at a box.
  absl::Status Spend(int64_t steps) {
    return (steps_ += steps) / kStepsPerCopy > max_copies_ ? Exhausted() : absl::OkStatus();
  }

 private:
  static constexpr int64_t kStepsPerCopy = 64;

  absl::Status Exhausted() const {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the layouts' pieces overlap in more ways than the limit of %d copies allows; plan for one "
        "node at a time, or for fewer tensors",
        max_copies_));
  }

  int64_t max_copies_;
  int64_t copies_ = 0;
  int64_t steps_ = 0;
};

}  // namespace ferry
