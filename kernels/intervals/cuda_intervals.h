// intervals.h, on a GPU.
#pragma once

#include "core/array.h"
#include "kernels/cuda/gpu.h"
#include "kernels/intervals/interval_plan.h"

namespace ferry::cuda {

// Copies the intervals of `runs`, which are consecutive ones of a plan, and the one that ends them.
// `runs_on_gpu` is a copy of those. `whole` may have any strides, and `packed` is for all of the
// plan.
absl::Status CopyIntervals(Stream& stream, IntervalPlan::Direction direction,
                           absl::Span<const IntervalPlan::Run> runs, const std::byte* runs_on_gpu,
                           const Array& whole, std::byte* packed);

}  // namespace ferry::cuda
