#include "kernels/copy/tile.h"

#include <algorithm>
#include <array>

#include "kernels/copy/copy.h"
#include "kernels/copy/strided_copy.h"

namespace ferry {
namespace {

void CopyRows(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
              int64_t rows, int64_t row_bytes, StoreHint hint) {
  if (from_stride == row_bytes && to_stride == row_bytes) {
    return CopyRuns({{from, to, rows * row_bytes}}, hint);
  }
  std::array<ByteRun, 128> runs;
  for (int64_t row = 0; row < rows;) {
    size_t count = 0;
    for (; count < runs.size() && row < rows; ++row) {
      runs[count++] = {from + row * from_stride, to + row * to_stride, row_bytes};
    }
    CopyRuns({runs.data(), count}, hint);
  }
}

StridedCopy ElementWise(const std::byte* base, TilePlace place, TileShape shape, int64_t width) {
  const absl::Span<const DType> dtypes = AllDTypes();
  const DType dtype = *std::ranges::find(dtypes, width, SizeOf);
  return StridedCopy({.data = const_cast<std::byte*>(base) + place.offset,
                      .dtype = dtype,
                      .shape = {shape.rows, shape.columns},
                      .strides = {place.row_stride / width, place.column_stride / width}});
}

}  // namespace

void PackTile(const std::byte* base, TilePlace place, TileShape shape, int64_t width,
              std::byte* dense) {
  if (place.column_stride != width) {
    return ElementWise(base, place, shape, width).Pack(0, shape.numel(), dense);
  }
  const int64_t row_bytes = shape.columns * width;
  CopyRows(base + place.offset, place.row_stride, dense, row_bytes, shape.rows, row_bytes,
           StoreHint::kCached);
}

void UnpackTile(const std::byte* dense, std::byte* base, TilePlace place, TileShape shape,
                int64_t width, StoreHint hint) {
  if (place.column_stride != width) {
    return ElementWise(base, place, shape, width).Unpack(dense, 0, shape.numel());
  }
  const int64_t row_bytes = shape.columns * width;
  CopyRows(dense, row_bytes, base + place.offset, place.row_stride, shape.rows, row_bytes, hint);
}

}  // namespace ferry
