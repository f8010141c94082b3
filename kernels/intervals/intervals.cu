#include "kernels/copy/segments.cuh"

namespace ferry::cuda {
namespace {

// Finds the interval that holds a packed byte. Successive calls must ask for ascending bytes.
class IntervalFinder {
 public:
  FERRY_DEVICE explicit IntervalFinder(const SegmentArguments& arguments) : arguments_(arguments) {}

  FERRY_DEVICE Segment At(int64_t place) {
    if (index_ >= 0 && place < found_.end) return found_;
    // Run `index_` starts at or before the place, and run `after` past it. The first search halves
    // the list. Later ones gallop, since the next interval is near.
    int64_t after = arguments_.run_count;
    for (int64_t leap = 1; index_ >= 0 && index_ + leap < after; leap *= 2) {
      (PackedStart(index_ + leap) <= place ? index_ : after) = index_ + leap;
    }
    while (after - index_ > 1) {
      const int64_t middle = (index_ + after) / 2;
      (PackedStart(middle) <= place ? index_ : after) = middle;
    }
    const int64_t begin = PackedStart(index_);
    found_ = {begin, PackedStart(index_ + 1), Field(index_, 0) - begin};
    return found_;
  }

 private:
  FERRY_DEVICE int64_t Field(int64_t run, int field) const {
    return Load<int64_t>(arguments_.runs + (2 * run + field) * 8) * arguments_.element_bytes;
  }
  FERRY_DEVICE int64_t PackedStart(int64_t run) const { return Field(run, 1); }

  const SegmentArguments& arguments_;
  int64_t index_ = -1;
  Segment found_ = {};
};

}  // namespace

FERRY_KERNEL(copy_intervals, SegmentArguments) {
  IntervalFinder finder(arguments);
  CopySegments(arguments, [&](int64_t place) { return finder.At(place); });
}

// A segment is the part of an interval that lies in one row.
FERRY_KERNEL(copy_strided_intervals, SegmentArguments) {
  IntervalFinder finder(arguments);
  CopySegments(arguments, [&](int64_t place) {
    const Segment interval = finder.At(place);
    const Segment row = RowAt(arguments, place + interval.shift);
    const int64_t row_begin = row.begin - interval.shift;
    return Segment{row_begin > interval.begin ? row_begin : interval.begin,
                   Min(interval.end, row.end - interval.shift), interval.shift + row.shift};
  });
}

}  // namespace ferry::cuda
