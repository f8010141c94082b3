#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "core/interval.h"
#include "core/shape.h"
#include "core/status.h"

namespace ferry {

// A checked, private copy of an interval list. The intervals' elements, laid end to end in the
// order given, are the *packed* tensor; the tensor that they index is the *whole* one.
class IntervalPlan {
 public:
  enum class Direction { kSlice, kSet };  // Whole to packed, and packed to whole.

  // A run ends where the next one starts in the packed tensor.
  struct Run {
    int64_t whole_offset;
    int64_t packed_offset;
  };

  // The most memory that Make() uses.
  static int64_t ScratchBytes(int64_t interval_count, Direction direction);

  // Reads each interval exactly once, so another process may be changing the list. InvalidArgument,
  // naming the interval, if one is reversed or out of range, or if two overlap in a set.
  static absl::StatusOr<IntervalPlan> Make(absl::Span<const Interval> intervals,
                                           int64_t whole_count, Direction direction);

  // Refuses a list that is no int64[n,2], or that is too long.
  static absl::Status CheckList(DType dtype, const Shape& shape);

  // Refuses a packed tensor whose element count differs from the intervals' total.
  absl::Status CheckPacked(DType dtype, const Shape& shape) const;

  Direction direction() const { return direction_; }
  int64_t packed_count() const { return runs_.back().packed_offset; }

  // One run per interval, and then a sentinel that marks the end.
  absl::Span<const Run> runs() const { return runs_; }

 private:
  explicit IntervalPlan(Direction direction) : direction_(direction) {}

  Interval IntervalAt(size_t index) const;
  absl::Status CheckDisjoint() const;

  Direction direction_;
  std::vector<Run> runs_;
};

// Neither interval op casts.
absl::Status CheckSameDType(DType source, DType destination);

}  // namespace ferry
