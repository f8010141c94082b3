// Chosen blocks of a paged cache, as intervals for SliceIntervals() and SetIntervals().
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/interval.h"
#include "core/shape.h"

namespace ferry {

// The elements of a tensor whose index along `axis` is one of `block_ids`. Packed, they are the
// tensor with that axis cut down to those blocks, in the order given. A negative axis counts from
// the last. For the shape [2, 8, 16], axis 1 and the blocks 5, 6 and 0, the intervals are
// [80, 112), [0, 16), [208, 240) and [128, 144).
absl::StatusOr<std::vector<Interval>> BlockIntervals(const Shape& shape,
                                                     absl::Span<const int64_t> block_ids, int axis);

}  // namespace ferry
