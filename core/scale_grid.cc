#include "core/scale_grid.h"

#include <algorithm>

namespace ferry {
namespace {

int64_t BlockCount(int64_t size, int64_t block) {
  return size / block + (size % block > 0 ? 1 : 0);
}

size_t FromTheFirst(int axis, const Shape& shape) {
  return axis < 0 ? axis + std::ssize(shape) : axis;
}

}  // namespace

absl::StatusOr<Shape> ShapeOfScales(const Shape& shape, const Scaling& scaling) {
  FERRY_RETURN_IF_ERROR(CheckShape(shape));
  if (scaling.axis && scaling.block)
    return InvalidArgument("give an axis or a block, and not both");
  if (scaling.axis) {
    const size_t axis = FromTheFirst(*scaling.axis, shape);
    if (axis < shape.size()) return Shape{shape[axis]};
    return InvalidArgument("the shape %s has no axis %d; give one of its %d, counted from 0",
                           FormatShape(shape), *scaling.axis, shape.size());
  }
  if (!scaling.block) return Shape{};
  const auto [rows, columns] = *scaling.block;
  if (rows < 1 || columns < 1) {
    return InvalidArgument("the block is %d by %d; give sizes from 1, like 128 by 128", rows,
                           columns);
  }
  if (shape.size() < 2) {
    return InvalidArgument("the shape %s has no rows and columns for blocks; give it two axes",
                           FormatShape(shape));
  }
  Shape scales = shape;
  scales.rbegin()[1] = BlockCount(shape.rbegin()[1], rows);
  scales.back() = BlockCount(shape.back(), columns);
  return scales;
}

ScaleGrid GridOf(const Shape& shape, const Scaling& scaling) {
  const int64_t count = ElementCount(shape);
  if (count == 0) return {};
  if (scaling.block) {
    const int64_t rows = shape.rbegin()[1];
    const int64_t columns = shape.back();
    const int64_t block_rows = std::min((*scaling.block)[0], rows);
    const int64_t block_columns = std::min((*scaling.block)[1], columns);
    const int64_t row_stride = BlockCount(columns, block_columns);
    return {rows,          columns,    block_rows,
            block_columns, row_stride, BlockCount(rows, block_rows) * row_stride};
  }
  const size_t axis = FromTheFirst(scaling.axis.value_or(0), shape);
  if (!scaling.axis || shape[axis] == 1) return {.columns = count, .block_columns = count};
  // Each step of the earlier axes is a row, and all rows have the same scales.
  const int64_t inner = ElementCount({shape.begin() + axis + 1, shape.end()});
  return {.columns = shape[axis] * inner, .block_columns = inner};
}

}  // namespace ferry
