#include "kernels/intervals/intervals.h"

#include <algorithm>
#include <array>

#include "kernels/copy/copy.h"

namespace ferry {

void CopyIntervals(const IntervalPlan& plan, std::byte* whole, std::byte* packed,
                   int64_t element_bytes, int64_t begin, int64_t end, StoreHint hint) {
  const bool slicing = plan.direction() == IntervalPlan::Direction::kSlice;
  const absl::Span<const IntervalPlan::Run> runs = plan.runs();
  const auto* run =
      std::ranges::upper_bound(runs, begin, {}, &IntervalPlan::Run::packed_offset) - 1;
  std::array<ByteRun, 256> batch;
  while (begin < end) {
    size_t count = 0;
    for (; count < batch.size() && begin < end; ++count, ++run) {
      const int64_t stop = std::min(end, run[1].packed_offset);
      std::byte* in_whole =
          whole + (run->whole_offset + begin - run->packed_offset) * element_bytes;
      std::byte* in_packed = packed + begin * element_bytes;
      batch[count] = {slicing ? in_whole : in_packed, slicing ? in_packed : in_whole,
                      (stop - begin) * element_bytes};
      begin = stop;
    }
    CopyRuns({batch.data(), count}, hint);
  }
}

}  // namespace ferry
