#include "kernels/fp8/fp8.h"

#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/fp8/fp8.cc"
#include "hwy/foreach_target.h"

#include "hwy/highway.h"
#include "kernels/float_lanes-inl.h"
#include "kernels/fp8/fp8_blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferry::HWY_NAMESPACE {
namespace {

template <Minifloat kFormat>
HWY_INLINE Floats Widen(MinifloatCodec<uint8_t, kFormat> codec, const uint8_t* in) {
  return codec.Load(in);
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
// The default format, in half the instructions: moved into a float16's fields, a code is worth
// 1/256 of its value, subnormals included, and the processor widens that.
HWY_INLINE Floats Widen(MinifloatCodec<uint8_t, kE4M3FNFormat>, const uint8_t* in) {
  const hn::Rebind<int16_t, FloatTag> d;
  const auto codes = hn::PromoteTo(
      d, hn::LoadU(hn::Rebind<int8_t, FloatTag>(), reinterpret_cast<const int8_t*>(in)));
  const auto top_exponent_bit = hn::Set(d, 0x4000);
  const auto half = hn::AndNot(top_exponent_bit, hn::ShiftLeft<7>(codes));
  // Adding one step carries into the top exponent bit only from NaN, which that bit makes a NaN.
  const auto with_nan = hn::OrAnd(half, hn::Add(half, hn::Set(d, 0x80)), top_exponent_bit);
  return hn::Mul(hn::PromoteTo(FloatTag(), hn::BitCast(Float16Codec::HalfTag(), with_nan)),
                 hn::Set(FloatTag(), 256));
}
#endif

template <Minifloat kFormat>
struct ScaledCodec {
  using Bits = uint8_t;

  explicit ScaledCodec(const Fp8Conversion& conversion) : scale(conversion.scale) {
    if (conversion.saturate) unscaled.ceiling_code = kFormat.largest_code;
  }

  HWY_INLINE Floats Load(const Bits* in) const {
    return hn::Mul(Widen(unscaled, in), hn::Set(FloatTag(), scale));
  }
  // A true division: multiplying by the reciprocal would round 1624 / 7 the other way.
  HWY_INLINE auto Pack(Floats values) const {
    return unscaled.Pack(hn::Div(values, hn::Set(FloatTag(), scale)));
  }

  MinifloatCodec<Bits, kFormat> unscaled;
  float scale;
};

// Calls `use(wide codec, FP8 codec)`.
template <typename Use>
void WithCodecs(const Fp8Conversion& conversion, Use use) {
  WithCodec(conversion.wide, [&](auto wide) HWY_ATTR {
    switch (conversion.format) {
      case DType::kFloat8E5M2:
        return use(wide, ScaledCodec<kE5M2Format>(conversion));
      case DType::kFloat8E4M3FNUZ:
        return use(wide, ScaledCodec<kE4M3FNUZFormat>(conversion));
      case DType::kFloat8E5M2FNUZ:
        return use(wide, ScaledCodec<kE5M2FNUZFormat>(conversion));
      default:
        return use(wide, ScaledCodec<kE4M3FNFormat>(conversion));
    }
  });
}

template <typename Wide, Minifloat kFormat>
void Encode(Wide wide, const std::byte* in, ScaledCodec<kFormat> fp8, std::byte* out, int64_t count,
            StoreHint hint) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  ConvertInBlocks(wide, in, fp8, out, count, hint,
                  BlockEncoder<Wide, kFormat>(fp8.scale, fp8.unscaled.ceiling_code));
#else
  Convert(wide, in, fp8, out, count, hint);
#endif
}

template <typename Fp8, typename Wide>
void Decode(Fp8 fp8, const std::byte* in, Wide wide, std::byte* out, int64_t count,
            StoreHint hint) {
  Convert(fp8, in, wide, out, count, hint);
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
void Decode(ScaledCodec<kE4M3FNFormat> fp8, const std::byte* in, BFloat16Codec wide, std::byte* out,
            int64_t count, StoreHint hint) {
  constexpr int64_t kWorthATable = 4096;
  if (count >= kWorthATable) {
    std::array<uint8_t, 256> codes;
    std::iota(codes.begin(), codes.end(), 0);
    std::array<uint16_t, 256> results;
    ConvertCached(fp8, codes.data(), wide, results.data(), codes.size());
    const BlockDecoder decoder(results);
    if (decoder.fits()) return ConvertInBlocks(fp8, in, wide, out, count, hint, decoder);
  }
  Convert(fp8, in, wide, out, count, hint);
}
#endif

void EncodeImpl(const Fp8Conversion& conversion, const std::byte* in, std::byte* out, int64_t count,
                StoreHint hint) {
  WithCodecs(conversion,
             [&](auto wide, auto fp8) HWY_ATTR { Encode(wide, in, fp8, out, count, hint); });
}

void DecodeImpl(const Fp8Conversion& conversion, const std::byte* in, std::byte* out, int64_t count,
                StoreHint hint) {
  WithCodecs(conversion,
             [&](auto wide, auto fp8) HWY_ATTR { Decode(fp8, in, wide, out, count, hint); });
}

}  // namespace
}  // namespace ferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferry {

HWY_EXPORT(EncodeImpl);
HWY_EXPORT(DecodeImpl);

void EncodeFp8(const Fp8Conversion& conversion, const std::byte* in, std::byte* out, int64_t count,
               StoreHint hint) {
  HWY_DYNAMIC_DISPATCH(EncodeImpl)(conversion, in, out, count, hint);
}

void DecodeFp8(const Fp8Conversion& conversion, const std::byte* in, std::byte* out, int64_t count,
               StoreHint hint) {
  HWY_DYNAMIC_DISPATCH(DecodeImpl)(conversion, in, out, count, hint);
}

}  // namespace ferry
#endif
