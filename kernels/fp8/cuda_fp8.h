// fp8.h, on a GPU. The results have the same bits.
#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/fp8/fp8.h"
#include "kernels/fp8/scaled_fp8_step.h"

namespace ferry::cuda {

absl::Status EncodeFp8(Stream& stream, const Fp8Conversion& conversion, const std::byte* in,
                       std::byte* out, int64_t count);
absl::Status DecodeFp8(Stream& stream, const Fp8Conversion& conversion, const std::byte* in,
                       std::byte* out, int64_t count);

absl::Status RunScaledFp8(Stream& stream, const ScaledFp8Step& step);

}  // namespace ferry::cuda
