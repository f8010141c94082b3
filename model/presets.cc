#include "model/presets.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/limits.h"
#include "core/text.h"
#include "model/block_scales.h"
#include "model/extras.h"
#include "model/preset.h"

namespace ferry {
namespace {

struct Entry {
  std::string name;
  std::vector<std::string> options;
  absl::StatusOr<Preset> (*make)(const Model&, const LayoutSpec&);
};

const std::vector<Entry>& Entries() {
  static const auto* const kEntries = new std::vector<Entry>{
      {"hf", {}, HfPreset},
      {"fsdp2", {"dp", "tp"}, Fsdp2Preset},
      {"zero3", {"dp"}, Zero3Preset},
      {"megatron", {"tp", "pp", "ep", "dp", "etp", "layers", "vocab_multiple"}, MegatronPreset},
      {"vllm", {"tp", "pp", "ep", "layers"}, VllmPreset}};
  return *kEntries;
}

absl::Status CheckOption(const Entry& entry, const std::string& option, int value) {
  if (std::ranges::count(entry.options, option) == 0) {
    return InvalidArgument("it has no option %s; it takes %s", Quote(option),
                           entry.options.empty() ? "none" : absl::StrJoin(entry.options, ", "));
  }
  if (value >= 1 && value <= kMaxRanks) return absl::OkStatus();
  return InvalidArgument("%s is %d; give 1 to %d", option, value, kMaxRanks);
}

absl::StatusOr<Layout> Expand(const Entry& entry, const Model& model, const LayoutSpec& spec) {
  for (const auto& [option, value] : spec.options) {
    FERRY_RETURN_IF_ERROR(CheckOption(entry, option, value));
  }
  if (!spec.layers.empty()) FERRY_RETURN_IF_ERROR(CheckOption(entry, "layers", 1));
  FERRY_ASSIGN_OR_RETURN(const Preset preset, entry.make(model, spec));
  FERRY_RETURN_IF_ERROR(CheckLayoutSize(preset.rank_count, 0));
  FERRY_RETURN_IF_ERROR(CheckExtrasFit(model, preset));
  Layout layout = {model.tensors};
  int64_t piece_count = 0;
  for (int rank = 0; rank < preset.rank_count; ++rank) {
    RankBuilder builder(model, rank == 0 ? 0 : layout.ranks.back().pieces.size());
    preset.fill(rank, builder);
    AddExtras(model, preset, rank, builder);
    FERRY_ASSIGN_OR_RETURN(layout.ranks.emplace_back(), std::move(builder).Finish());
    piece_count += std::ssize(layout.ranks.back().pieces);
    FERRY_RETURN_IF_ERROR(CheckLayoutSize(0, piece_count));
  }
  if (model.scales.empty() && model.extras().empty()) return layout;
  FERRY_RETURN_IF_ERROR(AddBlockScales(model, layout));
  FERRY_RETURN_IF_ERROR(CheckLayout(layout));  // Finds name clashes, and fused scales that differ.
  return layout;
}

}  // namespace

absl::StatusOr<Layout> MakeLayout(const Model& model, const LayoutSpec& spec) {
  if (!spec.file.empty()) {
    return InvalidArgument("%s is a layout file, where only a preset will do; reshard to hf first",
                           Quote(spec.file));
  }
  const auto entry = std::ranges::find(Entries(), spec.preset, &Entry::name);
  if (entry == Entries().end()) {
    std::vector<std::string> names;
    for (const Entry& known : Entries()) names.push_back(known.name);
    return InvalidArgument(
        "%s is not a layout; choose from %s, with any degrees as in vllm:tp=2, or give a layout's "
        ".json file",
        Quote(spec.preset), absl::StrJoin(names, ", "));
  }
  absl::StatusOr<Layout> layout = Expand(*entry, model, spec);
  FERRY_RETURN_IF_ERROR(Annotate(layout.status(), "the layout " + Quote(spec.ToString())));
  return layout;
}

absl::StatusOr<Layout> MakeLayout(const std::string& config_path, absl::string_view spec) {
  FERRY_ASSIGN_OR_RETURN(const LayoutSpec parsed, LayoutSpec::Parse(spec));
  FERRY_ASSIGN_OR_RETURN(ModelConfig config, ReadModelConfig(config_path));
  FERRY_ASSIGN_OR_RETURN(const Model model, Model::AsConfigured(std::move(config), std::nullopt));
  return MakeLayout(model, parsed);
}

int AssignNodes(Layout& layout, int ranks_per_node, int first_node) {
  for (int i = 0; RankLayout & rank : layout.ranks) rank.node = first_node + i++ / ranks_per_node;
  return layout.ranks.empty() ? first_node : layout.ranks.back().node + 1;
}

}  // namespace ferry
