#include <sys/resource.h>

#include "absl/time/clock.h"
#include "client/cli/bench/bench_timer.h"
#include "client/cli/bench/layout_benches.h"
#include "model/presets.h"
#include "plan/summary.h"

namespace ferry::cli {
namespace {

// DeepSeek-V3's sizes, with ordinary attention and no shared expert.
constexpr char kConfig[] = R"({
  "model_type": "qwen3_moe", "dtype": "bfloat16", "vocab_size": 129280, "hidden_size": 7168,
  "num_hidden_layers": 61, "mlp_only_layers": [0, 1, 2], "intermediate_size": 18432,
  "num_experts": 256, "moe_intermediate_size": 2048,
  "num_attention_heads": 128, "num_key_value_heads": 128, "head_dim": 128})";
constexpr char kSource[] = "megatron:pp=16,ep=64,layers=3+4+4+4+4+4+4+4+4+4+4+4+4+4+4+2";

// From the fewest transfers to the most, since the process's peak memory never falls.
constexpr std::array kTargets = {"vllm:tp=32,ep=32,pp=8", "vllm:tp=8,ep=256", "vllm:tp=16,pp=16",
                                 "vllm:tp=64,pp=4"};

double WantedBytes(const Layout& layout, std::optional<int> node) {
  double bytes = 0;
  for (const RankLayout& rank : layout.ranks) {
    if (node.value_or(rank.node) != rank.node) continue;
    for (const Piece& piece : rank.pieces) {
      bytes += static_cast<double>(piece.box.numel() * SizeOf(layout.tensors[piece.tensor].dtype));
    }
  }
  return bytes;
}

struct Timing {
  double seconds = 0;
  int64_t transfer_count = 0;
};

// Times config to plan. With `one_node`, plans only for the node of the target's middle rank.
absl::StatusOr<Timing> TimePlan(const char* to, bool one_node) {
  const absl::Time start = absl::Now();
  FERRY_ASSIGN_OR_RETURN(ModelConfig config, ParseModelConfig(kConfig));
  FERRY_ASSIGN_OR_RETURN(const Model model, Model::Of(std::move(config)));
  FERRY_ASSIGN_OR_RETURN(Layout source, MakeLayout(model, *LayoutSpec::Parse(kSource)));
  FERRY_ASSIGN_OR_RETURN(Layout target, MakeLayout(model, *LayoutSpec::Parse(to)));
  AssignNodes(target, 8, AssignNodes(source, 8));
  TransferOptions options;
  if (one_node) options.node = target.ranks[target.ranks.size() / 2].node;
  FERRY_ASSIGN_OR_RETURN(const TransferPlan plan, PlanTransfer(source, target, options));
  const double seconds = absl::ToDoubleSeconds(absl::Now() - start);

  const PlanSummary summary = Summarize(source, target, plan);
  if (summary.written == WantedBytes(target, options.node)) {
    return Timing{seconds, summary.transfer_count};
  }
  return absl::DataLossError("the plan does not write as many bytes as the target wants");
}

}  // namespace

absl::Status BenchPlan(const BenchOptions& options) {
  const int repeats = std::min(options.repeats, 3);
  absl::PrintF(
      "# A model of DeepSeek-V3's shape, from 1,024 ranks (pp 16, ep 64) to 256, with 8 on a "
      "node.\n"
      "# Medians of %d runs, from the config to the plan, on one thread.\n",
      repeats);
  absl::PrintF("%-16s %-28s %10s %8s %11s %8s\n", "# op", "to", "transfers", "all s", "one node s",
               "peak MB");
  for (const char* to : kTargets) {
    std::vector<double> whole;
    std::vector<double> share;
    int64_t transfer_count = 0;
    for (int run = 0; run < repeats; ++run) {
      FERRY_ASSIGN_OR_RETURN(const Timing all, TimePlan(to, /*one_node=*/false));
      FERRY_ASSIGN_OR_RETURN(const Timing one, TimePlan(to, /*one_node=*/true));
      whole.push_back(all.seconds);
      share.push_back(one.seconds);
      transfer_count = all.transfer_count;
    }
    rusage usage = {};
    getrusage(RUSAGE_SELF, &usage);
    absl::PrintF("%-16s %-28s %10d %8.2f %11.2f %8d\n", "plan_transfer", to, transfer_count,
                 Median(whole), Median(share), usage.ru_maxrss * kKiB / 1'000'000);
    std::fflush(stdout);
  }
  return absl::OkStatus();
}

}  // namespace ferry::cli
