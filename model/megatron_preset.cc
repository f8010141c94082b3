// Megatron Core's GPTModel, with Transformer Engine's layers and grouped experts.
#include <array>
#include <numeric>

#include "model/degrees.h"
#include "model/preset.h"

namespace ferry {
namespace {

using enum Role;

const std::string& PatternOf(const Parameter& parameter, const ModelConfig& config) {
  static const auto* const kLayer = new std::string("decoder.layers.{layer}.");
  static const auto* const kSparseMlpNorm = new std::string(*kLayer + "pre_mlp_layernorm.{kind}");
  static const auto* const kNames =
      new Naming{{kEmbedding, "embedding.word_embeddings.{kind}"},
                 {kPositions, "embedding.position_embeddings.{kind}"},
                 {kAttentionNorm, *kLayer + "self_attention.linear_qkv.layer_norm_{kind}"},
                 {kQuery, *kLayer + "self_attention.linear_qkv.{kind}"},
                 {kKey, *kLayer + "self_attention.linear_qkv.{kind}"},
                 {kValue, *kLayer + "self_attention.linear_qkv.{kind}"},
                 {kQueryNorm, *kLayer + "self_attention.q_layernorm.{kind}"},
                 {kKeyNorm, *kLayer + "self_attention.k_layernorm.{kind}"},
                 {kAttentionOut, *kLayer + "self_attention.linear_proj.{kind}"},
                 {kMlpNorm, *kLayer + "mlp.linear_fc1.layer_norm_{kind}"},
                 {kGate, *kLayer + "mlp.linear_fc1.{kind}"},
                 {kUp, *kLayer + "mlp.linear_fc1.{kind}"},
                 {kDown, *kLayer + "mlp.linear_fc2.{kind}"},
                 {kRouter, *kLayer + "mlp.router.{kind}"},
                 {kExpertGate, *kLayer + "mlp.experts.linear_fc1.{kind}{expert}"},
                 {kExpertUp, *kLayer + "mlp.experts.linear_fc1.{kind}{expert}"},
                 {kExpertDown, *kLayer + "mlp.experts.linear_fc2.{kind}{expert}"},
                 {kFinalNorm, "decoder.final_layernorm.{kind}"},
                 {kHead, "output_layer.{kind}"}};
  const bool is_apart = parameter.role == kMlpNorm && config.has_experts[parameter.layer];
  return is_apart ? *kSparseMlpNorm : kNames->at(parameter.role);
}

int64_t QkvRows(const ModelConfig& config) {
  return (config.heads + 2 * config.kv_heads) * config.head_size;
}

// Ranks count by tp, then by dp, and then by pp. Experts count a stage's ranks anew: by etp, and
// then by ep.
struct Megatron {
  bool IsOnStage(const Parameter& parameter, int stage) const {
    if (parameter.layer >= 0) {
      return parameter.layer >= stages[stage].start && parameter.layer < stages[stage].end;
    }
    if (parameter.role == kHead && model.config.tied && stages.size() == 1) return false;
    return stage == (parameter.role < kFinalNorm ? 0 : std::ssize(stages) - 1);
  }

  // Each KV head's rows follow those of its query heads. They are cut equally, even through a head.
  void AppendQkv(const Parameter& query, int64_t layer, int tp_rank, RankBuilder& builder) const {
    const ModelConfig& config = model.config;
    const auto sibling = [&](Role role) {
      const Parameter* next = &query;
      while (next->role != role || next->is_bias != query.is_bias) ++next;
      return next;
    };
    const std::array parts = {&query, sibling(kKey), sibling(kValue)};
    const std::string name = query.NameIn(PatternOf(query, config), layer);
    const Interval own = Chunk(QkvRows(config), tp, tp_rank);
    const int64_t group_rows = QkvRows(config) / config.kv_heads;
    for (int64_t group = own.start / group_rows; group * group_rows < own.end; ++group) {
      int64_t first = group * group_rows;
      for (const Parameter* part : parts) {
        const int64_t rows = part->rows / config.kv_heads;
        const Interval kept = Clip({own.start - first, own.end - first}, rows);
        first += rows;
        if (kept.start == kept.end) continue;
        Slice slice = Slice::Whole(*part);
        slice.rows = {group * rows + kept.start, group * rows + kept.end};
        builder.AppendTo(name, *part, slice);
      }
    }
  }

