#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/grid.h"

namespace ferry::cuda {

// For the kernels that convert one float format to another. Both sides are aligned to their
// elements, and no more.
struct ConvertArguments {
  // A step is one word of the wider side.
  static constexpr int kStepsPerThread = 4;

  int64_t BlockCount(int64_t in_width, int64_t out_width) const {
    const int64_t bytes = count * std::max(in_width, out_width);
    return BlocksFor((bytes + kWordBytes - 1) / kWordBytes, kStepsPerThread);
  }

  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  int64_t count = 0;
  float scale = 1;  // These two are for FP8.
  bool saturate = true;
};

}  // namespace ferry::cuda
