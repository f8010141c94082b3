// How a model is spread over ranks. docs/layouts.md has a picture.
//
// A model is a list of *global tensors*. A rank has *buffers*: dense, row-major tensors of its own,
// such as the entries of its state dict. A *piece* says which elements of a global tensor lie where
// in a buffer. What no piece covers is padding.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/box.h"
#include "core/shape.h"

namespace ferry {

struct TensorSpec {
  bool operator==(const TensorSpec&) const = default;
  int64_t bytes() const { return ElementCount(shape) * SizeOf(dtype); }

  std::string name;
  DType dtype = DType::kFloat32;
  Shape shape;
};

struct Piece {
  bool operator==(const Piece&) const = default;

  int tensor = 0;  // In Layout::tensors.
  Box box;
  bool transposed = false;  // The box's last two axes are swapped.

  // If set, only these elements of the box, row-major after any swap, and stored contiguously.
  std::optional<Interval> flat;

  // The piece fills a box of this buffer, starting at `position`. Axes are matched from the last;
  // an axis that only the piece or only the buffer has must span one element.
  int buffer = 0;
  Index position;
};

struct RankLayout {
  bool operator==(const RankLayout&) const = default;

  int node = 0;  // Two layouts that use the same number mean the same node.
  std::vector<TensorSpec> buffers;
  std::vector<Piece> pieces;
};

// Pieces may be empty, and several may have the same elements.
struct Layout {
  bool operator==(const Layout&) const = default;

  std::vector<TensorSpec> tensors;
  std::vector<RankLayout> ranks;
};

// Checks that the layout is within the limits, that its names are distinct, and that each piece
// lies within its tensor and its buffer, and has their dtype.
absl::Status CheckLayout(const Layout& layout);
absl::Status CheckLayoutSize(int64_t rank_count, int64_t piece_count);

// NAME for NAME_scale or NAME_scale_inv, as FP8 checkpoints name scales. Otherwise empty.
absl::string_view NameScaledBy(absl::string_view name);

// The box of its buffer that a piece fills. Requires a layout that passed CheckLayout().
Box PlaceOf(const Piece& piece);

}  // namespace ferry
