#pragma once

#include <vector>

#include "core/box.h"

namespace ferry {

// Finds the boxes that overlap another, without looking at those far from it.
class BoxTree {
 public:
  // Requires boxes that are not empty.
  explicit BoxTree(std::vector<Box> boxes);

  const Box& box(int index) const { return boxes_[index]; }

  // Appends the indices of the boxes that overlap `box`. Returns the number of steps taken.
  int64_t Find(const Box& box, std::vector<int>& found) const;

 private:
  // A subtree is a range of `order_`, and is identified by the middle index of that range.
  void Build(int begin, int end);
  int64_t Find(const Box& box, int begin, int end, std::vector<int>& found) const;

  std::vector<Box> boxes_;
  std::vector<int> order_;
  std::vector<Box> bounds_;  // Of each subtree.
};

}  // namespace ferry
