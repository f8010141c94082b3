#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "core/interval.h"

namespace ferry {

// One number for each axis. Plans hold millions, and weights have at most three axes.
using Index = absl::InlinedVector<int64_t, 3>;

// The elements of a tensor that lie in [offset, offset + shape) along each axis. Boxes that are
// compared have equally many axes.
struct Box {
  static Box Whole(absl::Span<const int64_t> shape) {
    return {Index(shape.size()), {shape.begin(), shape.end()}};
  }

  bool operator==(const Box&) const = default;

  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Box& box) {
    return Hash::combine(std::move(hash), box.offset, box.shape);
  }

  int axis_count() const { return static_cast<int>(shape.size()); }
  int64_t end(int axis) const { return offset[axis] + shape[axis]; }
  int64_t numel() const;

  // Requires boxes that are not empty.
  bool Overlaps(const Box& other) const {
    for (int axis = 0; axis < axis_count(); ++axis) {
      if (offset[axis] >= other.end(axis) || other.offset[axis] >= end(axis)) return false;
    }
    return true;
  }

  bool Contains(const Box& other) const {
    for (int axis = 0; axis < axis_count(); ++axis) {
      if (other.offset[axis] < offset[axis] || other.end(axis) > end(axis)) return false;
    }
    return true;
  }

  // Keeps `part` of an axis, counted from this box's own start.
  Box& Narrow(int axis, Interval part) {
    offset[axis] += part.start;
    shape[axis] = part.end - part.start;
    return *this;
  }

  std::string ToString() const;  // "[0:2, 4:8]"

  Index offset;
  Index shape;
};

// Of a dense, row-major tensor.
Index StridesOf(absl::Span<const int64_t> shape);

// The fewest boxes, in order, that make up the elements `range` of `box`, counted row-major.
std::vector<Box> BoxesOfRange(const Box& box, Interval range);

}  // namespace ferry
