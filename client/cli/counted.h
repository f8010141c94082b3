#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"

namespace ferry::cli {

// "1 node" or "2 nodes". Give `plural` if it is not `singular` and an s.
inline std::string Counted(int64_t count, const char* singular, const char* plural = nullptr) {
  if (count != 1 && plural != nullptr) return absl::StrCat(count, " ", plural);
  return absl::StrCat(count, " ", singular, count == 1 ? "" : "s");
}

}  // namespace ferry::cli
