// Kernels named FROM_to_TO between the model floats, and cast_any for the rest. See cast.h.
#include "kernels/cast/cast_arguments.h"
#include "kernels/cuda/convert.cuh"

namespace ferry::cuda {
namespace {

// An element's bytes, or its two parts if it is complex.
struct Element {
  uint64_t real;
  uint64_t imaginary;
};

FERRY_DEVICE Element LoadElement(const std::byte* address, DType dtype, int width) {
  if (dtype == DType::kComplex64) return {Load<uint32_t>(address), Load<uint32_t>(address + 4)};
  if (dtype == DType::kComplex128) return {Load<uint64_t>(address), Load<uint64_t>(address + 8)};
  if (width == 1) return {Load<uint8_t>(address), 0};
  if (width == 2) return {Load<uint16_t>(address), 0};
  return {width == 4 ? Load<uint32_t>(address) : Load<uint64_t>(address), 0};
}

FERRY_DEVICE void StoreElement(std::byte* address, DType dtype, int width, Element element) {
  if (dtype == DType::kComplex64) element.real |= element.imaginary << 32;
  if (dtype == DType::kComplex128) Store(address + 8, element.imaginary);
  if (width == 1) Store(address, static_cast<uint8_t>(element.real));
  if (width == 2) Store(address, static_cast<uint16_t>(element.real));
  if (width == 4) Store(address, static_cast<uint32_t>(element.real));
  if (width >= 8) Store(address, element.real);
}

FERRY_DEVICE bool HasDoubles(DType dtype) {
  return dtype == DType::kFloat64 || dtype == DType::kComplex128;
}

FERRY_DEVICE bool IsSigned(DType dtype) {
  using enum DType;
  return dtype == kInt8 || dtype == kInt16 || dtype == kInt32 || dtype == kInt64;
}

// Extended to 64 bits. Requires IsIntegral(dtype).
FERRY_DEVICE uint64_t AsInteger(uint64_t bits, DType dtype, int width) {
  if (dtype == DType::kBool) return bits != 0;
  const int spare = 64 - 8 * width;
  return IsSigned(dtype) ? static_cast<int64_t>(bits << spare) >> spare : bits;
}

// Calls `use(codec)`, with float32's if the dtype is no narrower float.
template <typename Use>
FERRY_DEVICE auto WithCodec(DType dtype, Use use) {
  // clang-format off
  switch (dtype) {
    case DType::kFloat16: return use(Float16Codec());
    case DType::kBFloat16: return use(BFloat16Codec());
    case DType::kFloat8E4M3FN: return use(Fp8Codec<kE4M3FNFormat>{1, true});
    case DType::kFloat8E5M2: return use(Fp8Codec<kE5M2Format>{1, false});
    case DType::kFloat8E4M3FNUZ: return use(Fp8Codec<kE4M3FNUZFormat>{1, false});
    case DType::kFloat8E5M2FNUZ: return use(Fp8Codec<kE5M2FNUZFormat>{1, false});
    default: return use(Float32Codec());
  }
  // clang-format on
}

template <typename Float>
FERRY_DEVICE Float IntegerAs(uint64_t bits, DType dtype, int width) {
  const uint64_t value = AsInteger(bits, dtype, width);
  return IsSigned(dtype) ? static_cast<Float>(static_cast<int64_t>(value))
                         : static_cast<Float>(value);
}

FERRY_DEVICE float AsFloat(uint64_t bits, DType dtype, int width) {
  if (IsIntegral(dtype)) return IntegerAs<float>(bits, dtype, width);
  if (!HasDoubles(dtype)) return WithCodec(dtype, [&](auto codec) { return codec.Widen(bits); });
  const double value = BitCast<double>(bits);
  return value == value ? static_cast<float>(value)
                        : FloatOf((bits >> 32 & kFloatSign) | kQuietNan | (bits >> 29 & 0x7FFFFF));
}

FERRY_DEVICE double AsDouble(uint64_t bits, DType dtype, int width) {
  if (IsIntegral(dtype)) return IntegerAs<double>(bits, dtype, width);
  if (HasDoubles(dtype)) return BitCast<double>(bits);
  const float value = AsFloat(bits, dtype, width);
  if (!IsNan(value)) return value;
  const uint64_t nan = BitsOf(value);
  return BitCast<double>((nan & kFloatSign) << 32 | uint64_t{0x7FF8} << 48 |
                         (nan & 0x7FFFFF) << 29);
}

FERRY_DEVICE uint64_t Truncate(double value, DType to) {
  if (value != value) return 0;
  if (value < 0) return static_cast<int64_t>(value < -0x1p63 ? -0x1p63 : value);
  if (to == DType::kUInt64) return value >= 0x1p64 ? UINT64_MAX : static_cast<uint64_t>(value);
  return value >= 0x1p63 ? INT64_MAX : static_cast<int64_t>(value);
}

// One part of an element.
FERRY_DEVICE uint64_t CastPart(uint64_t bits, DType from, int width, DType to) {
  if (to == DType::kBool) return AsDouble(bits, from, width) != 0;
  if (IsIntegral(to)) {
    return IsIntegral(from) ? AsInteger(bits, from, width)
                            : Truncate(AsDouble(bits, from, width), to);
  }
  if (HasDoubles(to)) return BitCast<uint64_t>(AsDouble(bits, from, width));
  const float value = AsFloat(bits, from, width);
  return WithCodec(to, [&](auto codec) -> uint64_t { return codec.Pack(value); });
}

}  // namespace

FERRY_KERNEL(cast_any, CastArguments) {
  const auto& [from, to, from_width, to_width, in, out, count, source] = arguments;
  for (int step = 0; step < CastArguments::kStepsPerThread; ++step) {
    const int64_t index = StepIndex(step, CastArguments::kStepsPerThread);
    if (index >= count) return;
    const Element given = LoadElement(in + source.OffsetOf(index), from, from_width);
    Element cast = {CastPart(given.real, from, from_width, to), 0};
    if (IsComplex(from) && (IsComplex(to) || to == DType::kBool)) {
      (IsComplex(to) ? cast.imaginary : cast.real) |=
          CastPart(given.imaginary, from, from_width, to);
    }
    StoreElement(out + index * to_width, to, to_width, cast);
  }
}

#define FERRY_CAST_PAIR(first, FirstCodec, second, SecondCodec) \
  FERRY_KERNEL(first##_to_##second, ConvertArguments) {         \
    Convert(arguments, FirstCodec(), SecondCodec());            \
  }                                                             \
  FERRY_KERNEL(second##_to_##first, ConvertArguments) {         \
    Convert(arguments, SecondCodec(), FirstCodec());            \
  }

FERRY_CAST_PAIR(float32, Float32Codec, float16, Float16Codec)
FERRY_CAST_PAIR(float32, Float32Codec, bfloat16, BFloat16Codec)
FERRY_CAST_PAIR(float16, Float16Codec, bfloat16, BFloat16Codec)

}  // namespace ferry::cuda
