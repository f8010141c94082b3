// Float formats as Highway code sees them. Each *codec* has a storage type `Bits`, a Load() that
// widens stored values to float32 exactly, and a Pack() that rounds float32 to nearest even.

// Included once for each SIMD target.
#if defined(FERRY_KERNELS_FLOAT_LANES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRY_KERNELS_FLOAT_LANES_INL_H_
#undef FERRY_KERNELS_FLOAT_LANES_INL_H_
#else
#define FERRY_KERNELS_FLOAT_LANES_INL_H_
#endif

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/dtype.h"
#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "kernels/minifloat.h"
#include "kernels/prefetch.h"
#include "kernels/store_hint.h"

HWY_BEFORE_NAMESPACE();
namespace ferry::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using IntTag = hn::RebindToSigned<FloatTag>;
using UintTag = hn::RebindToUnsigned<FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;

constexpr int32_t kFloatExponent = 0x7F800000;
constexpr int32_t kFloatMagnitude = 0x7FFFFFFF;

HWY_INLINE Ints Splat(int32_t value) { return hn::Set(IntTag(), value); }
HWY_INLINE Ints BitsOf(Floats values) { return hn::BitCast(IntTag(), values); }
HWY_INLINE Floats FloatsOf(Ints bits) { return hn::BitCast(FloatTag(), bits); }

template <typename Bits>
HWY_INLINE Ints LoadCodes(const Bits* in) {
  return hn::PromoteTo(IntTag(), hn::LoadU(hn::Rebind<Bits, FloatTag>(), in));
}

template <typename Bits>
HWY_INLINE auto PackCodes(Ints codes) {
  return hn::TruncateTo(hn::Rebind<Bits, FloatTag>(), hn::BitCast(UintTag(), codes));
}

struct Float32Codec {
  using Bits = float;
  HWY_INLINE Floats Load(const Bits* in) const { return hn::LoadU(FloatTag(), in); }
  HWY_INLINE Floats Pack(Floats values) const { return values; }
};

// The top half of a float32. Highway's own DemoteTo truncates.
struct BFloat16Codec {
  using Bits = uint16_t;
  HWY_INLINE Floats Load(const Bits* in) const {
    return FloatsOf(hn::ShiftLeft<16>(LoadCodes(in)));
  }
  HWY_INLINE auto Pack(Floats values) const {
    const Ints bits = BitsOf(values);
    const Ints odd = hn::And(hn::ShiftRight<16>(bits), Splat(1));
    const Ints rounded = hn::ShiftRight<16>(hn::Add(bits, hn::Add(odd, Splat(0x7FFF))));
    const auto is_number = hn::RebindMask(IntTag(), hn::Eq(values, values));
    return PackCodes<Bits>(hn::IfThenElse(is_number, rounded, Splat(0x7FC0)));
  }
};

template <typename Storage, Minifloat kFormat>
struct MinifloatCodec {
  using Bits = Storage;
  static constexpr int kSignShift = 32 - 8 * sizeof(Bits);
  static constexpr int32_t kSign = 1 << (8 * sizeof(Bits) - 1);
  static constexpr int kShift = 23 - kFormat.mantissa_bits;
  static constexpr int32_t kRebias = (127 - kFormat.bias) << 23;
  static constexpr int32_t kSmallestNormal = kRebias + (1 << 23);

  HWY_INLINE Floats Load(const Bits* in) const {
    const Ints codes = LoadCodes(in);
    const Ints magnitude = hn::And(codes, Splat(kSign - 1));
    const Ints normal = hn::Add(hn::ShiftLeft<kShift>(magnitude), Splat(kRebias));
    // Through an integer, because float32 subnormals are slow on many processors.
    const Floats step = FloatsOf(Splat(kSmallestNormal - (kFormat.mantissa_bits << 23)));
    const Ints subnormal = BitsOf(hn::Mul(hn::ConvertTo(FloatTag(), magnitude), step));
    Ints bits = hn::IfThenElse(hn::Lt(normal, Splat(kSmallestNormal)), subnormal, normal);
    // An all-ones exponent makes infinity of a zero mantissa, and NaN of any other.
    if constexpr (kFormat.has_negative_zero) {
      bits = hn::IfThenElse(hn::Gt(magnitude, Splat(kFormat.largest_code)),
                            hn::Or(bits, Splat(kFloatExponent)), bits);
    } else {
      bits = hn::IfThenElse(hn::Eq(codes, Splat(kFormat.nan_code)), Splat(0x7FC00000), bits);
    }
    return FloatsOf(hn::OrAnd(bits, hn::ShiftLeft<kSignShift>(codes), Splat(~kFloatMagnitude)));
  }

