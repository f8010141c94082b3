// For the kernels that copy between a *whole* array, of which they take only some segments, and a
// *packed* one, which has those back to back.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/grid.h"

namespace ferry::cuda {

struct SegmentArguments {
  // A step is one word of the packed array. So the work is split by bytes, whatever the segments.
  static constexpr int kStepsPerThread = 8;

  int64_t BlockCount() const {
    return BlocksFor((end - begin + kWordBytes - 1) / kWordBytes, kStepsPerThread);
  }

  std::byte* whole = nullptr;
  std::byte* packed = nullptr;
  int64_t begin = 0;  // The packed bytes to copy. A segment starts at each of these two.
  int64_t end = 0;
  bool packing = true;

  // If the whole array has strides: its contiguous rows.
  int64_t row_bytes = 0;
  Axes rows;

  // If intervals select from the array: `run_count` IntervalPlan::Runs, and then a sentinel.
  const std::byte* runs = nullptr;
  int64_t run_count = 0;
  int64_t element_bytes = 0;
};

}  // namespace ferry::cuda
