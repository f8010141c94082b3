#pragma once

#include "core/dtype.h"
#include "core/status.h"

namespace ferry {

// Refuses a cast to or from an opaque dtype, which can be copied but not converted.
inline absl::Status CheckCast(DType from, DType to) {
  if (from == to || (!IsOpaque(from) && !IsOpaque(to))) return absl::OkStatus();
  return InvalidArgument(
      "cannot cast %s to %s, since %s is only moved as it is; give both sides one dtype, or view "
      "it as uint8",
      NameOf(from), NameOf(to), NameOf(IsOpaque(from) ? from : to));
}

}  // namespace ferry
