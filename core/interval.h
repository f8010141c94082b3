#pragma once

#include <cstdint>

namespace ferry {

// Elements [start, end) of a tensor, counted in row-major order. Laid out as a row of an
// int64[n,2] tensor.
struct Interval {
  bool operator==(const Interval&) const = default;

  int64_t start = 0;
  int64_t end = 0;
};

}  // namespace ferry
