#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "kernels/cuda/grid.h"

namespace ferry::cuda {

// For the kernel that casts between any two dtypes, and broadcasts.
struct CastArguments {
  static constexpr int kStepsPerThread = 8;  // A step is one element.

  DType from = DType::kUInt8;
  DType to = DType::kUInt8;
  int from_width = 1;
  int to_width = 1;
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  int64_t count = 0;
  Axes source;  // Where each element of the output comes from.
};

}  // namespace ferry::cuda