  HWY_INLINE auto Pack(Floats values) const {
    const Ints bits = BitsOf(values);
    const Ints magnitude = hn::And(bits, Splat(kFloatMagnitude));
    const Ints clamped = hn::Min(magnitude, Splat((ceiling_code << kShift) + kRebias));
    // Adding a float whose last bit is worth one step of the result makes the processor round to
    // that step, ties to even. Subnormals share the smallest normal's step.
    const Ints binade = hn::Max(hn::And(clamped, Splat(kFloatExponent)), Splat(kSmallestNormal));
    // The sum's low bits then count the steps. Only the low bits of `code` are kept, so the change
    // of bias, an even number, can ride along in the addend.
    constexpr int32_t kCodeMask = 2 * kSign - 1;
    const Ints addend =
        hn::Add(binade, Splat((kShift << 23) + (-(kSmallestNormal >> kShift) & kCodeMask)));
    const Ints sum = BitsOf(hn::Add(FloatsOf(clamped), FloatsOf(addend)));
    const Ints code = hn::Add(sum, hn::ShiftRight<kShift>(binade));

    Ints with_sign = hn::OrAnd(code, hn::ShiftRight<kSignShift>(bits), Splat(kSign));
    if constexpr (!kFormat.has_negative_zero) {
      with_sign = hn::IfThenZeroElse(hn::Eq(hn::And(code, Splat(kCodeMask)), Splat(0)), with_sign);
    }
    return PackCodes<Bits>(hn::IfThenElse(hn::Gt(magnitude, Splat(kFloatExponent)),
                                          Splat(kFormat.nan_code), with_sign));
  }

  // What overflow becomes: the largest finite code, or the one after it, infinity or NaN.
  int32_t ceiling_code = kFormat.largest_code + 1;
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
struct Float16Codec {
  using Bits = uint16_t;
  using HalfTag = hn::Rebind<hwy::float16_t, FloatTag>;
  HWY_INLINE Floats Load(const Bits* in) const {
    return hn::PromoteTo(FloatTag(),
                         hn::BitCast(HalfTag(), hn::LoadU(hn::Rebind<Bits, FloatTag>(), in)));
  }
  HWY_INLINE auto Pack(Floats values) const {
    return hn::BitCast(hn::Rebind<Bits, FloatTag>(), hn::DemoteTo(HalfTag(), values));
  }
};
#else
// Without the F16C instructions, Highway's conversions truncate and know no infinity.
using Float16Codec = MinifloatCodec<uint16_t, kFloat16Format>;
#endif

// Calls `use(codec)`. Requires IsModelFloat(dtype).
template <typename Use>
HWY_INLINE void WithCodec(DType dtype, Use use) {
  if (dtype == DType::kFloat32) return use(Float32Codec());
  if (dtype == DType::kFloat16) return use(Float16Codec());
  use(BFloat16Codec());
}

template <typename From, typename To>
HWY_INLINE void ConvertCached(From from, const typename From::Bits* in, To to,
                              typename To::Bits* out, size_t count) {
  const hn::Rebind<typename To::Bits, FloatTag> out_tag;
  const size_t lanes = hn::Lanes(FloatTag());
  size_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    PrefetchAhead(in + i, lanes);
    hn::StoreU(to.Pack(from.Load(in + i)), out_tag, out + i);
  }
  if (i == count) return;
  typename From::Bits padded_in[hn::MaxLanes(FloatTag())] = {};
  typename To::Bits padded_out[hn::MaxLanes(FloatTag())];
  std::memcpy(padded_in, in + i, (count - i) * sizeof(*in));
  hn::StoreU(to.Pack(from.Load(padded_in)), out_tag, padded_out);
  std::memcpy(out + i, padded_out, (count - i) * sizeof(*out));
}

// out[i] = to.Pack(from.Load(in[i])). Both must be aligned to their elements.
template <typename From, typename To>
void Convert(From from, const std::byte* in_bytes, To to, std::byte* out_bytes, size_t count,
             StoreHint hint) {
  using Bits = typename To::Bits;
  const auto* in = reinterpret_cast<const typename From::Bits*>(in_bytes);
  auto* out = reinterpret_cast<Bits*>(out_bytes);
  size_t i = 0;
  // There is no streaming store narrower than 16 bytes.
  if constexpr (sizeof(Bits) * hn::MaxLanes(FloatTag()) >= 16) {
    if (hint == StoreHint::kStreaming) {
      i = std::min(count, -reinterpret_cast<uintptr_t>(out) % 64 / sizeof(Bits));
      ConvertCached(from, in, to, out, i);
      for (const size_t lanes = hn::Lanes(FloatTag()); i + lanes <= count; i += lanes) {
        PrefetchAhead(in + i, lanes);
        hn::Stream(to.Pack(from.Load(in + i)), hn::Rebind<Bits, FloatTag>(), out + i);
      }
      hwy::FlushStream();
    }
  }
  ConvertCached(from, in + i, to, out + i, count - i);
}

}  // namespace ferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
