// Values as people write and read them.
#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "core/status.h"

namespace ferry {

// "4096", "512M", "1.5GiB". K, M, G and T are powers of 1024, with or without "B" or "iB".
absl::StatusOr<int64_t> ParseSize(absl::string_view text);
std::string FormatSize(int64_t bytes);

// "500ms", "30s", "2m". Must be positive and finite.
absl::StatusOr<absl::Duration> ParseTime(absl::string_view text);

// "rank 3" or "ranks 0-2, 5", from ascending ranks. A long list is cut short.
std::string FormatRanks(absl::Span<const int> ranks);

// Someone else's text in single quotes, as one line of valid UTF-8 that is safe to log.
std::string Quote(absl::string_view text);

// `text` as valid UTF-8 with no control characters, cut to about `max_bytes`.
std::string Printable(absl::string_view text, size_t max_bytes);

bool IsUtf8(absl::string_view text);

// A name is UTF-8, and within kMaxNameBytes. `what` says whose name it is.
absl::Status CheckName(absl::string_view what, absl::string_view name);

}  // namespace ferry
