// The casting, broadcasting copy, between dtypes that pass CheckCast(). Values convert as in
// PyTorch:
//
// - Floats round to nearest even. Anything reaches a float narrower than float32 by way of float32.
// - Overflow gives infinity, or NaN in the FNUZ formats, except that E4M3FN saturates.
// - Integers wrap. Floats become integers by truncating.
// - Complex numbers lose their imaginary part. Anything but zero is true.
//
// Where PyTorch leaves it undefined, a float is clamped to 64 bits and then wraps, and NaN gives 0.
#pragma once

#include <cstdint>

#include "core/shape.h"
#include "kernels/store_hint.h"

namespace ferry {

// Writes elements [begin, end) of `to`. Requires BroadcastsTo(from.shape, to.shape), buffers that
// are aligned to their elements, and no overlap.
void Cast(const TensorView& from, const TensorView& to, int64_t begin, int64_t end, StoreHint hint);

// The same for `count` consecutive elements.
void CastRun(DType from, const std::byte* in, DType to, std::byte* out, int64_t count,
             StoreHint hint);

}  // namespace ferry
