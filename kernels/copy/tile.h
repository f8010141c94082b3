// Matrices with any strides, which is the form in which weights are cut up and moved.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/store_hint.h"

namespace ferry {

struct TileShape {
  int64_t numel() const { return rows * columns; }

  int64_t rows = 1;
  int64_t columns = 1;
};

// Where a tile lies in a run of bytes. All three are in bytes, and none is negative.
struct TilePlace {
  TilePlace At(int64_t row, int64_t column) const {
    return {offset + row * row_stride + column * column_stride, row_stride, column_stride};
  }

  bool IsDense(TileShape shape, int64_t width) const {
    return (shape.columns == 1 || column_stride == width) &&
           (shape.rows == 1 || row_stride == shape.columns * width);
  }

  int64_t offset = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

// To and from dense, row-major bytes. `width` is an element's size.
void PackTile(const std::byte* base, TilePlace place, TileShape shape, int64_t width,
              std::byte* dense);
void UnpackTile(const std::byte* dense, std::byte* base, TilePlace place, TileShape shape,
                int64_t width, StoreHint hint);

}  // namespace ferry
