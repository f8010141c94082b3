#include "tests/harness/random_layouts.h"

#include <algorithm>
#include <string>

namespace ferry {
namespace {

int64_t Below(int64_t end, std::mt19937& random) { return static_cast<int64_t>(random() % end); }

int64_t Count(const Index& shape) { return ElementCount({shape.begin(), shape.end()}); }

// The place in `whole` of element `number` of a box that starts at `start`.
int64_t Locate(int64_t number, const Index& start, const Index& shape, const Shape& whole) {
  int64_t place = 0;
  int64_t step = 1;
  for (size_t axis = shape.size(); axis-- > 0; number /= shape[axis], step *= whole[axis]) {
    place += (start[axis] + number % shape[axis]) * step;
  }
  return place;
}

class Maker {
 public:
  Maker(const std::vector<TensorSpec>& tensors, std::mt19937& random) : random_(random) {
    filled_.layout = {tensors, std::vector<RankLayout>(1 + Below(6, random))};
    for (RankLayout& rank : filled_.layout.ranks) rank.node = static_cast<int>(Below(3, random));
    filled_.contents.resize(filled_.layout.ranks.size());
  }

  // Cuts a box at random, and hands out each part with this chance.
  void Deal(int tensor, Box box, int cuts, int percent) {
    if (cuts > 0 && !box.shape.empty() && Below(5, random_) > 0) {
      const int64_t axis = Below(std::ssize(box.shape), random_);
      Box rest = box;
      box.shape[axis] = Below(box.shape[axis] + 1, random_);
      rest.offset[axis] += box.shape[axis];
      rest.shape[axis] -= box.shape[axis];
      Deal(tensor, box, cuts - 1, percent);
      return Deal(tensor, rest, cuts - 1, percent);
    }
    std::vector<Piece> pieces = {{tensor, box, box.shape.size() >= 2 && Below(3, random_) == 0}};
    if (Below(3, random_) == 0) {
      pieces[0].flat = {0, Count(box.shape)};
      for (int cut = 0; cut < 2; ++cut) {
        Piece head = pieces.back();
        head.flat->end = head.flat->start + Below(head.flat->end - head.flat->start + 1, random_);
        pieces.back().flat->start = head.flat->end;
        pieces.insert(pieces.begin(), head);
      }
    }
    for (const Piece& piece : pieces) {
      if (Below(100, random_) >= percent) continue;
      for (int64_t copies = 1 + Below(3, random_); copies > 0; --copies) Store(piece);
    }
  }

  FilledLayout Finish() { return std::move(filled_); }

 private:
  // The piece's elements in the order in which they are stored.
  std::vector<int32_t> ValuesOf(const Piece& piece) const {
    const Index& shape = piece.box.shape;
    std::vector<int32_t> values;
    for (int64_t stored = 0; stored < Count(shape); ++stored) {
      int64_t number = stored;
      if (piece.transposed) {
        const int64_t rows = shape[shape.size() - 2];
        const int64_t within = stored % (rows * shape.back());
        number += within % rows * shape.back() + within / rows - within;
      }
      if (piece.flat && (stored < piece.flat->start || stored >= piece.flat->end)) continue;
      const Shape& whole = filled_.layout.tensors[piece.tensor].shape;
      values.push_back(static_cast<int32_t>(piece.tensor * 100'000 +
                                            Locate(number, piece.box.offset, shape, whole)));
    }
    return values;
  }

  void Store(Piece piece) {
    const std::vector<int32_t> values = ValuesOf(piece);
    Index shape = piece.flat ? Index{std::ssize(values)} : piece.box.shape;
    if (piece.transposed && !piece.flat) std::swap(shape[shape.size() - 2], shape.back());
    if (!shape.empty() && shape[0] == 1 && Below(2, random_) == 0) shape.erase(shape.begin());
    if (Below(5, random_) == 0) shape.insert(shape.begin(), 1);

    const int64_t rank = Below(std::ssize(filled_.contents), random_);
    std::vector<TensorSpec>& buffers = filled_.layout.ranks[rank].buffers;
    auto& contents = filled_.contents[rank];
    // It is fused with the last buffer, after that one's rows, if the other sizes allow.
    const bool fused = !buffers.empty() && !shape.empty() &&
                       std::ranges::equal(shape, buffers.back().shape, std::less_equal());
    if (!fused) {
      buffers.push_back({"b" + std::to_string(buffers.size()), DType::kInt32});
      for (const int64_t size : shape) buffers.back().shape.push_back(size + Below(3, random_));
      contents.emplace_back();
    }
    Shape& room = buffers.back().shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      piece.position.push_back(Below(room[axis] - shape[axis] + 1, random_));
    }
    if (fused) piece.position[0] = std::exchange(room[0], room[0] + shape[0]);
    contents.back().resize(ElementCount(room), kPadding);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      contents.back()[Locate(i, piece.position, shape, room)] = values[i];
    }
    piece.buffer = static_cast<int>(buffers.size()) - 1;
    filled_.layout.ranks[rank].pieces.push_back(std::move(piece));
  }

  std::mt19937& random_;
  FilledLayout filled_;
};

}  // namespace

std::vector<TensorSpec> RandomTensors(std::mt19937& random) {
  std::vector<TensorSpec> tensors(1 + Below(3, random));
  for (int index = 0; TensorSpec & tensor : tensors) {
    tensor = {"t" + std::to_string(index++), DType::kInt32, Shape(Below(5, random))};
    for (int64_t& size : tensor.shape) size = Below(30, random) == 0 ? 0 : 1 + Below(6, random);
  }
  return tensors;
}

FilledLayout RandomLayout(const std::vector<TensorSpec>& tensors, bool complete,
                          std::mt19937& random) {
  Maker maker(tensors, random);
  for (int tensor = 0; tensor < std::ssize(tensors); ++tensor) {
    const Shape& shape = tensors[tensor].shape;
    const Box whole = {Index(shape.size()), {shape.begin(), shape.end()}};
    maker.Deal(tensor, whole, 3, complete ? 100 : 70);
    if (Below(2, random) == 0) maker.Deal(tensor, whole, 3, 50);
  }
  return maker.Finish();
}

}  // namespace ferry
