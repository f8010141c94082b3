#include "kernels/copy/tile.h"

#include <random>

#include "tests/harness/bytes.h"

namespace ferry {
namespace {

// Dense, with gaps between its rows, with gaps between its elements, or transposed.
TilePlace PlaceOfKind(uint32_t kind, TileShape shape, int64_t width) {
  const auto [rows, columns] = shape;
  const TilePlace places[] = {
      {3, columns, 1}, {0, columns + 5, 1}, {1, 2 * columns, 2}, {2, 1, rows}};
  const auto [offset, row_stride, column_stride] = places[kind % 4];
  return {offset * width, row_stride * width, column_stride * width};
}

// Small integers, whose bfloat16 is the upper half of their float32.
void Put(float value, DType dtype, std::byte* at) {
  std::memcpy(at, reinterpret_cast<std::byte*>(&value) + 4 - SizeOf(dtype), SizeOf(dtype));
}

TEST(CopyTileTest, WritesEachElementAndNothingElseBetweenAnyStridesAndDTypes) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 600; ++trial) {
    const TileShape shape = {static_cast<int64_t>(1 + random() % 9),
                             static_cast<int64_t>(1 + random() % 300)};
    TileView from = {.dtype = random() % 2 ? DType::kFloat32 : DType::kBFloat16};
    TileView to = {.dtype = random() % 2 ? DType::kFloat32 : DType::kBFloat16};
    from.place = PlaceOfKind(random(), shape, SizeOf(from.dtype));
    to.place = PlaceOfKind(random(), shape, SizeOf(to.dtype));
    Bytes source(from.place.End(shape, SizeOf(from.dtype)));
    Bytes actual(to.place.End(shape, SizeOf(to.dtype)) + 64, kGuard);
    Bytes expected = actual;
    for (int64_t row = 0; row < shape.rows; ++row) {
      for (int64_t column = 0; column < shape.columns; ++column) {
        const auto value = static_cast<float>(random() % 256);
        Put(value, from.dtype, &source[from.place.At(row, column).offset]);
        Put(value, to.dtype, &expected[to.place.At(row, column).offset]);
      }
    }
    from.base = source.data();
    to.base = actual.data();
    CopyTile(from, to, shape, trial % 2 ? StoreHint::kStreaming : StoreHint::kCached);
    ASSERT_TRUE(SameBytes(actual, expected)) << "trial " << trial;
  }
}

}  // namespace
}  // namespace ferry
