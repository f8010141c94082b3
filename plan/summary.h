#pragma once

#include <cstdint>
#include <map>

#include "plan/transfer.h"

namespace ferry {

// What a plan costs, in bytes. Doubles, because sums of the largest tensors pass 64 bits.
struct PlanSummary {
  struct NodeMemory {
    double total() const { return source + target; }

    // The buffers of its ranks in each layout, with their padding.
    double source = 0;
    double target = 0;
  };

  // Counts a share of the plan between these layouts.
  void Add(const Layout& source, const Layout& target, const NodePlan& share);

  int64_t transfer_count = 0;
  double written = 0;
  double local = 0;                             // Read on the node that wants them.
  std::map<std::pair<int, int>, double> links;  // By sending node, and then receiving node.
  std::map<int, NodeMemory> memory;             // By node.
};

// Requires the plan's own layouts. Its shares may also be added later.
PlanSummary Summarize(const Layout& source, const Layout& target, const TransferPlan& plan);

}  // namespace ferry
