#include "model/degrees.h"

#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace ferry {
namespace {

// "1", "1, 2 or 4", or "1 to 30".
std::string FormatChoices(std::vector<int64_t> choices) {
  const int64_t last = choices.back();
  if (choices.size() == 1) return absl::StrCat("only ", last);
  if (choices.size() > 3 && last - choices[0] + 1 == std::ssize(choices)) {
    return absl::StrCat(choices[0], " to ", last);
  }
  constexpr size_t kMostShown = 16;
  const bool is_cut = choices.size() > kMostShown + 1;
  choices.resize(std::min(choices.size() - 1, kMostShown));
  return absl::StrCat(absl::StrJoin(choices, ", "), is_cut ? " and more, up to " : " or ", last);
}

}  // namespace

std::string UnlessDivides(int64_t degree, int64_t size, absl::string_view what) {
  return size % degree == 0 ? "" : absl::StrCat("does not divide the ", size, " ", what);
}

std::string FirstReason(std::initializer_list<std::string> reasons) {
  const auto* found = std::ranges::find_if_not(reasons, &std::string::empty);
  return found == reasons.end() ? "" : *found;
}

std::string UnlessSplitsLayers(int64_t tp, const ModelConfig& config) {
  const bool nests = tp % config.kv_heads == 0 || config.kv_heads % tp == 0;
  return FirstReason(
      {UnlessDivides(tp, config.heads, "attention heads"),
       nests ? "" : absl::StrCat("is no divisor or multiple of the ", config.kv_heads, " KV heads"),
       UnlessDivides(tp, config.intermediate, "features of an MLP")});
}

absl::Status CheckDegree(absl::string_view axis, int64_t degree, int64_t largest,
                         absl::FunctionRef<std::string(int64_t degree)> reason) {
  const std::string why = reason(degree);
  if (why.empty()) return absl::OkStatus();
  std::vector<int64_t> choices;
  for (int64_t other = 1; other <= largest; ++other) {
    if (reason(other).empty()) choices.push_back(other);
  }
  return InvalidArgument("%s=%d %s; %s", axis, degree, why,
                         choices.empty() ? "change the other degrees"
                                         : absl::StrCat(axis, " can be ", FormatChoices(choices)));
}

absl::StatusOr<std::vector<Interval>> StagesOf(const std::vector<int>& counts, int pp,
                                               const ModelConfig& config) {
  if (std::ssize(counts) != pp || std::ranges::min(counts) < 0 ||
      std::accumulate(counts.begin(), counts.end(), int64_t{0}) != config.layers) {
    return InvalidArgument("layers must have a count for each of pp=%d stages, that add up to %d",
                           pp, config.layers);
  }
  std::vector<Interval> stages;
  for (int64_t first = 0; const int count : counts) {
    stages.push_back({first, first + count});
    first += count;
  }
  return stages;
}

}  // namespace ferry
