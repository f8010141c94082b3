#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "kernels/store_hint.h"

namespace ferry {

// Casts among float32, float16 and bfloat16, to nearest even. Overflow gives infinity.
void CastModelFloats(DType from, const std::byte* in, DType to, std::byte* out, int64_t count,
                     StoreHint hint);

}  // namespace ferry
