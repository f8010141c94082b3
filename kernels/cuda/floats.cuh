// Float formats as CUDA code sees them. As in float_lanes-inl.h, a *codec* widens its `Bits` to
// float32 exactly, and packs float32 with rounding to nearest even.
//
// A GPU's arithmetic turns every NaN into one, where an x86 keeps its sign and payload. So NaN is
// handled by its bits here, to give what the CPU's kernels give.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "kernels/cuda/device.cuh"
#include "kernels/minifloat.h"

namespace ferry::cuda {

constexpr uint32_t kFloatSign = 0x80000000;
constexpr uint32_t kFloatExponent = 0x7F800000;
constexpr uint32_t kQuietNan = 0x7FC00000;

FERRY_DEVICE uint32_t BitsOf(float value) { return BitCast<uint32_t>(value); }
FERRY_DEVICE float FloatOf(uint32_t bits) { return BitCast<float>(bits); }
FERRY_DEVICE bool IsNan(float value) { return value != value; }

struct Float32Codec {
  using Bits = uint32_t;
  FERRY_DEVICE float Widen(Bits code) const { return FloatOf(code); }
  FERRY_DEVICE Bits Pack(float value) const { return BitsOf(value); }
};

struct BFloat16Codec {
  using Bits = uint16_t;
  FERRY_DEVICE float Widen(Bits code) const { return FloatOf(uint32_t{code} << 16); }
  FERRY_DEVICE Bits Pack(float value) const {
    const uint32_t bits = BitsOf(value);
    return (IsNan(value) ? kQuietNan : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

struct Float16Codec {
  using Bits = uint16_t;
  FERRY_DEVICE float Widen(Bits code) const {
    const float value = __half2float(__half(__half_raw{code}));
    return IsNan(value) ? FloatOf((code & 0x8000U) << 16 | kQuietNan | (code & 0x3FFU) << 13)
                        : value;
  }
  FERRY_DEVICE Bits Pack(float value) const {
    const uint32_t bits = BitsOf(value);
    return IsNan(value) ? (bits >> 16 & 0x8000) | 0x7E00 | (bits >> 13 & 0x3FF)
                        : __half_raw(__float2half_rn(value)).x;
  }
};

// Decodes to value * scale, and encodes value / scale; see fp8.h.
template <Minifloat kFormat>
struct Fp8Codec {
  using Bits = uint8_t;
  static constexpr int kShift = 23 - kFormat.mantissa_bits;
  static constexpr uint32_t kRebias = (127 - kFormat.bias) << 23;
  static constexpr uint32_t kSmallestNormal = kRebias + (1 << 23);
  static constexpr bool kIsNvidias = kFormat.has_negative_zero;
  static constexpr __nv_fp8_interpretation_t kNvidiaName =
      kFormat.mantissa_bits == 3 ? __NV_E4M3 : __NV_E5M2;

  FERRY_DEVICE float Widen(Bits code) const {
    const uint32_t sign = (code & 0x80U) << 24;
    const uint32_t magnitude = code & 0x7FU;
    if (!kFormat.has_negative_zero && code == kFormat.nan_code) return FloatOf(sign | kQuietNan);
    if (magnitude > kFormat.largest_code) {
      const uint32_t mantissa = magnitude << kShift & 0x7FFFFF;
      return FloatOf(sign | (mantissa == 0 ? kFloatExponent : kQuietNan | mantissa));
    }
    if (kIsNvidias && HasFp8Instructions()) {
      return __half2float(__half(__nv_cvt_fp8_to_halfraw(code, kNvidiaName))) * scale;
    }
    const uint32_t normal = (magnitude << kShift) + kRebias;
    // Read as a normal number, a subnormal is half its value above half the smallest normal.
    const float value =
        normal < kSmallestNormal ? 2 * FloatOf(normal) - FloatOf(kSmallestNormal) : FloatOf(normal);
    return FloatOf(sign | BitsOf(value)) * scale;
  }

  FERRY_DEVICE Bits Pack(float value) const {
    value /= scale;
    if (kIsNvidias && HasFp8Instructions() && saturate) {
      return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, kNvidiaName);
    }
    if (IsNan(value)) return kFormat.nan_code;
    const uint32_t ceiling = kFormat.largest_code + (saturate ? 0 : 1);
    const uint32_t clamped = Min(BitsOf(value) & ~kFloatSign, (ceiling << kShift) + kRebias);
    // The last bit of this float is worth one subnormal step, so adding it rounds to that.
    constexpr uint32_t kRounder = kSmallestNormal + (kShift << 23);
    const uint32_t code =
        clamped < kSmallestNormal
            ? BitsOf(FloatOf(clamped) + FloatOf(kRounder)) - kRounder
            : (clamped - kRebias + (1 << (kShift - 1)) - 1 + (clamped >> kShift & 1)) >> kShift;
    return code == 0 && !kFormat.has_negative_zero ? 0 : code | (BitsOf(value) >> 24 & 0x80);
  }

  float scale;
  bool saturate;
};

}  // namespace ferry::cuda
