#include "core/weight_names.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/text.h"

namespace ferry {
namespace {

bool IsAttentionScaleName(absl::string_view part) {
  return part == "q_scale" || part == "k_scale" || part == "v_scale" || part == "prob_scale";
}

int64_t SharedEnds(absl::string_view a, absl::string_view b) {
  const int64_t head = std::ranges::mismatch(a, b).in1 - a.begin();
  const int64_t tail = std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first - a.rbegin();
  return std::min<int64_t>({head + tail, std::ssize(a), std::ssize(b)});
}

}  // namespace

absl::string_view LastPartOf(absl::string_view name) { return name.substr(name.rfind('.') + 1); }

bool MayBeCodes(DType dtype) { return SizeOf(dtype) == 1 && dtype != DType::kBool; }

std::array<std::string, 3> ScaleNamesOf(absl::string_view weight) {
  return {absl::StrCat(weight, "_scale_inv"), absl::StrCat(weight, "_scale"),
          LastPartOf(weight) == "weight"
              ? absl::StrCat(absl::StripSuffix(weight, "weight"), "scale")
              : ""};
}

bool IsScales(absl::string_view name, absl::FunctionRef<bool(absl::string_view)> is_codes) {
  const absl::string_view last = LastPartOf(name);
  if (last == "scale") return is_codes(absl::StrCat(absl::StripSuffix(name, last), "weight"));
  if (absl::EndsWith(last, "_scale_inv") || absl::StrContains(last, "weight_scale") ||
      absl::EndsWith(last, "input_scale")) {
    return true;
  }
  const absl::string_view weight = NameScaledBy(name);
  return !weight.empty() && is_codes(weight);
}

bool IsFrameworkState(absl::string_view name) {
  absl::string_view last = LastPartOf(name);
  return absl::ConsumePrefix(&last, "_") &&
         (absl::StartsWith(last, "extra_state") || IsAttentionScaleName(last));
}

bool IsAttentionScale(const TensorSpec& tensor) {
  absl::string_view last = LastPartOf(tensor.name);
  if (absl::ConsumePrefix(&last, "_")) return IsAttentionScaleName(last);
  // Under FP8, vLLM also has each of these scales as a parameter, until the model has loaded.
  return IsAttentionScaleName(last) && ElementCount(tensor.shape) == 1 &&
         absl::EndsWith(absl::StripSuffix(tensor.name, last), ".attn.");
}

std::string FormatNames(const std::vector<absl::string_view>& names) {
  constexpr size_t kMostShown = 6;
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), kMostShown); ++i) {
    if (i > 0) text += i + 1 == names.size() ? " and " : ", ";
    text += Quote(names[i]);
  }
  if (names.size() > kMostShown)
    absl::StrAppend(&text, " and ", names.size() - kMostShown, " more");
  return text;
}

// Scores by shared ends, which survive a typo, and by shared parts, which survive a wrapper module.
std::string MentionNearest(absl::string_view name, const std::vector<TensorSpec>& specs) {
  absl::flat_hash_map<absl::string_view, const TensorSpec*> last_seen_in;  // By part of `name`.
  for (const absl::string_view part : absl::StrSplit(name, '.')) last_seen_in[part] = nullptr;
  const TensorSpec* nearest = nullptr;
  std::pair<int64_t, int64_t> best;
  for (const TensorSpec& spec : specs) {
    int64_t shared = SharedEnds(name, spec.name);
    for (const absl::string_view part : absl::StrSplit(spec.name, '.')) {
      const auto found = last_seen_in.find(part);
      if (found == last_seen_in.end() || std::exchange(found->second, &spec) == &spec) continue;
      shared += std::ssize(part) + 1;
    }
    const std::pair<int64_t, int64_t> score(shared,
                                            -std::abs(std::ssize(name) - std::ssize(spec.name)));
    if (nearest != nullptr && score <= best) continue;
    nearest = &spec;
    best = score;
  }
  return nearest == nullptr ? "" : "; the nearest is " + Quote(nearest->name);
}

}  // namespace ferry
