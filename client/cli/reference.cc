#include "client/cli/reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

namespace ferry::cli {
namespace {

struct Layout {
  int mantissa_bits;
  int bias;
  uint32_t sign;
  uint32_t largest;  // The code of the largest finite value.
};
constexpr Layout kHalf = {10, 15, 0x8000, 0x7BFF};
constexpr Layout kE4M3 = {3, 7, 0x80, 0x7E};

float Decode(DType dtype, uint32_t code) {
  if (dtype == DType::kFloat32) return std::bit_cast<float>(code);
  if (dtype == DType::kBFloat16) return std::bit_cast<float>(code << 16);
  const Layout& layout = dtype == DType::kFloat16 ? kHalf : kE4M3;
  const uint32_t magnitude = code & (layout.sign - 1);
  const int exponent = std::max<int>(1, static_cast<int>(magnitude >> layout.mantissa_bits));
  float value = std::ldexp(static_cast<float>(magnitude - ((exponent - 1) << layout.mantissa_bits)),
                           exponent - layout.bias - layout.mantissa_bits);
  if (magnitude > layout.largest) {
    value = dtype == DType::kFloat16 && magnitude == layout.largest + 1 ? INFINITY : NAN;
  }
  return (code & layout.sign) != 0 ? -value : value;
}

uint32_t Encode(DType dtype, float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (dtype == DType::kFloat32) return bits;
  if (std::isnan(value)) return dtype == DType::kFloat8E4M3FN ? 0x7F : 0x7FFF;
  if (dtype == DType::kBFloat16) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;

  const Layout& layout = dtype == DType::kFloat16 ? kHalf : kE4M3;
  const float magnitude = std::min(std::abs(value), 1e6F);
  const int exponent = std::max(1 - layout.bias, std::ilogb(std::max(magnitude, 1e-20F)));
  const auto steps =
      static_cast<uint32_t>(std::nearbyint(std::ldexp(magnitude, layout.mantissa_bits - exponent)));
  const uint32_t code = steps + ((exponent + layout.bias - 1) << layout.mantissa_bits);
  return std::min(code, layout.largest + (dtype == DType::kFloat16 ? 1 : 0)) |
         (std::signbit(value) ? layout.sign : 0);
}

// Reads the elements of a buffer that may not be aligned.
class Codes {
 public:
  Codes(DType dtype, absl::Span<const std::byte> bytes) : width_(SizeOf(dtype)), bytes_(bytes) {}

  size_t size() const { return bytes_.size() / width_; }
  uint32_t operator[](size_t i) const {
    return width_ == 4 ? Load<uint32_t>(i) : width_ == 2 ? Load<uint16_t>(i) : Load<uint8_t>(i);
  }

 private:
  template <typename T>
  T Load(size_t i) const {
    T code;
    std::memcpy(&code, bytes_.data() + i * sizeof(T), sizeof(T));
    return code;
  }

  size_t width_;
  absl::Span<const std::byte> bytes_;
};

}  // namespace

absl::Status CheckEqual(absl::Span<const std::byte> actual, absl::Span<const std::byte> expected) {
  const bool equal =
      actual.size() == expected.size() &&
      (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0);
  return equal ? absl::OkStatus() : absl::DataLossError("the result has wrong bytes");
}

absl::Status CheckPacked(absl::Span<const std::byte> whole, absl::Span<const Interval> intervals,
                         int64_t width, absl::Span<const std::byte> packed) {
  for (const auto [start, end] : intervals) {
    const absl::Span<const std::byte> run = whole.subspan(start * width, (end - start) * width);
    FERRY_RETURN_IF_ERROR(CheckEqual(packed.subspan(0, run.size()), run));
    packed.remove_prefix(run.size());
  }
  return CheckEqual(packed, {});
}

float LargestMagnitude(DType dtype, absl::Span<const std::byte> values) {
  // Codes are in the order of their magnitudes, and infinity is the first that is not finite.
  const uint32_t infinity = Encode(dtype, INFINITY);
  const uint32_t magnitude_mask = ~Encode(dtype, -0.0F);
  const Codes codes(dtype, values);
  uint32_t largest = 0;
  for (size_t i = 0; i < codes.size(); ++i) {
    if (const uint32_t code = codes[i] & magnitude_mask; code < infinity) {
      largest = std::max(largest, code);
    }
  }
  return Decode(dtype, largest);
}

absl::Status CheckConversion(const Conversion& conversion, absl::Span<const std::byte> in,
                             absl::Span<const std::byte> out) {
  const auto convert = [&](uint32_t code) {
    return Encode(conversion.to,
                  Decode(conversion.from, code) / conversion.divisor * conversion.factor);
  };
  // Only where it saves time.
  const size_t code_count = size_t{1} << (8 * SizeOf(conversion.from));
  std::vector<uint32_t> table(in.size() > code_count && code_count <= 65536 ? code_count : 0);
  for (size_t code = 0; code < table.size(); ++code) table[code] = convert(code);

  const Codes inputs(conversion.from, in);
  const Codes outputs(conversion.to, out);
  if (inputs.size() != outputs.size()) {
    return absl::DataLossError("a conversion changed the length");
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const uint32_t expected = table.empty() ? convert(inputs[i]) : table[inputs[i]];
    if (outputs[i] == expected) continue;
    const float actual = Decode(conversion.to, outputs[i]);
    if (std::isnan(actual) && std::isnan(Decode(conversion.to, expected))) continue;
    return absl::DataLossError(
        absl::StrFormat("element %d, %s %g, became %s %g and not %g", i, NameOf(conversion.from),
                        Decode(conversion.from, inputs[i]), NameOf(conversion.to), actual,
                        Decode(conversion.to, expected)));
  }
  return absl::OkStatus();
}

void FillWithWeights(DType dtype, uint64_t seed, absl::Span<std::byte> out) {
  // One random stretch, repeated. Its length is prime, so that a misplaced block shows.
  const size_t width = SizeOf(dtype);
  const size_t stretch = std::min(out.size(), 262'147 * width);
  std::mt19937_64 random(seed);
  std::normal_distribution<float> weight(0, 0.02F);
  for (size_t i = 0; i < stretch; i += width) {
    const uint32_t code = Encode(dtype, weight(random));
    std::memcpy(&out[i], &code, width);
  }
  for (size_t i = stretch; i < out.size(); i += stretch) {
    std::memcpy(&out[i], out.data(), std::min(stretch, out.size() - i));
  }
}

}  // namespace ferry::cli
