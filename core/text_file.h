#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace ferry {

// Up to `max_bytes` of a file that should be ASCII, as any editor may have saved it: UTF-8 or
// UTF-16 with a byte order mark, and with any line ends, which become "\n". It may be a pipe.
absl::StatusOr<std::string> ReadAsciiFile(const std::string& path, int64_t max_bytes);

}  // namespace ferry
