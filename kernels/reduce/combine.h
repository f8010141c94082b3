// The arithmetic of reduce.h, for dtypes that are not narrow floats. `out` may be an input.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "core/reduction.h"

namespace ferry {

// out[i] = first[i] combined with second[i]. An average combines as a sum.
void Combine(Reduction reduction, DType dtype, const std::byte* first, const std::byte* second,
             std::byte* out, int64_t count);

// out[i] = in[i] / divisor, for floats and complex numbers.
void Divide(DType dtype, const std::byte* in, int divisor, std::byte* out, int64_t count);

}  // namespace ferry
