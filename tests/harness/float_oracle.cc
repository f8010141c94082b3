#include "tests/harness/float_oracle.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <map>

namespace ferry {
namespace {

struct Format {
  Format(int exponent_bits, int mantissa_bits, int bias, uint32_t finite_count, bool has_infinity)
      : sign(1U << (exponent_bits + mantissa_bits)), has_infinity(has_infinity) {
    // One more than the finite ones: the value that overflow rounds to.
    for (uint32_t code = 0; code <= finite_count; ++code) {
      const int exponent = static_cast<int>(code >> mantissa_bits);
      const double fraction = (code % (1U << mantissa_bits)) / std::pow(2.0, mantissa_bits);
      magnitudes.push_back(exponent == 0 ? fraction * std::pow(2.0, 1 - bias)
                                         : (1 + fraction) * std::pow(2.0, exponent - bias));
    }
  }

  uint32_t overflow_code() const { return magnitudes.size() - 1; }
  bool unsigned_zero() const { return overflow_code() == sign; }

  uint32_t sign;
  bool has_infinity;
  std::vector<double> magnitudes;
};

const Format& FormatOf(DType dtype) {
  static const std::map<DType, Format> formats = {
      {DType::kFloat16, Format(5, 10, 15, 0x7C00, true)},
      {DType::kBFloat16, Format(8, 7, 127, 0x7F80, true)},
      {DType::kFloat8E4M3FN, Format(4, 3, 7, 0x7F, false)},
      {DType::kFloat8E5M2, Format(5, 2, 15, 0x7C, true)},
      {DType::kFloat8E4M3FNUZ, Format(4, 3, 8, 0x80, false)},
      {DType::kFloat8E5M2FNUZ, Format(5, 2, 16, 0x80, false)},
  };
  return formats.at(dtype);
}

}  // namespace

float OracleDecode(DType dtype, uint32_t code) {
  if (dtype == DType::kFloat32) return std::bit_cast<float>(code);
  const Format& format = FormatOf(dtype);
  if (format.unsigned_zero() && code == format.sign) return NAN;
  const uint32_t index = code % format.sign;
  float magnitude = NAN;
  if (index < format.overflow_code()) magnitude = static_cast<float>(format.magnitudes[index]);
  if (index == format.overflow_code() && format.has_infinity) magnitude = INFINITY;
  return code >= format.sign ? -magnitude : magnitude;
}

uint32_t OracleEncode(DType dtype, float value, bool saturate) {
  if (dtype == DType::kFloat32) return std::bit_cast<uint32_t>(value);
  const Format& format = FormatOf(dtype);
  if (std::isnan(value)) return format.unsigned_zero() ? format.sign : format.sign - 1;

  const std::vector<double>& table = format.magnitudes;
  const double magnitude = std::min<double>(std::abs(value), table.back());
  auto code = static_cast<uint32_t>(std::ranges::lower_bound(table, magnitude) - table.begin());
  if (code > 0) {
    const double midpoint = (table[code - 1] + table[code]) / 2;
    if (magnitude < midpoint || (magnitude == midpoint && code % 2 == 1)) --code;
  }
  if (saturate && code == format.overflow_code()) --code;
  const bool negative = std::signbit(value) && !(format.unsigned_zero() && code == 0);
  return negative ? code | format.sign : code;
}

bool SameFloat(DType dtype, uint32_t a, uint32_t b) {
  return a == b || (std::isnan(OracleDecode(dtype, a)) && std::isnan(OracleDecode(dtype, b)));
}

std::vector<std::byte> PackCodes(DType dtype, const std::vector<uint32_t>& codes) {
  const size_t size = SizeOf(dtype);
  std::vector<std::byte> bytes(codes.size() * size);
  for (size_t i = 0; i < codes.size(); ++i) std::memcpy(&bytes[i * size], &codes[i], size);
  return bytes;
}

uint32_t CodeAt(DType dtype, const std::byte* bytes, int64_t index) {
  uint32_t code = 0;
  std::memcpy(&code, bytes + index * SizeOf(dtype), SizeOf(dtype));
  return code;
}

}  // namespace ferry
