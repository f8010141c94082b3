#include "absl/strings/str_cat.h"
#include "model/degrees.h"
#include "model/preset.h"

namespace ferry {
namespace {

using enum Role;

int64_t PaddedVocabulary(const ModelConfig& config) { return DivideUp(config.vocabulary, 64) * 64; }

// Ranks count by tp, then by pp, and then by the dp that makes up ep.
struct Vllm {
  // The first ranks take the remainder.
  Interval ExpertsOf(int64_t ep_rank) const {
    const auto first = [&](int64_t rank) {
      return rank * (model.config.experts / ep) + std::min(rank, model.config.experts % ep);
    };
    return {first(ep_rank), first(ep_rank + 1)};
  }

  bool IsOnStage(const Parameter& parameter, int stage) const {
    if (parameter.layer >= 0) {
      return parameter.layer >= stages[stage].start && parameter.layer < stages[stage].end;
    }
    const bool tied = model.config.tied;
    if (parameter.role == kHead && tied) return false;
    if (model.config.family->vllm_repeats_ends) return true;
    const bool is_last = stage + 1 == std::ssize(stages);
    return parameter.role < kFinalNorm ? stage == 0 || (tied && is_last) : is_last;
  }

  Slice SliceOf(const Parameter& parameter, int tp_rank, int ep_rank) const {
    if (parameter.experts > 0 && ep > 1) {
      Slice slice = Slice::Whole(parameter);
      slice.experts = ExpertsOf(ep_rank);
      return slice;
    }
    // With more ranks than KV heads, neighbours have the same one.
    const bool is_kv = parameter.role == kKey || parameter.role == kValue;
    const int copies = is_kv ? std::max(1, tp / static_cast<int>(model.config.kv_heads)) : 1;
    return Slice::Share(parameter, tp / copies, tp_rank / copies);
  }

  void operator()(int rank, RankBuilder& builder) const {
    const int pp = static_cast<int>(stages.size());
    const int tp_rank = rank % tp;
    const int ep_rank = rank / tp / pp * tp + tp_rank;
    for (const Parameter& parameter : model.parameters) {
      if (!IsOnStage(parameter, rank / tp % pp)) continue;
      const std::string& pattern = model.PatternOf(parameter.role, model.config.family->in_vllm);
      if (parameter.split == Split::kVocabulary) {
        builder.AppendPadded(pattern, parameter, PaddedVocabulary(model.config), tp, tp_rank);
      } else {
        builder.Append(pattern, parameter.layer, parameter, SliceOf(parameter, tp_rank, ep_rank));
      }
    }
  }

  const Model& model;
  int tp;
  int ep;
  std::vector<Interval> stages;
};

// Spare layers go to the last stage but one, and then backwards.
absl::StatusOr<std::vector<int>> DefaultLayerCounts(int pp, int64_t layers) {
  FERRY_RETURN_IF_ERROR(CheckDegree("pp", pp, layers, [&](int64_t degree) {
    return degree <= layers ? "" : absl::StrCat("is more than the ", layers, " layers");
  }));
  std::vector<int> counts(pp, static_cast<int>(layers / pp));
  for (int spare = 0; spare < layers % pp; ++spare) ++counts[pp - 2 - spare];
  return counts;
}

}  // namespace

absl::StatusOr<Preset> VllmPreset(const Model& model, const LayoutSpec& spec) {
  const ModelConfig& config = model.config;
  const int tp = spec.Get("tp");
  const int ep = spec.Get("ep");
  const int pp = spec.Get("pp", std::max(1, static_cast<int>(spec.layers.size())));
  FERRY_RETURN_IF_ERROR(CheckDegree("tp", tp, config.heads, [&](int64_t degree) {
    return FirstReason(
        {UnlessSplitsLayers(degree, config),
         ep > 1 ? "" : UnlessDivides(degree, config.expert_intermediate, "features of an expert"),
         UnlessDivides(degree, PaddedVocabulary(config), "rows of the padded vocabulary")});
  }));
  FERRY_RETURN_IF_ERROR(CheckDegree("ep", ep, config.experts + 1, [&](int64_t degree) {
    if (degree == 1) return std::string();
    if (degree > config.experts)
      return absl::StrCat("is more than the ", config.experts, " experts");
    return degree % tp == 0 ? "" : absl::StrCat("is no multiple of tp=", tp, ", as vLLM's ep is");
  }));
  std::vector<int> counts = spec.layers;
  if (counts.empty()) {
    FERRY_ASSIGN_OR_RETURN(counts, DefaultLayerCounts(pp, config.layers));
  }
  FERRY_ASSIGN_OR_RETURN(std::vector<Interval> stages, StagesOf(counts, pp, config));
  return Preset{int64_t{std::max(tp, ep)} * pp, Vllm{model, tp, ep, std::move(stages)}};
}

}  // namespace ferry
