#pragma once

#include <cstdint>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace ferry {

// The numbers are those of ferry.v1.DType.
enum class DType {
  kBool = 1,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  kFloat8E4M3FN,
  kFloat8E5M2,
  kFloat8E4M3FNUZ,
  kFloat8E5M2FNUZ,
  kFloat8E8M0FNU,
  kFloat4E2M1FNX2,  // An element is a byte with two values, as in PyTorch.
};

absl::Span<const DType> AllDTypes();

// PyTorch's name, such as "bfloat16".
absl::string_view NameOf(DType dtype);

// Bytes per element.
int64_t SizeOf(DType dtype);

constexpr bool IsFloat8(DType dtype) {
  return dtype >= DType::kFloat8E4M3FN && dtype <= DType::kFloat8E5M2FNUZ;
}

// The microscaling formats' types, which are moved as they are and never converted.
constexpr bool IsOpaque(DType dtype) {
  return dtype == DType::kFloat8E8M0FNU || dtype == DType::kFloat4E2M1FNX2;
}

// The integers, and bool.
constexpr bool IsIntegral(DType dtype) { return dtype <= DType::kInt64; }

constexpr bool IsComplex(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}

// The floats that C++ has no type for.
constexpr bool IsNarrowFloat(DType dtype) {
  return IsFloat8(dtype) || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// The types that models compute in, and that convert to and from FP8.
constexpr bool IsModelFloat(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

}  // namespace ferry
