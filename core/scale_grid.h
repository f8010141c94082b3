// Which elements of a tensor share a scale in scaled FP8.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "core/shape.h"

namespace ferry {

// The side of the blocks in which DeepSeek and vLLM keep FP8 weights.
inline constexpr int64_t kFp8Block = 128;

// With neither set, the whole tensor has one scale.
struct Scaling {
  // One scale per index of this axis, as for a KV cache's heads. Negative axes count from the last.
  std::optional<int> axis;
  // One scale per block of this many rows and columns of the last two axes. Blocks at the edges may
  // be smaller.
  std::optional<std::array<int64_t, 2>> block;
};

// Any Scaling, expressed as blocks of a stack of matrices. GPU kernels use this struct too.
struct ScaleGrid {
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t block_rows = 1;
  int64_t block_columns = 1;
  // Among the scales: from one row of blocks to the next, and from one matrix to the next. Both
  // are 0 if all rows have the same scales.
  int64_t row_stride = 0;
  int64_t matrix_stride = 0;
};

// [] for a tensor, [n] for an axis, and for blocks the tensor's shape with the last two sizes
// counted in blocks. InvalidArgument if the scaling does not suit the shape.
absl::StatusOr<Shape> ShapeOfScales(const Shape& shape, const Scaling& scaling);

// Requires that ShapeOfScales() succeeds.
ScaleGrid GridOf(const Shape& shape, const Scaling& scaling);

}  // namespace ferry
