// Internal: interval ops whose whole tensor is an array of this process. They run here, since
// staging it would read and write far more than the intervals.
#pragma once

#include "client/cpp/internal/staging/stager.h"
#include "client/cpp/operand.h"
#include "kernels/intervals/interval_plan.h"

namespace ferry::internal {

// `whole` and `packed` have been through Stager::Resolve(). On a GPU, the copy goes in the caller's
// stream, and has ended when this returns.
absl::Status CopyArrayIntervals(Stager& stager, const IntervalPlan& plan, const Array& whole,
                                const Operand& packed);

}  // namespace ferry::internal
