#include "server/weights/spec/tiler.h"

#include <algorithm>

namespace ferry::server {
namespace {

// Strides are in elements.
struct Axis {
  int64_t size = 1;
  int64_t from_stride = 1;
  int64_t to_stride = 1;
};

// Innermost first: a tile's columns, its rows, and then those that lead from tile to tile.
using Axes = absl::InlinedVector<Axis, 4>;

Axes InSourceOrder(Axes axes) {
  std::ranges::sort(axes, {}, &Axis::from_stride);
  Axes merged;
  for (const Axis& axis : axes) {
    Axis* const inner = merged.empty() ? nullptr : &merged.back();
    if (inner != nullptr && axis.from_stride == inner->size * inner->from_stride &&
        axis.to_stride == inner->size * inner->to_stride) {
      inner->size *= axis.size;
    } else {
      merged.push_back(axis);
    }
  }
  if (merged.size() < 2) merged.resize(2);
  return merged;
}

Axes InDestinationOrder(const Axes& axes, TileShape matrix) {
  Axes ordered(2);
  for (const Axis& axis : axes) {
    if (axis.to_stride >= matrix.numel()) {
      ordered.push_back(axis);
    } else {
      ordered[axis.to_stride >= matrix.columns ? 1 : 0] = axis;
    }
  }
  return ordered;
}

class Tiler {
 public:
  Tiler(const BoxSource& source, const BoxDestination& destination, int64_t parcel_bytes,
        absl::FunctionRef<absl::Status(const Tile&, const TileDestination&)> visit)
      : source_(source),
        buffer_(destination.buffer),
        most_elements_(parcel_bytes / std::max(SizeOf(source.dtype), SizeOf(buffer_.dtype))),
        visit_(visit) {
    const Shape& shape = destination.buffer_shape;
    if (buffer_.block > 0) matrix_ = {shape.rbegin()[1], shape.rbegin()[0]};
  }

  absl::Status Run(const Axes& axes, int64_t from, int64_t to) {
    axes_ = buffer_.block > 0 ? InDestinationOrder(axes, matrix_) : InSourceOrder(axes);
    return Descend(axes_.size() - 1, from, to);
  }

 private:
  absl::Status Descend(size_t level, int64_t from, int64_t to) {
    if (level == 1) return CutMatrix(from, to);
    const Axis& axis = axes_[level];
    for (int64_t i = 0; i < axis.size; ++i) {
      FERRY_RETURN_IF_ERROR(
          Descend(level - 1, from + i * axis.from_stride, to + i * axis.to_stride));
    }
    return absl::OkStatus();
  }

  // How far a tile that starts at this index of the destination may go.
  int64_t Reach(int64_t index, int64_t wanted) const {
    const int64_t block = buffer_.block;
    return block == 0 || index % block == 0 ? wanted : std::min(wanted, block - index % block);
  }

  // A cut within a block would split the next tile too.
  int64_t InWholeBlocks(int64_t count) const {
    return buffer_.block == 0 || count < buffer_.block ? count : count - count % buffer_.block;
  }

  absl::Status CutMatrix(int64_t from, int64_t to) {
    const Axis& across = axes_[0];
    const Axis& down = axes_[1];
    const int64_t widest = std::min(across.size, InWholeBlocks(most_elements_));
    const int64_t tallest = InWholeBlocks(most_elements_ / widest);
    TileShape shape;
    for (int64_t row = 0; row < down.size; row += shape.rows) {
      const int64_t own_row = to / matrix_.columns % matrix_.rows + row;
      shape.rows = Reach(own_row, std::min(tallest, down.size - row));
      const auto cut = std::ranges::upper_bound(buffer_.cuts, own_row);
      if (cut != buffer_.cuts.end()) shape.rows = std::min(shape.rows, *cut - own_row);
      for (int64_t column = 0; column < across.size; column += shape.columns) {
        shape.columns =
            Reach(to % matrix_.columns + column, std::min(widest, across.size - column));
        FERRY_RETURN_IF_ERROR(Emit(shape,
                                   from + row * down.from_stride + column * across.from_stride,
                                   to + row * down.to_stride + column * across.to_stride));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Emit(TileShape shape, int64_t from, int64_t to) const {
    const int64_t from_width = SizeOf(source_.dtype);
    const int64_t to_width = SizeOf(buffer_.dtype);
    const Tile tile = {
        .source = source_.source,
        .from = {source_.buffer_offset + from * from_width, axes_[1].from_stride * from_width,
                 axes_[0].from_stride * from_width},
        .shape = shape,
        .stored = source_.dtype,
        .sent = to_width > from_width ? source_.dtype : buffer_.dtype,
        .block = buffer_.block};
    return visit_(tile, {{buffer_.offset + to * to_width, axes_[1].to_stride * to_width,
                          axes_[0].to_stride * to_width},
                         buffer_.dtype,
                         buffer_.block > 0 ? ScalesFrom(to) : TilePlace()});
  }

  TilePlace ScalesFrom(int64_t element) const {
    constexpr int64_t kWidth = sizeof(float);
    const int64_t block = buffer_.block;
    const TileShape grid = Tile{.shape = matrix_, .block = block}.blocks();
    const TilePlace all = {buffer_.scales_offset, grid.columns * kWidth, kWidth};
    const int64_t row = element / matrix_.columns;
    const int64_t own_row = row % matrix_.rows;
    const int64_t part = std::ranges::upper_bound(buffer_.cuts, own_row) - buffer_.cuts.begin();
    return all.At(
        row / matrix_.rows * grid.rows * buffer_.scales_per_matrix + own_row / block + part,
        element % matrix_.columns / block);
  }

  const BoxSource& source_;
  const ResolvedSpec::Buffer& buffer_;
  const int64_t most_elements_;
  const absl::FunctionRef<absl::Status(const Tile&, const TileDestination&)> visit_;
  TileShape matrix_;  // The destination's last two axes, if it is quantized.
  Axes axes_;
};

}  // namespace

absl::Status CutIntoTiles(
    const Index& shape, const BoxSource& source, const BoxDestination& destination,
    int64_t parcel_bytes,
    absl::FunctionRef<absl::Status(const Tile&, const TileDestination&)> visit) {
  Axes axes;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] > 1)
      axes.push_back({shape[i], source.place.strides[i], destination.place.strides[i]});
  }
  return Tiler(source, destination, parcel_bytes, visit)
      .Run(axes, source.place.offset, destination.place.offset);
}

}  // namespace ferry::server
