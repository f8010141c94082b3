#include "server/weights/spec/whole_model.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "core/name_patterns.h"
#include "core/version_files.h"
#include "core/weight_names.h"
#include "server/weights/spec/expert_names.h"

namespace ferry::server {
namespace {

// Frameworks compute rotary frequencies and attention masks anew.
bool IsNoWeight(const TensorSpec& tensor) {
  return ElementCount(tensor.shape) == 0 || IsFrameworkState(tensor.name) ||
         FileInTensor(tensor.name) || absl::EndsWith(tensor.name, "rotary_emb.inv_freq") ||
         absl::EndsWith(tensor.name, ".attn.masked_bias") ||
         (absl::EndsWith(tensor.name, ".attn.bias") && tensor.shape.size() == 4);
}

}  // namespace

absl::Status CheckWholeModel(const std::vector<TensorSpec>& own, const v1::Want& want,
                             const VersionLayout& version) {
  const std::vector<TensorSpec>& tensors = version.layout.tensors;
  std::vector<bool> is_taken(tensors.size());  // By the first of the tied.
  const auto take = [&](int tensor) {
    is_taken[version.tied_to[tensor]] = true;
    if (!MayBeCodes(tensors[tensor].dtype)) return;
    for (const std::string& name : ScaleNamesOf(tensors[tensor].name)) {
      const auto scales = version.tensor_of_name.find(name);
      if (scales != version.tensor_of_name.end()) is_taken[version.tied_to[scales->second]] = true;
    }
  };
  const auto take_named = [&](const std::string& name, int64_t expert_count) {
    const auto found = version.tensor_of_name.find(name);
    if (found != version.tensor_of_name.end()) return take(found->second);
    for (const int tensor : TensorsInOtherForm(name, expert_count, version)) take(tensor);
  };
  for (const TensorSpec& tensor : own) {
    take_named(tensor.name, tensor.shape.empty() ? 0 : tensor.shape[0]);
  }
  // The rank that has a stack checks how many experts there are.
  const absl::flat_hash_set<std::string> others(want.other_ranks_tensors().begin(),
                                                want.other_ranks_tensors().end());
  for (const std::string& name : others) take_named(name, kMaxElements);

  std::vector<absl::string_view> rest;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (is_taken[version.tied_to[i]] || IsNoWeight(tensors[i])) continue;
    if (!MatchesAny(want.ignore(), tensors[i].name)) rest.emplace_back(tensors[i].name);
  }
  if (rest.empty()) return absl::OkStatus();
  return InvalidArgument(
      "the layout has no place for %s, which would be lost; leave such tensors out with ignore, "
      "and fetch them by their names",
      FormatNames(rest));
}

}  // namespace ferry::server
