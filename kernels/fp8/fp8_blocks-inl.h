// Converting a vector of floats at a time takes longer than the memory does. These convert
// *blocks*, of as many elements as a vector has bytes, so that most steps work on narrower lanes.
// They give the same bits, and leave a block that has a NaN to the general code. Only for AVX2 and
// AVX-512.

// Included once for each SIMD target.
#if defined(FERRY_KERNELS_FP8_BLOCKS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRY_KERNELS_FP8_BLOCKS_INL_H_
#undef FERRY_KERNELS_FP8_BLOCKS_INL_H_
#else
#define FERRY_KERNELS_FP8_BLOCKS_INL_H_
#endif

#include <array>

#include "kernels/float_lanes-inl.h"
#include "kernels/prefetch.h"

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
#include <immintrin.h>

HWY_BEFORE_NAMESPACE();
namespace ferry::HWY_NAMESPACE {

using ByteTag = hn::ScalableTag<uint8_t>;
using ShortTag = hn::ScalableTag<int16_t>;
using ByteLanes = hn::Vec<ByteTag>;
using Shorts = hn::Vec<ShortTag>;

constexpr size_t kBlockCount = hn::MaxLanes(ByteTag());
// Instructions that narrow or widen work on each *part* of 16 bytes apart.
constexpr size_t kPartCount = kBlockCount / 16;

// Highway 1.0 lacks these. Narrowing saturates.
#if HWY_TARGET == HWY_AVX2
HWY_INLINE Shorts Narrow(Ints a, Ints b) { return {_mm256_packs_epi32(a.raw, b.raw)}; }
HWY_INLINE ByteLanes Narrow(Shorts a, Shorts b) { return {_mm256_packs_epi16(a.raw, b.raw)}; }
HWY_INLINE ByteLanes NarrowUnsigned(Shorts a, Shorts b) {
  return {_mm256_packus_epi16(a.raw, b.raw)};
}
HWY_INLINE Ints DotOfHalves(Ints a, Ints b) { return {_mm256_madd_epi16(a.raw, b.raw)}; }
HWY_INLINE bool HasNan(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a.raw, b.raw, _CMP_UNORD_Q)) != 0;
}
#else
HWY_INLINE Shorts Narrow(Ints a, Ints b) { return {_mm512_packs_epi32(a.raw, b.raw)}; }
HWY_INLINE ByteLanes Narrow(Shorts a, Shorts b) { return {_mm512_packs_epi16(a.raw, b.raw)}; }
HWY_INLINE ByteLanes NarrowUnsigned(Shorts a, Shorts b) {
  return {_mm512_packus_epi16(a.raw, b.raw)};
}
HWY_INLINE Ints DotOfHalves(Ints a, Ints b) { return {_mm512_madd_epi16(a.raw, b.raw)}; }
HWY_INLINE bool HasNan(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a.raw, b.raw, _CMP_UNORD_Q) != 0;
}
#endif

// Takes the bytes as a matrix of `Element`s.
template <typename Element, size_t kRows>
HWY_INLINE ByteLanes Transpose(ByteLanes bytes) {
  const hn::ScalableTag<Element> d;
  static constexpr auto kOrder = [] {
    std::array<Element, kBlockCount / sizeof(Element)> order = {};
    for (size_t i = 0; i < order.size(); ++i)
      order[i] = i % kRows * (order.size() / kRows) + i / kRows;
    return order;
  }();
  return hn::BitCast(ByteTag(), hn::TableLookupLanes(hn::BitCast(d, bytes),
                                                     hn::SetTableIndices(d, kOrder.data())));
}

template <typename Vector>
HWY_INLINE void StoreVector(Vector vector, void* out, StoreHint hint) {
  const ByteLanes bytes = hn::BitCast(ByteTag(), vector);
  auto* const to = static_cast<uint8_t*>(out);
  hint == StoreHint::kStreaming ? hn::Stream(bytes, ByteTag(), to)
                                : hn::StoreU(bytes, ByteTag(), to);
}

template <typename Wide, Minifloat kFormat>
class BlockEncoder {
 public:
  BlockEncoder(float scale, int32_t ceiling_code) : scale_(scale), ceiling_code_(ceiling_code) {}

  HWY_INLINE bool operator()(const typename Wide::Bits* in, uint8_t* out, StoreHint hint) const {
    const auto load = [&](size_t i) HWY_ATTR {
      return hn::Div(Wide().Load(in + i * kBlockCount / 4), hn::Set(FloatTag(), scale_));
    };
    const Floats a = load(0), b = load(1), c = load(2), d = load(3);
    if (HasNan(a, b) || HasNan(c, d)) return false;
    const ByteLanes magnitudes =
        hn::Min(NarrowUnsigned(Codes(a, b), Codes(c, d)), hn::Set(ByteTag(), ceiling_code_));
    // Saturating keeps the sign.
    ByteLanes signs = hn::And(Narrow(Narrow(BitsOf(a), BitsOf(b)), Narrow(BitsOf(c), BitsOf(d))),
                              hn::Set(ByteTag(), 0x80));
    if constexpr (!kFormat.has_negative_zero) {
      signs = hn::IfThenZeroElse(hn::Eq(magnitudes, hn::Zero(ByteTag())), signs);
    }
    StoreVector(Transpose<int32_t, kPartCount>(hn::Or(magnitudes, signs)), out, hint);
    return true;
  }

