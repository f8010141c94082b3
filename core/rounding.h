#pragma once

#include <cstdint>

// For values that are not negative.
namespace ferry {

constexpr int64_t DivideRoundingUp(int64_t value, int64_t unit) {
  return (value + unit - 1) / unit;
}
constexpr int64_t RoundUp(int64_t value, int64_t unit) {
  return DivideRoundingUp(value, unit) * unit;
}

}  // namespace ferry
