// Layouts of the floats that have fewer exponent bits than float32: sign, exponent, mantissa.
#pragma once

#include <cstdint>

namespace ferry {

struct Minifloat {
  int mantissa_bits;
  int bias;
  int32_t largest_code;  // Of the largest finite value.
  int32_t nan_code;      // The one that encoding gives.
  // In the FNUZ formats, the code of negative zero is the only NaN.
  bool has_negative_zero;
};

inline constexpr Minifloat kFloat16Format = {10, 15, 0x7BFF, 0x7E00, true};  // Largest: 65504.
inline constexpr Minifloat kE4M3FNFormat = {3, 7, 0x7E, 0x7F, true};         // 448.
inline constexpr Minifloat kE5M2Format = {2, 15, 0x7B, 0x7F, true};          // 57344.
inline constexpr Minifloat kE4M3FNUZFormat = {3, 8, 0x7F, 0x80, false};      // 240.
inline constexpr Minifloat kE5M2FNUZFormat = {2, 16, 0x7F, 0x80, false};     // 57344.

}  // namespace ferry
