#include "plan/summary.h"

namespace ferry {
namespace {

double BytesOf(const RankLayout& rank) {
  double bytes = 0;
  for (const TensorSpec& buffer : rank.buffers) bytes += static_cast<double>(buffer.bytes());
  return bytes;
}

}  // namespace

PlanSummary Summarize(const Layout& source, const Layout& target, const TransferPlan& plan) {
  PlanSummary summary;
  for (const RankLayout& rank : source.ranks) summary.memory[rank.node].source += BytesOf(rank);
  for (const RankLayout& rank : target.ranks) summary.memory[rank.node].target += BytesOf(rank);
  for (const auto& [node, transfers] : plan) {
    summary.transfer_count += std::ssize(transfers);
    for (const Transfer& transfer : transfers) {
      const auto bytes =
          static_cast<double>(transfer.box.numel() * SizeOf(target.tensors[transfer.tensor].dtype));
      const int sender = source.ranks[transfer.from.rank].node;
      (sender == node ? summary.local : summary.links[{sender, node}]) += bytes;
      summary.written += bytes * static_cast<double>(transfer.to.size());
    }
  }
  return summary;
}

}  // namespace ferry
