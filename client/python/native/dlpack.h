#pragma once

#include <nanobind/ndarray.h>

#include "core/array.h"

namespace ferry::python {

// The array in an unconsumed "dltensor" capsule. The array does not own its memory. Borrowing is
// faster than consuming the capsule, which matters for a large state dict.
absl::StatusOr<Array> BorrowArray(const nanobind::capsule& capsule);

}  // namespace ferry::python
