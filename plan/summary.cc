#include "plan/summary.h"

namespace ferry {
namespace {

double BytesOf(const RankLayout& rank) {
  double bytes = 0;
  for (const TensorSpec& buffer : rank.buffers) bytes += static_cast<double>(buffer.bytes());
  return bytes;
}

}  // namespace

void PlanSummary::Add(const Layout& source, const Layout& target, const NodePlan& share) {
  transfer_count += std::ssize(share.transfers);
  for (const Transfer& transfer : share.transfers) {
    const auto bytes =
        static_cast<double>(transfer.box.numel() * SizeOf(target.tensors[transfer.tensor].dtype));
    const int sender = source.ranks[transfer.from.rank].node;
    (sender == share.node ? local : links[{sender, share.node}]) += bytes;
    written += bytes * static_cast<double>(transfer.to.size());
  }
}

PlanSummary Summarize(const Layout& source, const Layout& target, const TransferPlan& plan) {
  PlanSummary summary;
  for (const RankLayout& rank : source.ranks) summary.memory[rank.node].source += BytesOf(rank);
  for (const RankLayout& rank : target.ranks) summary.memory[rank.node].target += BytesOf(rank);
  for (const NodePlan& share : plan) summary.Add(source, target, share);
  return summary;
}

}  // namespace ferry
