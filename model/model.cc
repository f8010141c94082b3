#include "model/model.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "core/scale_grid.h"
#include "core/text.h"

namespace ferry {
namespace {

using enum Role;

struct Form {
  int64_t rows;
  int64_t columns;
  Split split;
  Bias bias;
};

Form FormOf(Role role, const ModelConfig& c) {
  const Family& family = *c.family;
  const int64_t queries = c.heads * c.head_size;
  // clang-format off
  switch (role) {
    case kEmbedding:
    case kHead: return {c.vocabulary, c.hidden, Split::kVocabulary, Bias::kNever};
    case kPositions: return {c.positions, c.hidden, Split::kNone, Bias::kNever};
    case kQuery: return {queries, c.hidden, Split::kRows, family.qkv_bias};
    case kKey:
    case kValue: return {c.kv_heads * c.head_size, c.hidden, Split::kRows, family.qkv_bias};
    case kQueryNorm:
    case kKeyNorm: return {c.head_size, 0, Split::kNone, Bias::kNever};
    case kAttentionOut: return {c.hidden, queries, Split::kColumns, family.out_bias};
    case kGate:
    case kUp: return {c.intermediate, c.hidden, Split::kRows, family.mlp_bias};
    case kDown: return {c.hidden, c.intermediate, Split::kColumns, family.mlp_bias};
    case kRouter: return {c.experts, c.hidden, Split::kNone, Bias::kNever};
    case kExpertGate:
    case kExpertUp: return {c.expert_intermediate, c.hidden, Split::kRows, Bias::kNever};
    case kExpertDown: return {c.hidden, c.expert_intermediate, Split::kColumns, Bias::kNever};
    case kAttentionNorm:
    case kMlpNorm:
    case kFinalNorm: break;
  }
  // clang-format on
  return {c.hidden, 0, Split::kNone, family.norm_bias};
}

bool IsWithin(Role role, Role first, Role last) { return role >= first && role <= last; }

class ModelBuilder {
 public:
  explicit ModelBuilder(Model& model) : model_(model), config_(model.config) {}

  // Adds those of the roles from `first` to `last` that the family has.
  void Add(Role first, Role last, int layer = -1) {
    for (const auto& [role, pattern] : config_.family->modules) {
      if (!IsWithin(role, first, last)) continue;
      const Form form = FormOf(role, config_);
      Place({.role = role,
             .layer = layer,
             .split = form.split,
             .experts = IsWithin(role, kExpertGate, kExpertDown) ? config_.experts : 0,
             .rows = form.rows,
             .columns = form.columns,
             .transposed = config_.family->transposed && layer >= 0 && form.columns > 0});
      const bool configured = role < kMlpNorm ? config_.attention_bias : config_.mlp_bias;
      if (form.bias == Bias::kAlways || (form.bias == Bias::kConfigured && configured)) {
        Place({.role = role,
               .is_bias = true,
               .layer = layer,
               .split = form.split == Split::kRows ? Split::kRows : Split::kNone,
               .rows = form.rows});
      }
    }
  }

 private:
  void Place(Parameter parameter) {
    if (parameter.role == kHead && config_.tied) {
      parameter.tensor = model_.parameters[0].tensor;
      return model_.parameters.push_back(parameter);
    }
    const std::string name =
        parameter.NameIn(config_.family->modules.at(parameter.role), parameter.layer);
    const auto [entry, is_new] = tensors_.try_emplace(name, tensors_.size());
    parameter.tensor = entry->second;
    if (is_new) {
      Shape shape = {0};
      if (parameter.columns > 0) {
        shape.insert(parameter.transposed ? shape.begin() : shape.end(), parameter.columns);
      }
      if (parameter.experts > 0) shape.insert(shape.begin(), parameter.experts);
      model_.tensors.push_back({name, config_.dtype, shape});
    }
    Shape& shape = model_.tensors[parameter.tensor].shape;
    int64_t& rows = shape[parameter.transposed || parameter.experts > 0 ? 1 : 0];
    parameter.first_row = std::exchange(rows, rows + parameter.rows);
    model_.parameters.push_back(parameter);
  }

  Model& model_;
  const ModelConfig& config_;
  absl::flat_hash_map<std::string, int> tensors_;
};

}  // namespace

bool IsParameter(const TensorSpec& tensor) {
  return !tensor.shape.empty() &&
         (tensor.name.ends_with(".weight") || tensor.name.ends_with(".bias"));
}

std::string Parameter::NameIn(const std::string& pattern, int64_t layer_number,
                              int64_t expert) const {
  return absl::StrReplaceAll(pattern, {{"{layer}", absl::StrCat(layer_number)},
                                       {"{expert}", absl::StrCat(expert)},
                                       {"{kind}", is_bias ? "bias" : "weight"}});
}

absl::StatusOr<Model> Model::Of(ModelConfig config) {
  Model model = {std::move(config)};
  ModelBuilder builder(model);
  builder.Add(kEmbedding, kPositions);
  for (int layer = 0; layer < model.config.layers; ++layer) {
    builder.Add(kAttentionNorm, kMlpNorm, layer);
    model.config.has_experts[layer] ? builder.Add(kRouter, kExpertDown, layer)
                                    : builder.Add(kGate, kDown, layer);
  }
  builder.Add(kFinalNorm, model.config.has_head || model.config.tied ? kHead : kFinalNorm);
  model.first_extra = static_cast<int>(model.tensors.size());
  for (const TensorSpec& tensor : model.tensors) {
    FERRY_RETURN_IF_ERROR(Annotate(CheckShape(tensor.shape), Quote(tensor.name)));
  }
  return model;
}

absl::StatusOr<Model> Model::AsConfigured(ModelConfig config, std::optional<DType> dtype) {
  if (dtype) {
    config.dtype = *dtype;
    config.fp8.reset();
  }
  FERRY_ASSIGN_OR_RETURN(Model model, Of(std::move(config)));
  const ModelConfig& own = model.config;
  if (own.labels > 0) model.tensors.push_back({kScoreName, own.dtype, {own.labels, own.hidden}});
  for (const Parameter& parameter : model.parameters) {
    TensorSpec& tensor = model.tensors[parameter.tensor];
    const bool is_linear = parameter.layer >= 0 && parameter.columns > 0;
    if (own.fp8 && is_linear && parameter.role != kRouter && !own.fp8->Skips(tensor.name)) {
      tensor.dtype = DType::kFloat8E4M3FN;
    }
  }
  return model;
}

bool Model::HasFp8() const { return std::ranges::any_of(tensors, IsFloat8, &TensorSpec::dtype); }

BlockSize Model::block() const {
  return config.fp8 && config.fp8->block ? *config.fp8->block : BlockSize{kFp8Block, kFp8Block};
}

const std::string& Model::PatternOf(Role role, const Naming& naming) const {
  return (naming.contains(role) ? naming : config.family->modules).at(role);
}

}  // namespace ferry
