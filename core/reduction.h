#pragma once

#include "core/dtype.h"
#include "core/status.h"

namespace ferry {

// The numbers are those of ferry.v1.Reduction.
enum class Reduction { kSum = 1, kAvg, kProd, kMin, kMax, kBitAnd, kBitOr, kBitXor };

absl::Span<const Reduction> AllReductions();

// "sum", "avg", "prod", "min", "max", "band", "bor" or "bxor".
absl::string_view NameOf(Reduction reduction);

// Refuses a pair that has no meaning, such as the larger of two complex numbers.
absl::Status CheckReduction(Reduction reduction, DType dtype);

}  // namespace ferry
