// Kernels named FROM_to_TO, between each model float and each FP8 format.
#include "kernels/cuda/convert.cuh"

namespace ferry::cuda {

#define FERRY_FP8_PAIR(wide, WideCodec, fp8, kFormat)                                        \
  FERRY_KERNEL(wide##_to_##fp8, ConvertArguments) {                                          \
    Convert(arguments, WideCodec(), Fp8Codec<kFormat>{arguments.scale, arguments.saturate}); \
  }                                                                                          \
  FERRY_KERNEL(fp8##_to_##wide, ConvertArguments) {                                          \
    Convert(arguments, Fp8Codec<kFormat>{arguments.scale, arguments.saturate}, WideCodec()); \
  }

#define FERRY_FP8_FORMAT(fp8, kFormat)                \
  FERRY_FP8_PAIR(float32, Float32Codec, fp8, kFormat) \
  FERRY_FP8_PAIR(float16, Float16Codec, fp8, kFormat) \
  FERRY_FP8_PAIR(bfloat16, BFloat16Codec, fp8, kFormat)

FERRY_FP8_FORMAT(float8_e4m3fn, kE4M3FNFormat)
FERRY_FP8_FORMAT(float8_e5m2, kE5M2Format)
FERRY_FP8_FORMAT(float8_e4m3fnuz, kE4M3FNUZFormat)
FERRY_FP8_FORMAT(float8_e5m2fnuz, kE5M2FNUZFormat)

}  // namespace ferry::cuda
