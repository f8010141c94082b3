#include "kernels/cast/cast.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <concepts>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "core/limits.h"
#include "kernels/cast/float_cast.h"
#include "kernels/copy/copy.h"
#include "kernels/fp8/fp8.h"

namespace ferry {
namespace {

// Not bool, which must be 0 or 1, while a client may have written any byte.
enum class Boolean : uint8_t {};

template <typename T>
concept Complex = requires(T value) { value.imag(); };

template <std::integral To>
To Truncate(double value) {
  using Widest = std::conditional_t<std::same_as<To, uint64_t>, uint64_t, int64_t>;
  if (std::isnan(value)) return 0;
  if (value < 0) return static_cast<To>(static_cast<int64_t>(std::max(value, -0x1p63)));
  constexpr Widest kLargest = std::numeric_limits<Widest>::max();
  return static_cast<To>(value >= static_cast<double>(kLargest) ? kLargest
                                                                : static_cast<Widest>(value));
}

template <typename To, typename From>
To CastValue(From value) {
  if constexpr (std::same_as<From, Boolean>) {
    return CastValue<To>(static_cast<uint8_t>(value != Boolean()));
  } else if constexpr (std::same_as<To, Boolean>) {
    return static_cast<Boolean>(value != From());
  } else if constexpr (Complex<From> && !Complex<To>) {
    return CastValue<To>(value.real());
  } else if constexpr (Complex<To> && !Complex<From>) {
    return To(static_cast<typename To::value_type>(value));
  } else if constexpr (std::floating_point<From> && std::integral<To>) {
    return Truncate<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

// Calls `use` with a value of the dtype's C++ type. Requires that C++ has one.
template <typename Use>
void WithNativeType(DType dtype, Use use) {
  // clang-format off
  switch (dtype) {
    case DType::kBool: return use(Boolean());
    case DType::kUInt8: return use(uint8_t{});
    case DType::kInt8: return use(int8_t{});
    case DType::kUInt16: return use(uint16_t{});
    case DType::kInt16: return use(int16_t{});
    case DType::kUInt32: return use(uint32_t{});
    case DType::kInt32: return use(int32_t{});
    case DType::kUInt64: return use(uint64_t{});
    case DType::kInt64: return use(int64_t{});
    case DType::kFloat64: return use(double{});
    case DType::kComplex64: return use(std::complex<float>());
    case DType::kComplex128: return use(std::complex<double>());
    case DType::kFloat32: return use(float{});
    default: std::abort();  // Any other type would be read at the wrong width.
  }
  // clang-format on
}

// Repeats the first `filled` bytes until there are `size`.
void Replicate(std::byte* bytes, int64_t filled, int64_t size) {
  for (; filled < size; filled *= 2) {
    std::memcpy(bytes + filled, bytes, std::min(filled, size - filled));
  }
}

struct Axis {
  int64_t size;
  int64_t source_stride;  // 0 where the source is broadcast.
};

// The destination's axes, innermost first, with neighbours of the same kind merged.
std::vector<Axis> BroadcastAxes(const Shape& from, const Shape& to) {
  std::vector<Axis> axes;
  int64_t stride = 1;
  for (size_t i = 1; i <= to.size(); ++i) {
    const int64_t size = to[to.size() - i];
    if (size == 1) continue;
    const bool broadcast = i > from.size() || from[from.size() - i] == 1;
    if (!axes.empty() && (axes.back().source_stride == 0) == broadcast) {
      axes.back().size *= size;
    } else {
      axes.push_back({size, broadcast ? 0 : stride});
    }
    if (!broadcast) stride *= size;
  }
  if (axes.empty()) axes.push_back({1, 1});
  return axes;
}

}  // namespace

void CastRun(DType from, const std::byte* in, DType to, std::byte* out, int64_t count,
             StoreHint hint) {
  if (from == to) return CopyRuns({{in, out, count * SizeOf(to)}}, hint);
  if (IsModelFloat(from) && IsModelFloat(to)) {
    return CastModelFloats(from, in, to, out, count, hint);
  }
  if (IsModelFloat(from) && IsFloat8(to)) {
    const bool saturate = to == DType::kFloat8E4M3FN;
    return EncodeFp8({.wide = from, .format = to, .saturate = saturate}, in, out, count, hint);
  }
  if (IsFloat8(from) && IsModelFloat(to)) {
    return DecodeFp8({.wide = to, .format = from}, in, out, count, hint);
  }
  if (IsNarrowFloat(from) || IsNarrowFloat(to)) {
    std::array<float, 1024> block;
    auto* floats = reinterpret_cast<std::byte*>(block.data());
    for (int64_t i = 0; i < count; i += std::ssize(block)) {
      const int64_t size = std::min(count - i, std::ssize(block));
      CastRun(from, in + i * SizeOf(from), DType::kFloat32, floats, size, StoreHint::kCached);
      CastRun(DType::kFloat32, floats, to, out + i * SizeOf(to), size, StoreHint::kCached);
    }
    return;
  }
  WithNativeType(from, [&]<typename From>(From) {
    WithNativeType(to, [&]<typename To>(To) {
      const auto* values = reinterpret_cast<const From*>(in);
      std::transform(values, values + count, reinterpret_cast<To*>(out),
                     [](From value) { return CastValue<To>(value); });
    });
  });
}

void Cast(const TensorView& from, const TensorView& to, int64_t begin, int64_t end,
          StoreHint hint) {
  const std::vector<Axis> axes = BroadcastAxes(from.shape, to.shape);
  const Axis& row = axes.front();
  if (row.size < 4 * kKiB) hint = StoreHint::kCached;  // Each streamed row costs a fence.
  while (begin < end) {
    int64_t source_index = 0;
    for (int64_t rest = begin; const Axis& axis : axes) {
      source_index += rest % axis.size * axis.source_stride;
      rest /= axis.size;
    }
    const std::byte* in = from.data + source_index * SizeOf(from.dtype);
    std::byte* out = to.data + begin * SizeOf(to.dtype);
    const int64_t count = std::min(end - begin, row.size - begin % row.size);
    if (row.source_stride == 0) {
      CastRun(from.dtype, in, to.dtype, out, 1, StoreHint::kCached);
      Replicate(out, SizeOf(to.dtype), count * SizeOf(to.dtype));
    } else {
      CastRun(from.dtype, in, to.dtype, out, count, hint);
    }
    begin += count;
  }
}

}  // namespace ferry
