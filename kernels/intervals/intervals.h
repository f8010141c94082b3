#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/intervals/interval_plan.h"
#include "kernels/store_hint.h"

namespace ferry {

// Copies packed elements [begin, end) in the plan's direction. Splitting the work by packed
// elements balances it by bytes, however long or many the intervals are.
void CopyIntervals(const IntervalPlan& plan, std::byte* whole, std::byte* packed,
                   int64_t element_bytes, int64_t begin, int64_t end, StoreHint hint);

}  // namespace ferry
