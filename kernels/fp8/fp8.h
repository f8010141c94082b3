// FP8 to and from float32, float16 and bfloat16. Buffers must be aligned to their elements, and
// must not overlap.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "kernels/store_hint.h"

namespace ferry {

struct Fp8Conversion {
  DType wide = DType::kFloat32;         // Requires IsModelFloat().
  DType format = DType::kFloat8E4M3FN;  // Requires IsFloat8().
  float scale = 1;
  // When encoding, overflow and infinity become the largest finite value. Otherwise they become
  // infinity in E5M2, and NaN in the other formats.
  bool saturate = true;
};

// Writes in[i] / scale, divided in float32 and rounded once. Ties go to even: in E4M3, 17 -> 16 and
// 19 -> 20. NaN stays NaN, and loses its sign as it does on a GPU.
void EncodeFp8(const Fp8Conversion& conversion, const std::byte* in, std::byte* out, int64_t count,
               StoreHint hint);

// Writes in[i] * scale, multiplied in float32 and rounded once to the wide type.
void DecodeFp8(const Fp8Conversion& conversion, const std::byte* in, std::byte* out, int64_t count,
               StoreHint hint);

}  // namespace ferry
