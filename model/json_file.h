// JSON as Python reads it and as editors save it.
#pragma once

#include <string>

#include "core/status.h"
#include "nlohmann/json_fwd.hpp"

namespace ferry {

// A whole file of at most kMaxHeaderBytes. An error names it.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path);

// Like ReadSmallFile(), for UTF-8 text. Strips any byte order mark.
absl::StatusOr<std::string> ReadSmallText(const std::string& path);

// Takes UTF-8, with or without a byte order mark. Python's NaN and Infinity become null, and what
// lies 100 levels deep is left out.
absl::StatusOr<nlohmann::json> ParseJsonObject(absl::string_view bytes);

}  // namespace ferry
