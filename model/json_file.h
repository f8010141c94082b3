// JSON as Python reads it and as editors save it.
#pragma once

#include <string>

#include "core/status.h"
#include "nlohmann/json_fwd.hpp"

namespace ferry {

// A whole file of at most kMaxHeaderBytes. An error names it.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path);

// JSON text with no byte order mark, in UTF-8 even if it was UTF-16.
std::string AsUtf8Json(absl::string_view bytes);

// Takes what AsUtf8Json() does. Python's NaN and Infinity become null, and what lies 100 levels
// deep is left out.
absl::StatusOr<nlohmann::json> ParseJsonObject(absl::string_view bytes);

}  // namespace ferry