  void operator()(int rank, RankBuilder& builder) const {
    const int stage = rank / (tp * dp);
    const int in_stage = rank % (tp * dp);
    for (const Parameter& parameter : model.parameters) {
      if (!IsOnStage(parameter, stage) || parameter.role == kKey || parameter.role == kValue) {
        continue;
      }
      const std::string& pattern = PatternOf(parameter, model.config);
      const int64_t layer = parameter.layer - stages[stage].start;
      if (parameter.split == Split::kVocabulary) {
        builder.AppendPadded(pattern, parameter, padded_vocabulary, tp, rank % tp);
      } else if (parameter.role == kQuery) {
        AppendQkv(parameter, layer, rank % tp, builder);
      } else if (parameter.experts > 0) {
        Slice slice = Slice::Share(parameter, etp, in_stage % etp);
        slice.experts = Chunk(parameter.experts, ep, in_stage / etp % ep);
        builder.Append(pattern, layer, parameter, slice);
      } else {
        builder.Append(pattern, layer, parameter, Slice::Share(parameter, tp, rank % tp));
      }
    }
  }

  const Model& model;
  int tp;
  int dp;
  int ep;
  int etp;
  int64_t padded_vocabulary;
  std::vector<Interval> stages;
};

absl::Status CheckDegrees(const ModelConfig& config, const LayoutSpec& spec) {
  const auto unless_splits_experts = [&](int64_t degree) {
    return UnlessDivides(degree, config.expert_intermediate, "features of an expert");
  };
  const auto unless_has_experts = [&](int64_t degree) {
    return degree == 1 || config.experts > 0 ? "" : "needs experts, and this model has none";
  };
  FERRY_RETURN_IF_ERROR(CheckDegree("tp", spec.Get("tp"), config.heads, [&](int64_t degree) {
    return FirstReason({UnlessSplitsLayers(degree, config),
                        UnlessDivides(degree, QkvRows(config), "rows of the fused QKV"),
                        spec.options.contains("etp") ? "" : unless_splits_experts(degree)});
  }));
  FERRY_RETURN_IF_ERROR(CheckDegree("ep", spec.Get("ep"), config.experts + 1, [&](int64_t degree) {
    return FirstReason(
        {unless_has_experts(degree), UnlessDivides(degree, config.experts, "experts")});
  }));
  return CheckDegree("etp", spec.Get("etp"), config.heads, [&](int64_t degree) {
    return FirstReason({unless_has_experts(degree), unless_splits_experts(degree)});
  });
}

}  // namespace

absl::StatusOr<Preset> MegatronPreset(const Model& model, const LayoutSpec& spec) {
  const ModelConfig& config = model.config;
  FERRY_RETURN_IF_ERROR(CheckDegrees(config, spec));
  const int tp = spec.Get("tp");
  const int ep = spec.Get("ep");
  const int etp = spec.Get("etp", tp);
  const int64_t least_dp = std::lcm(int64_t{ep} * etp, tp) / tp;
  const int dp = spec.Get("dp", static_cast<int>(std::min<int64_t>(least_dp, INT32_MAX)));
  if (dp % least_dp != 0) {
    return InvalidArgument(
        "ep=%d times etp=%d does not divide a stage's %d ranks; dp can be a multiple of %d", ep,
        etp, int64_t{tp} * dp, least_dp);
  }

  const int pp = spec.Get("pp", std::max(1, static_cast<int>(spec.layers.size())));
  std::vector<int> counts = spec.layers;
  if (counts.empty()) {
    FERRY_RETURN_IF_ERROR(CheckDegree("pp", pp, config.layers, [&](int64_t degree) {
      return UnlessDivides(degree, config.layers, "layers, and the option layers is not given");
    }));
    counts.assign(pp, static_cast<int>(config.layers / pp));
  }
  FERRY_ASSIGN_OR_RETURN(std::vector<Interval> stages, StagesOf(counts, pp, config));
  const int64_t multiple = int64_t{spec.Get("vocab_multiple", 128)} * tp;
  return Preset{int64_t{tp} * dp * pp,
                Megatron{model, tp, dp, ep, etp, DivideUp(config.vocabulary, multiple) * multiple,
                         std::move(stages)}};
}

}  // namespace ferry
