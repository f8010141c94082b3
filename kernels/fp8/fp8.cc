#include "kernels/fp8/fp8.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/fp8/fp8.cc"
#include "hwy/foreach_target.h"

#include "hwy/highway.h"
#include "kernels/float_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferry::HWY_NAMESPACE {
namespace {

template <Minifloat kFormat>
struct ScaledCodec {
  using Bits = uint8_t;

  explicit ScaledCodec(const Fp8Conversion& conversion) : scale(conversion.scale) {
    if (conversion.saturate) unscaled.ceiling_code = kFormat.largest_code;
  }

  HWY_INLINE Floats Load(const Bits* in) const {
    return hn::Mul(unscaled.Load(in), hn::Set(FloatTag(), scale));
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

void EncodeImpl(const Fp8Conversion& conversion, const std::byte* in, std::byte* out, int64_t count,
                StoreHint hint) {
  WithCodecs(conversion,
             [&](auto wide, auto fp8) HWY_ATTR { Convert(wide, in, fp8, out, count, hint); });
}

void DecodeImpl(const Fp8Conversion& conversion, const std::byte* in, std::byte* out, int64_t count,
                StoreHint hint) {
  WithCodecs(conversion,
             [&](auto wide, auto fp8) HWY_ATTR { Convert(fp8, in, wide, out, count, hint); });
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
