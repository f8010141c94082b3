#pragma once

#include <string>

#include "core/dtype.h"
#include "core/text.h"

namespace ferry::cli {

inline absl::StatusOr<DType> ParseDType(const std::string& name) {
  for (const DType dtype : AllDTypes()) {
    if (NameOf(dtype) == name) return dtype;
  }
  return InvalidArgument("%s is not a dtype; write it like bfloat16 or float32", Quote(name));
}

}  // namespace ferry::cli
