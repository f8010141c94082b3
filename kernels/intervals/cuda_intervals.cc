#include "kernels/intervals/cuda_intervals.h"

#include "kernels/copy/cuda_copy.h"

extern "C" const char kFerryIntervalsImage[];

namespace ferry::cuda {

absl::Status CopyIntervals(Stream& stream, IntervalPlan::Direction direction,
                           absl::Span<const IntervalPlan::Run> runs, const std::byte* runs_on_gpu,
                           const Array& whole, std::byte* packed) {
  SegmentArguments arguments = RowsOf(whole);
  arguments.packed = packed;
  arguments.packing = direction == IntervalPlan::Direction::kSlice;
  arguments.runs = runs_on_gpu;
  arguments.run_count = std::ssize(runs) - 1;
  arguments.element_bytes = SizeOf(whole.dtype);
  arguments.begin = runs.front().packed_offset * arguments.element_bytes;
  arguments.end = runs.back().packed_offset * arguments.element_bytes;
  return stream.Launch(
      {kFerryIntervalsImage, IsDense(whole) ? "copy_intervals" : "copy_strided_intervals"},
      arguments.BlockCount(), &arguments);
}

}  // namespace ferry::cuda
