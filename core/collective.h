#pragma once

#include <string>

#include "core/shape.h"

namespace ferry {

// Everything about one collective call on which all ranks must agree.
struct Collective {
  enum class Kind { kBarrier, kAllGather };

  bool operator==(const Collective&) const = default;

  // Of each rank's input.
  int64_t bytes() const { return ElementCount(shape) * SizeOf(dtype); }

  std::string ToString() const {
    return kind == Kind::kBarrier ? "barrier()" : "all_gather(" + FormatTensor(dtype, shape) + ")";
  }

  Kind kind = Kind::kBarrier;
  DType dtype = DType::kUInt8;
  Shape shape = {0};
};

}  // namespace ferry
