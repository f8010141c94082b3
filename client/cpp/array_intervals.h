// Internal: interval ops whose whole tensor is an array of this process. They run here, since
// staging it would read and write far more than the intervals.
#pragma once

#include "client/cpp/operand.h"
#include "kernels/intervals/interval_plan.h"

namespace ferry::internal {

// `whole` and `packed` have been through Stager::Resolve(). `mappable` says that the daemon is
// local.
absl::Status CopyArrayIntervals(const IntervalPlan& plan, const Array& whole, const Operand& packed,
                                bool mappable);

}  // namespace ferry::internal
