#include "kernels/copy/tile.h"

#include <algorithm>
#include <array>

#include "kernels/cast/cast.h"
#include "kernels/copy/copy.h"
#include "kernels/copy/strided_copy.h"

namespace ferry {
namespace {

bool IsDense(const TileView& view, TileShape shape) {
  return view.place.IsDense(shape, SizeOf(view.dtype));
}

bool HasDenseRows(const TileView& view, TileShape shape) {
  return view.place.HasDenseRows(shape, SizeOf(view.dtype));
}

void CopyRows(const TileView& from, const TileView& to, TileShape shape, StoreHint hint) {
  const auto row_of = [](const TileView& view, int64_t row) {
    return view.first() + row * view.place.row_stride;
  };
  if (from.dtype != to.dtype) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      CastRun(from.dtype, row_of(from, row), to.dtype, row_of(to, row), shape.columns, hint);
    }
    return;
  }
  const int64_t row_bytes = shape.columns * SizeOf(to.dtype);
  std::array<ByteRun, 128> runs;
  for (int64_t row = 0; row < shape.rows;) {
    size_t count = 0;
    for (; count < runs.size() && row < shape.rows; ++row) {
      runs[count++] = {row_of(from, row), row_of(to, row), row_bytes};
    }
    CopyRuns({runs.data(), count}, hint);
  }
}

StridedCopy ElementWise(const TileView& view, TileShape shape) {
  const int64_t width = SizeOf(view.dtype);
  return StridedCopy(
      {.data = view.first(),
       .dtype = view.dtype,
       .shape = {shape.rows, shape.columns},
       .strides = {view.place.row_stride / width, view.place.column_stride / width}});
}

}  // namespace

void CopyTile(const TileView& from, const TileView& to, TileShape shape, StoreHint hint) {
  const int64_t count = shape.numel();
  if (IsDense(from, shape) && IsDense(to, shape)) return CopyRows(from, to, {1, count}, hint);
  if (HasDenseRows(from, shape) && HasDenseRows(to, shape)) return CopyRows(from, to, shape, hint);
  if (from.dtype == to.dtype) {
    if (IsDense(to, shape)) return ElementWise(from, shape).Pack(0, count, to.first());
    if (IsDense(from, shape)) return ElementWise(to, shape).Unpack(from.first(), 0, count);
  }
  // Two steps, through a dense tile in the dtype of a side whose rows have gaps.
  const DType dtype = HasDenseRows(from, shape) ? to.dtype : from.dtype;
  const auto bytes = std::make_unique_for_overwrite<std::byte[]>(count * SizeOf(dtype));
  const TileView between = TileView::Dense(bytes.get(), shape, dtype);
  CopyTile(from, between, shape, StoreHint::kCached);
  CopyTile(between, to, shape, hint);
}

}  // namespace ferry
