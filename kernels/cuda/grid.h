// What kernels and their launchers agree on.
#pragma once

#include <array>
#include <cstdint>

#include "core/limits.h"

namespace ferry::cuda {

inline constexpr int kBlockThreads = 256;

// The widest access that a thread can make.
inline constexpr int kWordBytes = 16;

// Each thread takes several steps, one block's width apart, so that a warp's accesses are adjacent.
constexpr int64_t BlocksFor(int64_t step_count, int steps_per_thread) {
  const int64_t per_block = int64_t{kBlockThreads} * steps_per_thread;
  return (step_count + per_block - 1) / per_block;
}

// Turns an index that counts in row-major order into an offset in bytes.
struct Axes {
  constexpr void AddOuter(int64_t size, int64_t stride_bytes) {
    sizes[count] = size;
    strides[count++] = stride_bytes;
  }

  constexpr int64_t OffsetOf(int64_t index) const {
    int64_t offset = 0;
    for (int axis = 0; axis + 1 < count; ++axis) {
      const int64_t rest = index / sizes[axis];
      offset += (index - rest * sizes[axis]) * strides[axis];
      index = rest;
    }
    return count == 0 ? 0 : offset + index * strides[count - 1];
  }

  int count = 0;
  std::array<int64_t, kMaxDimensions> sizes = {};  // Innermost first.
  std::array<int64_t, kMaxDimensions> strides = {};
};

}  // namespace ferry::cuda
