// Element-wise reductions of several arrays.
//
// - Sources are combined from first to last, so equal inputs give equal bits.
// - Floats narrower than float32 are combined in float32, and rounded once.
// - Integers wrap. For bool, sum and max mean "or", and prod and min mean "and".
// - NaN wins a min or a max. Of zeros with both signs, the first does.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"
#include "core/dtype.h"
#include "core/reduction.h"
#include "kernels/store_hint.h"

namespace ferry {

struct ReduceSpec {
  Reduction reduction = Reduction::kSum;  // It must pass CheckReduction().
  // Of the sources and the destinations. If they differ, one is float32 and the other narrower.
  DType from = DType::kFloat32;
  DType to = DType::kFloat32;
  // An average is a sum that is divided by this. It is 1 for the other reductions.
  int divisor = 1;
};

// Writes elements [begin, end) of each destination. There is at least one source. A destination may
// be one of the sources, but must not otherwise overlap them. All are aligned to their elements.
void Reduce(const ReduceSpec& spec, absl::Span<const std::byte* const> sources,
            absl::Span<std::byte* const> destinations, int64_t begin, int64_t end, StoreHint hint);

}  // namespace ferry
