#pragma once

#include <nanobind/ndarray.h>

#include "core/array.h"

namespace ferry::python {

// The array in an unused "dltensor" capsule, which must outlive it. That is quicker than taking the
// capsule over, which counts for a state dict.
absl::StatusOr<Array> BorrowArray(const nanobind::capsule& capsule);

}  // namespace ferry::python
