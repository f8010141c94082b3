// intervals.h, on a GPU.
#pragma once

#include "core/array.h"
#include "kernels/cuda/gpu.h"
#include "kernels/intervals/interval_plan.h"

namespace ferry::cuda {

// Copies the intervals of `runs`: consecutive runs of a plan, then one more that marks their end.
// `runs_on_gpu` is a copy of `runs`. `whole` may have any strides; `packed` covers the whole plan.
absl::Status CopyIntervals(Stream& stream, IntervalPlan::Direction direction,
                           absl::Span<const IntervalPlan::Run> runs, const std::byte* runs_on_gpu,
                           const Array& whole, std::byte* packed);

}  // namespace ferry::cuda
