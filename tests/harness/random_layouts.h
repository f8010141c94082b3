// Seeded layouts, with what each buffer holds worked out element by element as they are made.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "core/layout.h"

namespace ferry {

inline constexpr int32_t kPadding = -1;

struct FilledLayout {
  Layout layout;
  // By rank and then by buffer: for each element, a number that is unique to its tensor and its
  // index there, or kPadding.
  std::vector<std::vector<std::vector<int32_t>>> contents;
};

// Of int32, with up to four axes, of which some have one element or none.
std::vector<TensorSpec> RandomTensors(std::mt19937& random);

// Some boxes of the tensors on a few ranks and nodes: transposed, flat, fused, padded, repeated and
// empty. If `complete`, every element is somewhere.
FilledLayout RandomLayout(const std::vector<TensorSpec>& tensors, bool complete,
                          std::mt19937& random);

}  // namespace ferry
