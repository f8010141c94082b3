#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/scale_grid.h"

namespace ferry {

// The largest value of E4M3FN, which is the format that quantizing gives.
inline constexpr float kLargestE4M3 = 448;

// One pass of scaled FP8. To quantize, zero the scales, and run the first three in turn.
struct ScaledFp8Step {
  enum class Kind {
    kMeasure,  // Raises each scale to the largest finite magnitude among its elements.
    kDivide,   // Turns each such magnitude into a scale. This one counts scales, and not elements.
    kEncode,   // As EncodeFp8() does, with each element's own scale.
    kDecode,   // As DecodeFp8() does.
  };

  Kind kind = Kind::kMeasure;
  DType wide_dtype = DType::kFloat32;  // Requires IsModelFloat().
  ScaleGrid grid;
  // Each is aligned to its elements, and none overlaps another.
  std::byte* wide = nullptr;
  std::byte* codes = nullptr;
  std::byte* scales = nullptr;  // float32.
  int64_t count = 0;
  DType format = DType::kFloat8E4M3FN;  // For kEncode and kDecode. Requires IsFloat8().
};

// Never 0: if the quotient is 0, the scale is 1, under which every code is 0.
constexpr float ScaleFor(float largest_magnitude) {
  const float scale = largest_magnitude / kLargestE4M3;
  return scale > 0 ? scale : 1;
}

}  // namespace ferry
