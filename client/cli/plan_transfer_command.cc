#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "client/cli/commands.h"
#include "client/cli/dtype_name.h"
#include "core/text.h"
#include "model/layout_file.h"
#include "model/names.h"
#include "model/presets.h"
#include "nlohmann/json.hpp"
#include "plan/summary.h"

namespace ferry::cli {
namespace {

struct DryRun {
  std::string model_type = "any";
  DType dtype = DType::kFloat32;
  bool is_fp8 = false;
  Layout source;
  Layout target;
  PlanSummary summary;
  std::vector<std::string> left_out;  // What the model has and the plan has not, in words.
};

int64_t Whole(double bytes) { return static_cast<int64_t>(std::min(bytes, 0x1p62)); }
std::string Size(double bytes) { return FormatSize(Whole(bytes)); }

// A trainer's layout often cuts within blocks, and its plan is still worth having.
void AddScales(Model scaled, const LayoutSpec& from, const LayoutSpec& to, DryRun& run) {
  const Fp8Config fp8 = *scaled.config.fp8;
  if (!fp8.block) {
    run.left_out.emplace_back("the FP8 scales, since there is no weight_block_size");
    return;
  }
  for (int i = 0; i < std::ssize(scaled.tensors); ++i) {
    if (IsFloat8(scaled.tensors[i].dtype)) scaled.scales[i] = fp8.scale_dtype;
  }
  absl::StatusOr<Layout> source = MakeLayout(scaled, from);
  absl::StatusOr<Layout> target = source.ok() ? MakeLayout(scaled, to) : source.status();
  if (!target.ok()) {
    run.left_out.push_back(absl::StrCat("the FP8 scales, for ", target.status().message()));
    return;
  }
  run.source = *std::move(source);
  run.target = *std::move(target);
}

absl::StatusOr<ModelConfig> ReadConfig(const std::string& path, const LayoutSpec& spec) {
  if (!path.empty()) return ReadModelConfig(path);
  return InvalidArgument("the layout %s needs the model's config; give its path",
                         Quote(spec.ToString()));
}

absl::StatusOr<DryRun> BetweenPresets(const std::string& config_path, const LayoutSpec& from,
                                      const LayoutSpec& to, std::optional<DType> dtype) {
  FERRY_ASSIGN_OR_RETURN(ModelConfig config, ReadConfig(config_path, from));
  DryRun run = {.model_type = config.family->model_type, .left_out = config.unknown_parts};
  if (dtype && config.fp8) run.left_out.emplace_back("the quantization_config, for --dtype");
  FERRY_ASSIGN_OR_RETURN(const Model model, Model::AsConfigured(std::move(config), dtype));
  run.dtype = model.config.dtype;
  run.is_fp8 = model.config.fp8.has_value();
  FERRY_ASSIGN_OR_RETURN(run.source, MakeLayout(model, from));
  FERRY_ASSIGN_OR_RETURN(run.target, MakeLayout(model, to));
  if (run.is_fp8) AddScales(model, from, to, run);
  return run;
}

// Beside a layout file, hf means that file's tensors, whole.
absl::StatusOr<Layout> LayoutBeside(const Layout& file, const LayoutSpec& spec,
                                    const std::string& config_path) {
  if (!spec.file.empty()) return ReadLayoutFile(spec.file);
  if (spec == LayoutSpec{"hf"}) return WholeTensors(file.tensors);
  FERRY_ASSIGN_OR_RETURN(ModelConfig config, ReadConfig(config_path, spec));
  FERRY_ASSIGN_OR_RETURN(const Model model, Model::AsConfigured(std::move(config), std::nullopt));
  return MakeLayout(model, spec);
}

absl::StatusOr<DryRun> WithLayoutFile(const std::string& config_path, const LayoutSpec& from,
                                      const LayoutSpec& to, std::optional<DType> dtype) {
  FERRY_ASSIGN_OR_RETURN(const Layout file,
                         ReadLayoutFile(from.file.empty() ? to.file : from.file));
  FERRY_ASSIGN_OR_RETURN(Layout source, LayoutBeside(file, from, config_path));
  FERRY_ASSIGN_OR_RETURN(Layout target, LayoutBeside(file, to, config_path));
  std::vector<TensorSpec> tensors = source.tensors;
  if (tensors.empty()) return InvalidArgument("the layout has no tensors; give a model's");
  absl::flat_hash_set<std::string> wanted;
  for (const TensorSpec& tensor : target.tensors) wanted.insert(tensor.name);
  std::vector<std::string> unwanted;
  for (TensorSpec& tensor : tensors) {
    tensor.dtype = dtype.value_or(tensor.dtype);
    if (!wanted.contains(tensor.name)) unwanted.push_back(tensor.name);
  }
  DryRun run = {.dtype = std::ranges::max(tensors, {}, &TensorSpec::bytes).dtype};
  if (!unwanted.empty()) run.left_out.push_back(ListNames(unwanted));
  FERRY_ASSIGN_OR_RETURN(run.source, FitLayout(std::move(source), tensors, {"*"}));
  FERRY_ASSIGN_OR_RETURN(run.target, FitLayout(std::move(target), tensors, {"*"}));
  return run;
}

absl::StatusOr<DryRun> Plan(const PlanTransferOptions& options) {
  FERRY_ASSIGN_OR_RETURN(const LayoutSpec from, LayoutSpec::Parse(options.from));
  FERRY_ASSIGN_OR_RETURN(const LayoutSpec to, LayoutSpec::Parse(options.to));
  std::optional<DType> dtype;
  if (!options.dtype.empty()) {
    FERRY_ASSIGN_OR_RETURN(dtype, ParseDType(options.dtype));
  }
  const auto prepare = from.file.empty() && to.file.empty() ? BetweenPresets : WithLayoutFile;
  FERRY_ASSIGN_OR_RETURN(DryRun run, prepare(options.config, from, to, dtype));
  const int next_node = AssignNodes(run.source, options.ranks_per_node);
  AssignNodes(run.target, options.ranks_per_node, options.colocated ? 0 : next_node);
  run.summary = Summarize(run.source, run.target, {});
  FERRY_RETURN_IF_ERROR(PlanEachNode(run.source, run.target, {}, [&](const NodePlan& share) {
    run.summary.Add(run.source, run.target, share);
  }));
  return run;
}

double BytesOf(const Layout& layout) {
  double bytes = 0;
  for (const TensorSpec& tensor : layout.tensors) bytes += static_cast<double>(tensor.bytes());
  return bytes;
}

double NetworkBytes(const PlanSummary& summary) {
  double bytes = 0;
  for (const auto& [nodes, carried] : summary.links) bytes += carried;
  return bytes;
}

const auto& FullestNode(const PlanSummary& summary) {
  return *std::ranges::max_element(summary.memory, {},
                                   [](const auto& entry) { return entry.second.total(); });
}

void PrintJson(const DryRun& run) {
  const PlanSummary& summary = run.summary;
  nlohmann::ordered_json report = {
      {"model_type", run.model_type},
      {"dtype", std::string(NameOf(run.dtype))},
      {"quantization", run.is_fp8 ? nlohmann::ordered_json("fp8") : nullptr},
      {"left_out", run.left_out},
      {"tensors", run.source.tensors.size()},
      {"model_bytes", Whole(BytesOf(run.source))},
      {"source_ranks", run.source.ranks.size()},
      {"target_ranks", run.target.ranks.size()},
      {"transfers", summary.transfer_count},
      {"written_bytes", Whole(summary.written)},
      {"local_bytes", Whole(summary.local)},
      {"network_bytes", Whole(NetworkBytes(summary))},
      {"peak_memory_bytes", Whole(FullestNode(summary).second.total())},
      {"links", nlohmann::ordered_json::array()}};
  for (const auto& [nodes, bytes] : summary.links) {
    report["links"].push_back(
        {{"from", nodes.first}, {"to", nodes.second}, {"bytes", Whole(bytes)}});
  }
  for (const auto& [node, memory] : summary.memory) {
    report["nodes"].push_back({{"node", node},
                               {"source_bytes", Whole(memory.source)},
                               {"target_bytes", Whole(memory.target)}});
  }
  absl::PrintF("%s\n", report.dump());
}

std::string Describe(const Layout& layout) {
  const int first = layout.ranks.front().node;
  const int last = layout.ranks.back().node;
  return absl::StrCat(
      layout.ranks.size(), layout.ranks.size() == 1 ? " rank on " : " ranks on ",
      first == last ? absl::StrCat("node ", first) : absl::StrCat("nodes ", first, "-", last));
}

void PrintTable(const DryRun& run, const PlanTransferOptions& options) {
  const PlanSummary& summary = run.summary;
  const auto& [fullest, memory] = FullestNode(summary);
  absl::PrintF("model        %s, %d tensors, %s of %s%s\n", run.model_type,
               run.source.tensors.size(), Size(BytesOf(run.source)), run.is_fp8 ? "FP8 and " : "",
               NameOf(run.dtype));
  for (const std::string& part : run.left_out) absl::PrintF("leaves out   %s\n", part);
  absl::PrintF("from         %s, %s\n", Printable(options.from, 200), Describe(run.source));
  absl::PrintF("to           %s, %s\n", Printable(options.to, 200), Describe(run.target));
  absl::PrintF("transfers    %d, which write %s\n", summary.transfer_count, Size(summary.written));
  absl::PrintF("read         %s within nodes, and %s over the network\n", Size(summary.local),
               Size(NetworkBytes(summary)));
  absl::PrintF("peak memory  %s, on node %d: %s of the source and %s of the target\n",
               Size(memory.total()), fullest, Size(memory.source), Size(memory.target));
  if (summary.links.empty()) return;

  std::vector<std::pair<std::pair<int, int>, double>> links(summary.links.begin(),
                                                            summary.links.end());
  std::ranges::stable_sort(links, std::greater(), [](const auto& link) { return link.second; });
  constexpr size_t kMostShown = 16;
  absl::PrintF("\nfrom node  to node       bytes\n");
  for (const auto& [nodes, bytes] : absl::MakeSpan(links).subspan(0, kMostShown)) {
    absl::PrintF("%9d %8d %11s\n", nodes.first, nodes.second, Size(bytes));
  }
  if (links.size() > kMostShown) {
    absl::PrintF("and %d links with no more than that; --json lists all\n",
                 links.size() - kMostShown);
  }
}

}  // namespace

absl::Status RunPlanTransfer(const PlanTransferOptions& options, bool json) {
  FERRY_ASSIGN_OR_RETURN(const DryRun run, Plan(options));
  json ? PrintJson(run) : PrintTable(run, options);
  return absl::OkStatus();
}

}  // namespace ferry::cli
