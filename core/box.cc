#include "core/box.h"

#include "absl/strings/str_cat.h"

namespace ferry {

int64_t Box::numel() const {
  if (std::ranges::count(shape, 0) > 0) return 0;
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

std::string Box::ToString() const {
  std::string text = "[";
  for (int axis = 0; axis < axis_count(); ++axis) {
    absl::StrAppend(&text, axis == 0 ? "" : ", ", offset[axis], ":", end(axis));
  }
  return text + "]";
}

Index StridesOf(absl::Span<const int64_t> shape) {
  Index strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

std::vector<Box> BoxesOfRange(const Box& box, Interval range) {
  const Index strides = StridesOf(box.shape);
  std::vector<Box> boxes;
  for (int64_t next = range.start; next < range.end; next += boxes.back().numel()) {
    // The next box extends along the outermost axis on which a whole step starts here and fits.
    Box& part = boxes.emplace_back(box);
    for (int axis = 0; axis < box.axis_count(); ++axis) {
      const int64_t index = next / strides[axis] % box.shape[axis];
      const int64_t steps = next % strides[axis] == 0 ? (range.end - next) / strides[axis] : 0;
      part.Narrow(axis, {index, std::min(index + std::max<int64_t>(steps, 1), box.shape[axis])});
      if (steps > 0) break;
    }
  }
  return boxes;
}

}  // namespace ferry
