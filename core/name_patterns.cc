#include "core/name_patterns.h"

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/text.h"

namespace ferry {

bool MatchesPattern(absl::string_view pattern, absl::string_view name) {
  size_t star = pattern.find('*');
  if (star == absl::string_view::npos) return pattern == name;
  if (!absl::ConsumePrefix(&name, pattern.substr(0, star))) return false;
  while (true) {
    pattern.remove_prefix(star + 1);
    star = pattern.find('*');
    if (star == absl::string_view::npos) return absl::EndsWith(name, pattern);
    // The earliest match leaves the most for the rest.
    const size_t found = name.find(pattern.substr(0, star));
    if (found == absl::string_view::npos) return false;
    name.remove_prefix(found + star);
  }
}

absl::Status CheckPatternCount(absl::string_view what, int64_t count) {
  if (count <= kMaxPatterns) return absl::OkStatus();
  return InvalidArgument("%s has %d patterns, and the limit is %d; let * stand for what varies",
                         what, count, kMaxPatterns);
}

std::optional<DType> ChooseCast(absl::Span<const DTypeChoice> choices,
                                std::optional<DType> fallback, absl::string_view name,
                                bool is_matrix) {
  for (auto choice = choices.rbegin(); choice != choices.rend(); ++choice) {
    if (choice->pattern == "*" ? is_matrix : MatchesPattern(choice->pattern, name)) {
      return choice->dtype;
    }
  }
  return is_matrix ? fallback : std::nullopt;
}

absl::Status CheckCasts(absl::Span<const DTypeChoice> choices, std::optional<DType> fallback,
                        absl::string_view remedy) {
  const auto check = [&](std::optional<DType> dtype) {
    if (!dtype || IsModelFloat(*dtype)) return absl::OkStatus();
    return InvalidArgument("the dtype is %s; give float32, float16 or bfloat16, %s", NameOf(*dtype),
                           remedy);
  };
  FERRY_RETURN_IF_ERROR(CheckPatternCount("dtype", std::ssize(choices)));
  for (const DTypeChoice& choice : choices) {
    FERRY_RETURN_IF_ERROR(CheckName("pattern", choice.pattern));
    FERRY_RETURN_IF_ERROR(check(choice.dtype));
  }
  return check(fallback);
}

}  // namespace ferry
