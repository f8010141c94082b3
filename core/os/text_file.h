// Text as editors save it.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace ferry {

// UTF-8 text without its byte order mark, if it has one. InvalidArgument, with the cause, for any
// other encoding.
absl::StatusOr<std::string> DecodeText(absl::string_view bytes);

// Up to `max_bytes` of a file, decoded, and with any line ends turned into "\n". It may be a pipe.
absl::StatusOr<std::string> ReadAsciiFile(const std::string& path, int64_t max_bytes);

}  // namespace ferry
