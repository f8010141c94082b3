#include "kernels/fp8/scaled_fp8.h"

#include <array>
#include <atomic>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/fp8/scaled_fp8.cc"
#include "hwy/foreach_target.h"

#include "hwy/highway.h"
#include "kernels/float_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferry::HWY_NAMESPACE {
namespace {

using Kind = ScaledFp8Step::Kind;

constexpr int64_t kMostLanes = hn::MaxLanes(FloatTag());

// A *run* is consecutive elements of a row that have one scale, or, where each column has its own,
// consecutive scales.
bool HasScaleRows(const ScaleGrid& grid) { return grid.block_columns == 1; }

// Calls `visit(first element, count, first scale)` for each run in [begin, end).
template <typename Visit>
HWY_INLINE void ForEachRun(const ScaleGrid& grid, int64_t begin, int64_t end, Visit visit) {
  const int64_t longest = HasScaleRows(grid) ? grid.columns : grid.block_columns;
  for (int64_t line = begin / grid.columns; begin < end; ++line) {
    const int64_t column = begin - line * grid.columns;
    const int64_t row_end = std::min(end, (line + 1) * grid.columns);
    int64_t scale = line / grid.rows * grid.matrix_stride +
                    line % grid.rows / grid.block_rows * grid.row_stride +
                    column / grid.block_columns;
    for (int64_t count = longest - column % longest; begin < row_end; count = longest) {
      count = std::min(count, row_end - begin);
      visit(begin, count, scale++);
      begin += count;
    }
  }
}

// The next vector of `count` elements, with zeros past their end.
template <typename Codec>
HWY_INLINE Floats LoadUpTo(Codec codec, const typename Codec::Bits* in, int64_t count) {
  if (HWY_LIKELY(count >= kMostLanes)) return codec.Load(in);
  std::array<typename Codec::Bits, kMostLanes> padded = {};
  std::memcpy(padded.data(), in, count * sizeof(*in));
  return codec.Load(padded.data());
}

template <typename Codec>
HWY_INLINE void StoreUpTo(Codec codec, Floats values, typename Codec::Bits* out, int64_t count) {
  const hn::Rebind<typename Codec::Bits, FloatTag> tag;
  if (HWY_LIKELY(count >= kMostLanes)) return hn::StoreU(codec.Pack(values), tag, out);
  std::array<typename Codec::Bits, kMostLanes> padded;
  hn::StoreU(codec.Pack(values), tag, padded.data());
  std::memcpy(out, padded.data(), std::min<int64_t>(count, hn::Lanes(tag)) * sizeof(*out));
}

// Magnitudes order as their bits do. Infinity and NaN count as 0.
HWY_INLINE Ints FiniteMagnitudes(Floats values) {
  const Ints magnitudes = hn::And(BitsOf(values), Splat(kFloatMagnitude));
  return hn::IfThenElseZero(hn::Lt(magnitudes, Splat(kFloatExponent)), magnitudes);
}

HWY_INLINE void Raise(int32_t& largest, int32_t magnitude) {
  const std::atomic_ref shared(largest);
  int32_t seen = shared.load(std::memory_order_relaxed);
  while (seen < magnitude && !shared.compare_exchange_weak(seen, magnitude)) continue;
}

template <typename Wide>
void Measure(Wide codec, const ScaledFp8Step& step, int64_t begin, int64_t end) {
  const int64_t lanes = hn::Lanes(FloatTag());
  const auto* in = reinterpret_cast<const typename Wide::Bits*>(step.wide);
  auto* const scales = reinterpret_cast<int32_t*>(step.scales);
  const auto shared = [&](int64_t first, int64_t count, int64_t scale) HWY_ATTR {
    Ints largest = Splat(0);
    for (int64_t i = 0; i < count; i += lanes) {
      largest = hn::Max(largest, FiniteMagnitudes(LoadUpTo(codec, in + first + i, count - i)));
    }
    Raise(scales[scale], hn::GetLane(hn::MaxOfLanes(IntTag(), largest)));
  };
  const auto apart = [&](int64_t first, int64_t count, int64_t scale) HWY_ATTR {
    std::array<int32_t, kMostLanes> each;
    for (int64_t i = 0; i < count; i += lanes) {
      hn::StoreU(FiniteMagnitudes(LoadUpTo(codec, in + first + i, count - i)), IntTag(),
                 each.data());
      for (int64_t j = 0; j < std::min(lanes, count - i); ++j)
        Raise(scales[scale + i + j], each[j]);
    }
  };
  HasScaleRows(step.grid) ? ForEachRun(step.grid, begin, end, apart)
                          : ForEachRun(step.grid, begin, end, shared);
}

// out[i] = apply(in[i], its scale).
template <typename From, typename To, typename Apply>
void Rescale(From from, const std::byte* in_bytes, To to, std::byte* out_bytes, Apply apply,
             const ScaledFp8Step& step, int64_t begin, int64_t end) {
  const int64_t lanes = hn::Lanes(FloatTag());
  const auto* in = reinterpret_cast<const typename From::Bits*>(in_bytes);
  auto* out = reinterpret_cast<typename To::Bits*>(out_bytes);
  const auto* scales = reinterpret_cast<const float*>(step.scales);
  const bool apart = HasScaleRows(step.grid);
  ForEachRun(step.grid, begin, end, [=](int64_t first, int64_t count, int64_t scale) HWY_ATTR {
    Floats factors = hn::Set(FloatTag(), scales[scale]);
    for (int64_t i = 0; i < count; i += lanes) {
      if (apart) factors = LoadUpTo(Float32Codec(), scales + scale + i, count - i);
      StoreUpTo(to, apply(LoadUpTo(from, in + first + i, count - i), factors), out + first + i,
                count - i);
    }
  });
}

template <Minifloat kFormat, typename Wide>
void Convert(Wide wide, const ScaledFp8Step& step, int64_t begin, int64_t end) {
  const MinifloatCodec<uint8_t, kFormat> fp8 = {.ceiling_code = kFormat.largest_code};
  const auto divide = [](Floats value, Floats scale) HWY_ATTR { return hn::Div(value, scale); };
  const auto multiply = [](Floats value, Floats scale) HWY_ATTR { return hn::Mul(value, scale); };
  step.kind == Kind::kEncode
      ? Rescale(wide, step.wide, fp8, step.codes, divide, step, begin, end)
      : Rescale(fp8, step.codes, wide, step.wide, multiply, step, begin, end);
}

void RunImpl(const ScaledFp8Step& step, int64_t begin, int64_t end) {
  WithCodec(step.wide_dtype, [&](auto wide) HWY_ATTR {
    if (step.kind == Kind::kMeasure) return Measure(wide, step, begin, end);
    switch (step.format) {
      case DType::kFloat8E5M2:
        return Convert<kE5M2Format>(wide, step, begin, end);
      case DType::kFloat8E4M3FNUZ:
        return Convert<kE4M3FNUZFormat>(wide, step, begin, end);
      case DType::kFloat8E5M2FNUZ:
        return Convert<kE5M2FNUZFormat>(wide, step, begin, end);
      default:
        return Convert<kE4M3FNFormat>(wide, step, begin, end);
    }
  });
}

}  // namespace
}  // namespace ferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferry {

HWY_EXPORT(RunImpl);

void RunScaledFp8(const ScaledFp8Step& step, int64_t begin, int64_t end) {
  if (step.kind != ScaledFp8Step::Kind::kDivide) {
    return HWY_DYNAMIC_DISPATCH(RunImpl)(step, begin, end);
  }
  auto* const scales = reinterpret_cast<float*>(step.scales);
  std::transform(scales + begin, scales + end, scales + begin, ScaleFor);
}

}  // namespace ferry
#endif
