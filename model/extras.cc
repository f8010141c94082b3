#include "model/extras.h"

#include <set>

#include "absl/strings/match.h"
#include "model/names.h"

namespace ferry {
namespace {

std::string FirstPart(const std::string& name) { return name.substr(0, name.find('.')); }

// Whether `name` lies in one of the family's modules, under any prefix. An adapter does, and would
// have to be cut and renamed with the module that it adapts.
bool IsInKnownModule(const std::string& name, const Family& family) {
  const auto before = [&](Role role, const char* mark) {
    const std::string& pattern = family.modules.at(role);
    return pattern.substr(0, pattern.find(mark));
  };
  const std::string layers = before(Role::kAttentionNorm, "{layer}");  // "model.layers."
  const std::string embedding = before(Role::kEmbedding, "{kind}");
  const std::string unprefixed = FirstPart(layers) + "." + name;
  return absl::StrContains(name, layers) || absl::StrContains(name, embedding) ||
         unprefixed.starts_with(layers) || unprefixed.starts_with(embedding) ||
         absl::StrContains(name, before(Role::kHead, "{kind}")) ||
         name.starts_with("decoder.layers.");  // Megatron's.
}

}  // namespace

absl::Status CheckExtrasFit(const Model& model, const Preset& preset) {
  if (preset.keeps_modules) return absl::OkStatus();
  std::set<std::string> heads;
  for (const TensorSpec& extra : model.extras()) {
    if (extra.shape.size() == 2 && extra.shape[1] == model.config.hidden) {
      heads.insert(FirstPart(extra.name));
    }
  }
  std::vector<std::string> homeless;
  for (const TensorSpec& extra : model.extras()) {
    if (!heads.contains(FirstPart(extra.name)) ||
        IsInKnownModule(extra.name, *model.config.family)) {
      homeless.push_back(extra.name);
    }
  }
  if (homeless.empty()) return absl::OkStatus();
  return InvalidArgument(
      "it has a place only for heads and for the parameters of a %s model, so %s would be lost; "
      "hf, zero3, and fsdp2 without tp keep any tensor",
      model.config.family->model_type, ListNames(homeless));
}

void AddExtras(const Model& model, const Preset& preset, int rank, RankBuilder& builder) {
  for (int tensor = model.first_extra; tensor < std::ssize(model.tensors); ++tensor) {
    if (preset.cut_extra && IsParameter(model.tensors[tensor])) {
      preset.cut_extra(rank, tensor, builder);
    } else {
      builder.AddBox(tensor, Box::Whole(model.tensors[tensor].shape));
    }
  }
}

}  // namespace ferry
