#include "kernels/intervals/interval_plan.h"

#include <string>

#include "absl/strings/str_join.h"
#include "core/limits.h"
#include "hwy/contrib/sort/vqsort.h"

namespace ferry {
namespace {

std::string Describe(size_t index, Interval interval) {
  return absl::StrFormat("interval %d, [%d, %d)", index, interval.start, interval.end);
}

// Volatile, or the compiler could load a bound again after it has been checked.
Interval ReadOnce(const volatile Interval& shared) { return {shared.start, shared.end}; }

}  // namespace

int64_t IntervalPlan::ScratchBytes(int64_t interval_count, Direction direction) {
  return (interval_count + 1) * static_cast<int64_t>(sizeof(Run)) *
         (direction == Direction::kSet ? 2 : 1);
}

absl::StatusOr<IntervalPlan> IntervalPlan::Make(absl::Span<const Interval> intervals,
                                                int64_t whole_count, Direction direction) {
  IntervalPlan plan(direction);
  plan.runs_.reserve(intervals.size() + 1);
  int64_t packed_count = 0;
  int64_t previous_end = 0;
  bool ascending = true;
  for (size_t i = 0; i < intervals.size(); ++i) {
    const Interval interval = ReadOnce(intervals[i]);
    if (interval.start > interval.end) {
      return InvalidArgument("%s, is reversed; write it as [start, end)", Describe(i, interval));
    }
    if (interval.start < 0 || interval.end > whole_count) {
      return InvalidArgument("%s, is out of range; keep it within the tensor's [0, %d)",
                             Describe(i, interval), whole_count);
    }
    plan.runs_.push_back({interval.start, packed_count});
    packed_count += interval.end - interval.start;
    if (packed_count > kMaxElements) {
      return InvalidArgument("%s, takes the total past the limit of 2^58 elements",
                             Describe(i, interval));
    }
    ascending &= interval.start >= previous_end;
    previous_end = interval.end;
  }
  plan.runs_.push_back({0, packed_count});
  if (direction == Direction::kSet && !ascending) FERRY_RETURN_IF_ERROR(plan.CheckDisjoint());
  return plan;
}

Interval IntervalPlan::IntervalAt(size_t index) const {
  const Run& run = runs_[index];
  return {run.whole_offset, run.whole_offset + runs_[index + 1].packed_offset - run.packed_offset};
}

// With starts and ends sorted separately, which is quicker than sorting pairs, an element is
// covered twice exactly when some start comes before the preceding end.
absl::Status IntervalPlan::CheckDisjoint() const {
  std::vector<int64_t> starts;
  std::vector<int64_t> ends;
  starts.reserve(runs_.size());
  ends.reserve(runs_.size());
  for (size_t i = 0; i + 1 < runs_.size(); ++i) {
    const Interval interval = IntervalAt(i);
    if (interval.start == interval.end) continue;
    starts.push_back(interval.start);
    ends.push_back(interval.end);
  }
  const hwy::Sorter sort;
  sort(starts.data(), starts.size(), hwy::SortAscending());
  sort(ends.data(), ends.size(), hwy::SortAscending());

  for (size_t next = 1; next < starts.size(); ++next) {
    const int64_t element = starts[next];
    if (element >= ends[next - 1]) continue;
    std::vector<std::string> culprits;
    for (size_t i = 0; culprits.size() < 2; ++i) {
      const Interval interval = IntervalAt(i);
      if (interval.start <= element && element < interval.end) {
        culprits.push_back(Describe(i, interval));
      }
    }
    return InvalidArgument("%s, overlap at element %d; a set must write each element only once",
                           absl::StrJoin(culprits, ", and "), element);
  }
  return absl::OkStatus();
}

absl::Status IntervalPlan::CheckList(DType dtype, const Shape& shape) {
  if (dtype != DType::kInt64 || shape.size() != 2 || shape[1] != 2) {
    return InvalidArgument("the intervals are %s; they must be int64[n,2]",
                           FormatTensor(dtype, shape));
  }
  if (shape[0] <= kMaxIntervals) return absl::OkStatus();
  return InvalidArgument("%d intervals are past the limit of %d; split them over several ops",
                         shape[0], kMaxIntervals);
}

absl::Status IntervalPlan::CheckPacked(DType dtype, const Shape& shape) const {
  if (ElementCount(shape) == packed_count()) return absl::OkStatus();
  return InvalidArgument(
      "the %d intervals cover %d elements, but the packed tensor %s has %d; they must be equal",
      runs_.size() - 1, packed_count(), FormatTensor(dtype, shape), ElementCount(shape));
}

absl::Status CheckSameDType(DType source, DType destination) {
  if (source == destination) return absl::OkStatus();
  return InvalidArgument("the source is %s and the destination %s; cast one with a move first",
                         NameOf(source), NameOf(destination));
}

}  // namespace ferry