 private:
  using Codec = MinifloatCodec<uint8_t, kFormat>;
  static constexpr int kSpareBits = 7 - kFormat.mantissa_bits;

  // Rounds as MinifloatCodec::Pack() does. The sum's low half then counts the steps, and its high
  // half has the exponent from bit 7 up. One multiply-add puts the two together.
  static HWY_INLINE Ints Round(Floats values) {
    const Ints binade =
        hn::Max(hn::And(BitsOf(values), Splat(kFloatExponent)), Splat(Codec::kSmallestNormal));
    const Floats sum =
        hn::MulAdd(FloatsOf(binade), hn::Set(FloatTag(), 1 << Codec::kShift), hn::Abs(values));
    return DotOfHalves(BitsOf(sum), Splat((1 << 16) + (1 << kSpareBits)));
  }

  static HWY_INLINE Shorts Codes(Floats first, Floats second) {
    constexpr int16_t kZero = ((Codec::kSmallestNormal >> 23) + Codec::kShift) << 7;
    return hn::ShiftRight<kSpareBits>(
        hn::Sub(Narrow(Round(first), Round(second)), hn::Set(ShortTag(), kZero)));
  }

  float scale_;
  uint8_t ceiling_code_;
};

// From E4M3FN to bfloat16. Unless the scale is extreme, a code's exponent only adds to that of the
// result, so the rest can be looked up among 16 values: 8 subnormal ones, and 8 mantissas.
class BlockDecoder {
 public:
  // `results` is by code.
  explicit BlockDecoder(const std::array<uint16_t, 256>& results) {
    std::array<uint8_t, 16> low, high;
    std::array<uint16_t, 16> bases;
    for (int i = 0; i < 16; ++i) {
      bases[i] = results[i] - Exponent(i);
      low[i] = bases[i] & 0xFF;
      high[i] = bases[i] >> 8;
    }
    for (int code = 0; code < 256; ++code) {
      const int magnitude = code & 0x7F;
      const uint16_t result = bases[std::min(magnitude, code % 8 + 8)] + Exponent(code);
      fits_ &= result == results[code] || magnitude == kE4M3FNFormat.nan_code;
    }
    low_ = hn::LoadDup128(ByteTag(), low.data());
    high_ = hn::LoadDup128(ByteTag(), high.data());
  }

  bool fits() const { return fits_; }

  HWY_INLINE bool operator()(const uint8_t* in, uint16_t* out, StoreHint hint) const {
    const ByteTag d;
    const ByteLanes codes = Transpose<int64_t, 2>(hn::LoadU(d, in));
    const ByteLanes all_ones = hn::Set(d, 0x7F);
    const ByteLanes magnitudes = hn::And(codes, all_ones);
    if (!hn::AllFalse(d, hn::Eq(magnitudes, all_ones))) return false;
    const ByteLanes index = hn::Min(magnitudes, hn::OrAnd(hn::Set(d, 8), codes, hn::Set(d, 7)));
    const ByteLanes low = hn::TableLookupBytes(low_, index),
                    high = hn::TableLookupBytes(high_, index);
    const auto finish = [&](ByteLanes bases, ByteLanes doubled, uint16_t* to) HWY_ATTR {
      const Shorts exponents = hn::And(hn::ShiftRight<4>(hn::BitCast(ShortTag(), doubled)),
                                       hn::Set(ShortTag(), static_cast<int16_t>(Exponent(0xFF))));
      StoreVector(hn::Add(hn::BitCast(ShortTag(), bases), exponents), to, hint);
    };
    finish(hn::InterleaveLower(d, low, high), hn::InterleaveLower(d, codes, codes), out);
    finish(hn::InterleaveUpper(d, low, high), hn::InterleaveUpper(d, codes, codes),
           out + kBlockCount / 2);
    return true;
  }

 private:
  // A code's sign and exponent, where bfloat16 has them.
  static constexpr uint16_t Exponent(int code) { return (code & 0x80) << 8 | (code & 0x78) << 4; }

  ByteLanes low_;
  ByteLanes high_;
  bool fits_ = true;
};

// Like Convert(), but uses `convert_block` for every block that it accepts.
template <typename From, typename To, typename ConvertBlock>
void ConvertInBlocks(From from, const std::byte* in_bytes, To to, std::byte* out_bytes,
                     size_t count, StoreHint hint, ConvertBlock convert_block) {
  const auto* in = reinterpret_cast<const typename From::Bits*>(in_bytes);
  auto* out = reinterpret_cast<typename To::Bits*>(out_bytes);
  size_t i = std::min(count, -reinterpret_cast<uintptr_t>(out) % 64 / sizeof(*out));
  ConvertCached(from, in, to, out, i);
  while (i < count) {
    for (; i + kBlockCount <= count; i += kBlockCount) {
      PrefetchAhead(in + i, kBlockCount);
      if (!convert_block(in + i, out + i, hint)) break;
    }
    const size_t left = std::min(kBlockCount, count - i);
    ConvertCached(from, in + i, to, out + i, left);
    i += left;
  }
  if (hint == StoreHint::kStreaming) hwy::FlushStream();
}

}  // namespace ferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
