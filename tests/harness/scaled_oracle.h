// Scaled FP8 by plain loops over each element's indices, sharing nothing with the product.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/scale_grid.h"
#include "tests/harness/bytes.h"

namespace ferry {

struct ScaledCase {
  std::string ToString() const;

  DType dtype;
  Shape shape;
  Scaling scaling;
  Bytes values;

  Shape scales_shape;
  Bytes scales;
  Bytes codes;
  std::vector<uint32_t> decoded;
};

// Values of very different sizes, with stretches of zeros and of subnormals, NaN and infinity.
ScaledCase MakeScaledCase(DType dtype, const Shape& shape, const Scaling& scaling, uint64_t seed);

// Small ones: every kind of scaling, with ragged edges and odd lengths.
std::vector<ScaledCase> SmallScaledCases();

testing::AssertionResult IsDecoded(const ScaledCase& test, const std::byte* actual);

}  // namespace ferry
