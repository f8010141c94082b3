#include "kernels/copy/strided_copy.h"

#include <algorithm>
#include <cstring>

#include "kernels/copy/copy.h"

namespace ferry {
namespace {

constexpr int64_t kTile = 64;

template <int kWidth>
void CopyEach(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
              int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * to_stride, from + i * from_stride, kWidth);
  }
}

void CopyRow(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
             int64_t count, int64_t width, StoreHint hint) {
  if (from_stride == width && to_stride == width) {
    const int64_t size = count * width;
    // Streaming ends in a fence, which is too dear for a short row.
    const bool streams = hint == StoreHint::kStreaming && size >= 64 * kKiB;
    return CopyRuns({{from, to, size}}, streams ? hint : StoreHintFor(size));
  }
  const auto copy = width == 1   ? CopyEach<1>
                    : width == 2 ? CopyEach<2>
                    : width == 4 ? CopyEach<4>
                    : width == 8 ? CopyEach<8>
                                 : CopyEach<16>;
  copy(from, from_stride, to, to_stride, count);
}

}  // namespace

StridedCopy::StridedCopy(const Array& array, StoreHint hint)
    : data_(static_cast<std::byte*>(array.data)),
      width_(SizeOf(array.dtype)),
      hint_(hint),
      axes_(MergedAxes(array)) {}

// Calls `visit(first element, its offset in the dense bytes, count)`.
template <typename Visit>
void StridedCopy::ForEachRow(int64_t begin, int64_t end, Visit visit) const {
  for (int64_t index = begin; index < end;) {
    std::byte* first = data_;
    for (int64_t rest = index; const StridedAxis& axis : axes_) {
      first += rest % axis.size * axis.stride_bytes;
      rest /= axis.size;
    }
    const int64_t count = std::min(end - index, axes_[0].size - index % axes_[0].size);
    // In a transpose, neighbouring rows share their cache lines and pages, so they go in tiles.
    const bool is_tiled =
        count == axes_[0].size && axes_.size() > 1 && axes_[1].stride_bytes == width_;
    const int64_t rows = is_tiled ? std::min({kTile, (end - index) / count,
                                              axes_[1].size - index / count % axes_[1].size})
                                  : 1;
    const int64_t columns = is_tiled ? kTile : count;
    for (int64_t column = 0; column < count; column += columns) {
      for (int64_t row = 0; row < rows; ++row) {
        visit(first + row * width_ + column * axes_[0].stride_bytes,
              (index - begin + row * count + column) * width_, std::min(columns, count - column));
      }
    }
    index += rows * count;
  }
}

void StridedCopy::Pack(int64_t begin, int64_t end, std::byte* dense) const {
  ForEachRow(begin, end, [&](const std::byte* row, int64_t offset, int64_t count) {
    CopyRow(row, axes_[0].stride_bytes, dense + offset, width_, count, width_, hint_);
  });
}

void StridedCopy::Unpack(const std::byte* dense, int64_t begin, int64_t end) const {
  ForEachRow(begin, end, [&](std::byte* row, int64_t offset, int64_t count) {
    CopyRow(dense + offset, width_, row, axes_[0].stride_bytes, count, width_, hint_);
  });
}

}  // namespace ferry
