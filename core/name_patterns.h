// Choosing tensors by name. In a pattern, `*` stands for any text, and all else for itself.
#pragma once

#include <optional>
#include <string>

#include "core/dtype.h"
#include "core/status.h"

namespace ferry {

bool MatchesPattern(absl::string_view pattern, absl::string_view name);

template <typename Patterns>
bool MatchesAny(const Patterns& patterns, absl::string_view name) {
  for (const std::string& pattern : patterns) {
    if (MatchesPattern(pattern, name)) return true;
  }
  return false;
}

// Each name is tried against each pattern, so a list is bounded.
inline constexpr int kMaxPatterns = 1024;
absl::Status CheckPatternCount(absl::string_view what, int64_t count);

struct DTypeChoice {
  std::string pattern;
  std::optional<DType> dtype;  // Default: the tensor stays as it is.
};

// What a floating-point tensor is cast to, if anything. The last choice that matches counts, and
// then `fallback`. Biases and norms are small and suffer most from rounding, so `fallback` and the
// pattern "*" apply only to a matrix: a global tensor of two or more dimensions.
std::optional<DType> ChooseCast(absl::Span<const DTypeChoice> choices,
                                std::optional<DType> fallback, absl::string_view name,
                                bool is_matrix);

// Checks that each dtype is float32, float16 or bfloat16. `remedy` tells the user how to get FP8.
absl::Status CheckCasts(absl::Span<const DTypeChoice> choices, std::optional<DType> fallback,
                        absl::string_view remedy);

}  // namespace ferry
