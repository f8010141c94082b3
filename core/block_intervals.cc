#include "core/block_intervals.h"

#include "core/limits.h"
#include "core/status.h"

namespace ferry {

absl::StatusOr<std::vector<Interval>> BlockIntervals(const Shape& shape,
                                                     absl::Span<const int64_t> block_ids,
                                                     int axis) {
  FERRY_RETURN_IF_ERROR(CheckShape(shape));
  const int64_t own = axis < 0 ? axis + std::ssize(shape) : axis;
  if (own < 0 || own >= std::ssize(shape)) {
    return InvalidArgument("the shape %s has no axis %d; give the one that counts the blocks",
                           FormatShape(shape), axis);
  }
  std::vector<Interval> runs;  // Of blocks.
  for (const int64_t id : block_ids) {
    if (id < 0 || id >= shape[own]) {
      return InvalidArgument("there is no block %d; axis %d of %s has %d, counted from 0", id, axis,
                             FormatShape(shape), shape[own]);
    }
    if (runs.empty() || runs.back().end != id) runs.push_back({id, id});
    ++runs.back().end;
  }
  std::vector<Interval> intervals;
  if (runs.empty() || ElementCount(shape) == 0) return intervals;
  const int64_t outer = ElementCount({shape.begin(), shape.begin() + own});
  const int64_t inner = ElementCount({shape.begin() + own + 1, shape.end()});
  if (outer > kMaxIntervals / std::ssize(runs)) {
    return InvalidArgument("these blocks of %s are over %d intervals; give fewer at a time",
                           FormatShape(shape), kMaxIntervals);
  }
  for (int64_t first = 0; first < outer * shape[own]; first += shape[own]) {
    for (const Interval& run : runs) {
      intervals.push_back({(first + run.start) * inner, (first + run.end) * inner});
    }
  }
  return intervals;
}

}  // namespace ferry
