#pragma once

#include "kernels/fp8/scaled_fp8_step.h"

namespace ferry {

// Runs the step for [begin, end) of its count. Several threads may run parts of one step at once.
void RunScaledFp8(const ScaledFp8Step& step, int64_t begin, int64_t end);

}  // namespace ferry
