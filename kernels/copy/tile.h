// Matrices with any strides, which is the form in which weights are cut up and moved.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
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

  bool HasDenseRows(TileShape shape, int64_t width) const {
    return shape.columns == 1 || column_stride == width;
  }
  bool IsDense(TileShape shape, int64_t width) const {
    return HasDenseRows(shape, width) && (shape.rows == 1 || row_stride == shape.columns * width);
  }

  // Just past the last element.
  int64_t End(TileShape shape, int64_t width) const {
    return At(shape.rows - 1, shape.columns - 1).offset + width;
  }

  int64_t offset = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

// A tile in the host's memory, aligned to its elements.
struct TileView {
  // Row-major, with no gaps.
  static TileView Dense(const std::byte* data, TileShape shape, DType dtype) {
    return {data, {0, shape.columns * SizeOf(dtype), SizeOf(dtype)}, dtype};
  }

  std::byte* first() const { return const_cast<std::byte*>(base) + place.offset; }

  const std::byte* base = nullptr;
  TilePlace place;
  DType dtype = DType::kUInt8;
};

// Writes `to`, and casts as Cast() does if the dtypes differ. The two must not overlap.
void CopyTile(const TileView& from, const TileView& to, TileShape shape, StoreHint hint);

}  // namespace ferry
