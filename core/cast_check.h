#pragma once

#include "core/dtype.h"
#include "core/shape.h"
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

// For a copy that may cast and broadcast.
inline absl::Status CheckMove(const TensorView& source, const TensorView& destination) {
  FERRY_RETURN_IF_ERROR(CheckCast(source.dtype, destination.dtype));
  if (BroadcastsTo(source.shape, destination.shape)) return absl::OkStatus();
  return InvalidArgument(
      "cannot move %s into %s; from the right, each of the source's sizes must be 1 or the "
      "destination's",
      FormatTensor(source.dtype, source.shape), FormatTensor(destination.dtype, destination.shape));
}

}  // namespace ferry
