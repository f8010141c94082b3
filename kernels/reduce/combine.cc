#include "kernels/reduce/combine.h"

#include <complex>
#include <concepts>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce/combine.cc"
#include "hwy/foreach_target.h"

#include "hwy/highway.h"
#include "kernels/prefetch.h"

HWY_BEFORE_NAMESPACE();
namespace ferry::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

struct Operands {
  const std::byte* first;
  const std::byte* second;
  std::byte* out;
  size_t size;  // In bytes.
};

template <typename T, typename Op>
HWY_INLINE void Apply(const Operands& operands, Op op) {
  const auto* first = reinterpret_cast<const T*>(operands.first);
  const auto* second = reinterpret_cast<const T*>(operands.second);
  auto* out = reinterpret_cast<T*>(operands.out);
  const size_t count = operands.size / sizeof(T);
  size_t i = 0;
  const auto run = [&](auto tag) HWY_ATTR {
    for (; i + hn::Lanes(tag) <= count; i += hn::Lanes(tag)) {
      PrefetchAhead(first + i, hn::Lanes(tag));
      PrefetchAhead(second + i, hn::Lanes(tag));
      hn::StoreU(op(hn::LoadU(tag, first + i), hn::LoadU(tag, second + i)), tag, out + i);
    }
  };
  run(hn::ScalableTag<T>());
  run(hn::CappedTag<T, 1>());
}

// Signed integers wrap to the same bits as unsigned ones, and the parts of complex numbers add up
// on their own.
template <typename Op>
HWY_INLINE void ApplyArithmetic(DType dtype, const Operands& operands, Op op) {
  if (dtype == DType::kFloat32 || dtype == DType::kComplex64) return Apply<float>(operands, op);
  if (!IsIntegral(dtype)) return Apply<double>(operands, op);
  if (SizeOf(dtype) == 2) return Apply<uint16_t>(operands, op);
  SizeOf(dtype) == 4 ? Apply<uint32_t>(operands, op) : Apply<uint64_t>(operands, op);
}

template <bool kLargest>
HWY_INLINE void ApplyExtreme(DType dtype, const Operands& operands) {
  const auto op = [](auto first, auto second) HWY_ATTR {
    if constexpr (std::floating_point<hn::TFromV<decltype(first)>>) {
      // What the processors' own min and max make of NaN and of zeros varies.
      const auto better = kLargest ? hn::Gt(second, first) : hn::Lt(second, first);
      return hn::IfThenElse(hn::Or(better, hn::IsNaN(second)), second, first);
    } else {
      return kLargest ? hn::Max(first, second) : hn::Min(first, second);
    }
  };
  // clang-format off
  switch (dtype) {
    case DType::kInt8: return Apply<int8_t>(operands, op);
    case DType::kUInt16: return Apply<uint16_t>(operands, op);
    case DType::kInt16: return Apply<int16_t>(operands, op);
    case DType::kUInt32: return Apply<uint32_t>(operands, op);
    case DType::kInt32: return Apply<int32_t>(operands, op);
    case DType::kUInt64: return Apply<uint64_t>(operands, op);
    case DType::kInt64: return Apply<int64_t>(operands, op);
    case DType::kFloat32: return Apply<float>(operands, op);
    case DType::kFloat64: return Apply<double>(operands, op);
    default: return Apply<uint8_t>(operands, op);
  }
  // clang-format on
}

void CombineImpl(Reduction reduction, DType dtype, const std::byte* first, const std::byte* second,
                 std::byte* out, size_t size) {
  const Operands operands = {first, second, out, size};
  switch (reduction) {
    case Reduction::kSum:
    case Reduction::kAvg: {
      const auto add = [](auto a, auto b) HWY_ATTR { return hn::Add(a, b); };
      return SizeOf(dtype) == 1 ? Apply<uint8_t>(operands, add)
                                : ApplyArithmetic(dtype, operands, add);
    }
    case Reduction::kProd:
      return ApplyArithmetic(dtype, operands,
                             [](auto a, auto b) HWY_ATTR { return hn::Mul(a, b); });
    case Reduction::kMin:
      return ApplyExtreme<false>(dtype, operands);
    case Reduction::kMax:
      return ApplyExtreme<true>(dtype, operands);
    case Reduction::kBitAnd:
      return Apply<uint8_t>(operands, [](auto a, auto b) HWY_ATTR { return hn::And(a, b); });
    case Reduction::kBitOr:
      return Apply<uint8_t>(operands, [](auto a, auto b) HWY_ATTR { return hn::Or(a, b); });
    case Reduction::kBitXor:
      return Apply<uint8_t>(operands, [](auto a, auto b) HWY_ATTR { return hn::Xor(a, b); });
  }
}

void DivideImpl(DType dtype, const std::byte* in, int divisor, std::byte* out, size_t size) {
  const auto divide = [divisor](auto value, auto) HWY_ATTR {
    using Vector = decltype(value);
    return hn::Div(value, hn::Set(hn::DFromV<Vector>(), static_cast<hn::TFromV<Vector>>(divisor)));
  };
  const bool single = dtype == DType::kFloat32 || dtype == DType::kComplex64;
  single ? Apply<float>({in, in, out, size}, divide) : Apply<double>({in, in, out, size}, divide);
}

}  // namespace
}  // namespace ferry::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferry {
namespace {

// The products that have no vector instruction.
template <typename T>
void MultiplyOneByOne(const std::byte* first, const std::byte* second, std::byte* out,
                      int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    reinterpret_cast<T*>(out)[i] =
        reinterpret_cast<const T*>(first)[i] * reinterpret_cast<const T*>(second)[i];
  }
}

}  // namespace

HWY_EXPORT(CombineImpl);
HWY_EXPORT(DivideImpl);

void Combine(Reduction reduction, DType dtype, const std::byte* first, const std::byte* second,
             std::byte* out, int64_t count) {
  if (dtype == DType::kBool && reduction == Reduction::kSum) reduction = Reduction::kMax;
  if (dtype == DType::kBool && reduction == Reduction::kProd) reduction = Reduction::kMin;
  if (reduction == Reduction::kProd && (SizeOf(dtype) == 1 || IsComplex(dtype))) {
    const auto multiply = dtype == DType::kComplex64    ? MultiplyOneByOne<std::complex<float>>
                          : dtype == DType::kComplex128 ? MultiplyOneByOne<std::complex<double>>
                                                        : MultiplyOneByOne<uint8_t>;
    return multiply(first, second, out, count);
  }
  HWY_DYNAMIC_DISPATCH(CombineImpl)(reduction, dtype, first, second, out, count * SizeOf(dtype));
}

void Divide(DType dtype, const std::byte* in, int divisor, std::byte* out, int64_t count) {
  HWY_DYNAMIC_DISPATCH(DivideImpl)(dtype, in, divisor, out, count * SizeOf(dtype));
}

}  // namespace ferry
#endif
