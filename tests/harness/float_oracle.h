// The narrow floats by brute force, sharing nothing with the product: a table of every value, from
// the formats' definitions, and a search for the nearest.
#pragma once

#include <cstdint>
#include <vector>

#include "core/dtype.h"

namespace ferry {

inline constexpr DType kModelFloats[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
inline constexpr DType kFp8Formats[] = {DType::kFloat8E4M3FN, DType::kFloat8E5M2,
                                        DType::kFloat8E4M3FNUZ, DType::kFloat8E5M2FNUZ};

// Both take float32, float16, bfloat16 or an FP8 type.
float OracleDecode(DType dtype, uint32_t code);
uint32_t OracleEncode(DType dtype, float value, bool saturate = false);

// Equal bits, or both NaN.
bool SameFloat(DType dtype, uint32_t a, uint32_t b);

// Codes to and from little-endian bytes.
std::vector<std::byte> PackCodes(DType dtype, const std::vector<uint32_t>& codes);
uint32_t CodeAt(DType dtype, const std::byte* bytes, int64_t index);

}  // namespace ferry
