// With only AVX2, converting a vector of floats at a time takes longer than the memory does. These
// convert *blocks* of 32 elements, so that most steps work on narrower lanes. They give the same
// bits, and leave a block that has a NaN to the general code. Only for Highway's AVX2 target.
#pragma once

#include <immintrin.h>

#include <array>

#include "kernels/float_lanes-inl.h"
#include "kernels/prefetch.h"

HWY_BEFORE_NAMESPACE();
namespace ferry::HWY_NAMESPACE {

constexpr size_t kBlockCount = 32;

HWY_INLINE void StoreBlock(__m256i bytes, void* out, StoreHint hint) {
  auto* const to = static_cast<__m256i*>(out);
  hint == StoreHint::kStreaming ? _mm256_stream_si256(to, bytes) : _mm256_storeu_si256(to, bytes);
}

template <typename Wide, Minifloat kFormat>
class BlockEncoder {
 public:
  BlockEncoder(float scale, int32_t ceiling_code) : scale_(scale), ceiling_code_(ceiling_code) {}

  HWY_INLINE bool operator()(const typename Wide::Bits* in, uint8_t* out, StoreHint hint) const {
    const auto load = [&](size_t i) HWY_ATTR {
      return hn::Div(Wide().Load(in + 8 * i), hn::Set(FloatTag(), scale_));
    };
    const Floats a = load(0), b = load(1), c = load(2), d = load(3);
    if (_mm256_movemask_ps(_mm256_or_ps(_mm256_cmp_ps(a.raw, b.raw, _CMP_UNORD_Q),
                                        _mm256_cmp_ps(c.raw, d.raw, _CMP_UNORD_Q))) != 0) {
      return false;
    }
    const __m256i magnitudes = _mm256_min_epu8(_mm256_packus_epi16(Codes(a, b), Codes(c, d)),
                                               _mm256_set1_epi8(static_cast<char>(ceiling_code_)));
    // Narrowing saturates, and so keeps the sign.
    __m256i signs = _mm256_packs_epi16(_mm256_packs_epi32(BitsOf(a).raw, BitsOf(b).raw),
                                       _mm256_packs_epi32(BitsOf(c).raw, BitsOf(d).raw));
    signs = _mm256_and_si256(signs, _mm256_set1_epi8(-128));
    if constexpr (!kFormat.has_negative_zero) {
      signs = _mm256_andnot_si256(_mm256_cmpeq_epi8(magnitudes, _mm256_setzero_si256()), signs);
    }
    // It also works on each half of a vector apart.
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    StoreBlock(_mm256_permutevar8x32_epi32(_mm256_or_si256(magnitudes, signs), order), out, hint);
    return true;
  }

 private:
  using Codec = MinifloatCodec<uint8_t, kFormat>;
  static constexpr int kSpareBits = 7 - kFormat.mantissa_bits;

  // Rounds as MinifloatCodec::Pack() does. The sum's low half then counts the steps, and its high
  // half has the exponent from bit 7 up. One multiply-add puts the two together.
  static HWY_INLINE __m256i Round(Floats values) {
    const Ints binade =
        hn::Max(hn::And(BitsOf(values), Splat(kFloatExponent)), Splat(Codec::kSmallestNormal));
    const Floats sum =
        hn::MulAdd(FloatsOf(binade), hn::Set(FloatTag(), 1 << Codec::kShift), hn::Abs(values));
    return _mm256_madd_epi16(BitsOf(sum).raw, Splat((1 << 16) + (1 << kSpareBits)).raw);
  }

  static HWY_INLINE __m256i Codes(Floats first, Floats second) {
    constexpr int16_t kZero = ((Codec::kSmallestNormal >> 23) + Codec::kShift) << 7;
    const __m256i both = _mm256_packs_epi32(Round(first), Round(second));
    return _mm256_srli_epi16(_mm256_sub_epi16(both, _mm256_set1_epi16(kZero)), kSpareBits);
  }

  float scale_;
  int32_t ceiling_code_;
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
    low_ = hn::LoadDup128(hn::ScalableTag<uint8_t>(), low.data()).raw;
    high_ = hn::LoadDup128(hn::ScalableTag<uint8_t>(), high.data()).raw;
  }

  bool fits() const { return fits_; }

  HWY_INLINE bool operator()(const uint8_t* in, uint16_t* out, StoreHint hint) const {
    // Widening works on each half of a vector apart.
    const __m256i codes =
        _mm256_permute4x64_epi64(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(in)), 0xD8);
    const __m256i all_ones = _mm256_set1_epi8(0x7F);
    const __m256i magnitudes = _mm256_and_si256(codes, all_ones);
    if (_mm256_movemask_epi8(_mm256_cmpeq_epi8(magnitudes, all_ones)) != 0) return false;
    const __m256i normal =
        _mm256_or_si256(_mm256_and_si256(codes, _mm256_set1_epi8(7)), _mm256_set1_epi8(8));
    const __m256i index = _mm256_min_epu8(magnitudes, normal);
    const __m256i low = _mm256_shuffle_epi8(low_, index), high = _mm256_shuffle_epi8(high_, index);
    const auto finish = [&](__m256i bases, __m256i doubled, uint16_t* to) HWY_ATTR {
      const __m256i exponents = _mm256_and_si256(
          _mm256_srai_epi16(doubled, 4), _mm256_set1_epi16(static_cast<int16_t>(Exponent(0xFF))));
      StoreBlock(_mm256_add_epi16(bases, exponents), to, hint);
    };
    finish(_mm256_unpacklo_epi8(low, high), _mm256_unpacklo_epi8(codes, codes), out);
    finish(_mm256_unpackhi_epi8(low, high), _mm256_unpackhi_epi8(codes, codes), out + 16);
    return true;
  }

 private:
  // A code's sign and exponent, where bfloat16 has them.
  static constexpr uint16_t Exponent(int code) { return (code & 0x80) << 8 | (code & 0x78) << 4; }

  __m256i low_;
  __m256i high_;
  bool fits_ = true;
};

// As Convert() does, with `convert_block` wherever it will.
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
