// Plain scalar answers, by which the demo and the benchmarks check the daemon's. They share no code
// with its kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"
#include "core/dtype.h"
#include "core/interval.h"
#include "core/status.h"

namespace ferry::cli {

absl::Status CheckEqual(absl::Span<const std::byte> actual, absl::Span<const std::byte> expected);

// Passes if `packed` is the intervals of `whole`, whose elements are `width` bytes, end to end.
absl::Status CheckPacked(absl::Span<const std::byte> whole, absl::Span<const Interval> intervals,
                         int64_t width, absl::Span<const std::byte> packed);

// The largest finite magnitude. Requires IsModelFloat(dtype).
float LargestMagnitude(DType dtype, absl::Span<const std::byte> values);

// Passes if `out` holds each value of `in`, divided by `divisor`, multiplied by `factor`, and
// rounded to nearest even. The dtypes are float32, float16, bfloat16 or E4M3FN, which saturates.
struct Conversion {
  DType from;
  DType to;
  float divisor = 1;
  float factor = 1;
};
absl::Status CheckConversion(const Conversion& conversion, absl::Span<const std::byte> in,
                             absl::Span<const std::byte> out);

// Fills `out` with floats that look like trained weights: the same ones for the same seed.
void FillWithWeights(DType dtype, uint64_t seed, absl::Span<std::byte> out);

}  // namespace ferry::cli
