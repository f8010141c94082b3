#include "client/cli/lateness.h"

#include <algorithm>
#include <set>

namespace ferry::cli {
namespace {

struct Call {
  int64_t duration_ns() const { return op->ended_ns() - op->started_ns(); }

  const std::string* node;
  const v1::Trace::Op* op;
};

struct Epoch {
  std::set<int> ranks;
  std::map<uint64_t, std::vector<Call>> collectives;  // By sequence.
};

std::map<uint64_t, Epoch> FinishedCollectives(const std::vector<NodeTrace>& nodes) {
  std::map<uint64_t, Epoch> epochs;
  for (const NodeTrace& node : nodes) {
    for (const v1::Trace::Op& op : node.trace.ops()) {
      if (!op.has_sequence() || op.ended_ns() == 0 || !op.error().empty()) continue;
      Epoch& epoch = epochs[op.epoch_id()];
      epoch.ranks.insert(op.rank());
      epoch.collectives[op.sequence()].push_back({&node.name, &op});
    }
  }
  return epochs;
}

}  // namespace

Lateness MeasureLateness(const std::vector<NodeTrace>& nodes) {
  Lateness lateness;
  for (auto& [id, epoch] : FinishedCollectives(nodes)) {
    std::map<int, Straggler> by_rank;
    int64_t count = 0;
    for (auto& [sequence, calls] : epoch.collectives) {
      // A busier node's ring may have lost some of the calls.
      if (calls.size() < std::max<size_t>(2, epoch.ranks.size())) continue;
      ++count;
      std::ranges::sort(calls, {}, &Call::duration_ns);
      const v1::Trace::Op& last = *calls[0].op;
      Straggler& straggler =
          by_rank.try_emplace(last.rank(), last.subject(), last.rank(), *calls[0].node)
              .first->second;
      ++straggler.last_count;
      straggler.delay_ns += lateness.delay_ns[&last] =
          calls.back().duration_ns() - calls[0].duration_ns();
    }
    for (auto& [rank, straggler] : by_rank) {
      straggler.collective_count = count;
      lateness.stragglers.push_back(std::move(straggler));
    }
  }
  std::ranges::sort(lateness.stragglers, std::greater(), &Straggler::delay_ns);
  return lateness;
}

}  // namespace ferry::cli
