#include "plan/box_tree.h"

#include <algorithm>
#include <numeric>

namespace ferry {

BoxTree::BoxTree(std::vector<Box> boxes)
    : boxes_(std::move(boxes)), order_(boxes_.size()), bounds_(boxes_.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  Build(0, static_cast<int>(order_.size()));
}

void BoxTree::Build(int begin, int end) {
  if (begin == end) return;
  const int middle = std::midpoint(begin, end);
  Box& bounds = bounds_[middle] = boxes_[order_[begin]];

  // The boxes are halved along the axis on which the most of them fit side by side.
  int best_axis = -1;
  double best_spread = 0;
  for (int axis = 0; axis < bounds.axis_count(); ++axis) {
    int64_t high = 0;
    double lengths = 0;
    for (int i = begin; i < end; ++i) {
      const Box& box = boxes_[order_[i]];
      bounds.offset[axis] = std::min(bounds.offset[axis], box.offset[axis]);
      high = std::max(high, box.end(axis));
      lengths += static_cast<double>(box.shape[axis]);
    }
    bounds.shape[axis] = high - bounds.offset[axis];
    if (const double spread = static_cast<double>(bounds.shape[axis]) / lengths;
        spread > best_spread) {
      best_axis = axis;
      best_spread = spread;
    }
  }
  if (best_axis >= 0) {
    std::ranges::nth_element(order_.begin() + begin, order_.begin() + middle, order_.begin() + end,
                             {}, [&](int index) { return boxes_[index].offset[best_axis]; });
  }
  Build(begin, middle);
  Build(middle + 1, end);
}

int64_t BoxTree::Find(const Box& box, std::vector<int>& found) const {
  return Find(box, 0, static_cast<int>(order_.size()), found);
}

int64_t BoxTree::Find(const Box& box, int begin, int end, std::vector<int>& found) const {
  const int middle = std::midpoint(begin, end);
  if (begin == end || !bounds_[middle].Overlaps(box)) return 1;
  if (boxes_[order_[middle]].Overlaps(box)) found.push_back(order_[middle]);
  const int64_t steps = Find(box, begin, middle, found);
  return steps + Find(box, middle + 1, end, found);
}

}  // namespace ferry
