// A region is cut into slabs at every edge that its boxes have on one axis, and each slab likewise.
// No edge on that axis is left within a slab, so this goes no deeper than there are axes.
#include "plan/overlay.h"

#include <algorithm>

namespace ferry {
namespace {

// The boxes that overlap a region.
struct Contents {
  template <typename Visit>
  void ForEachBox(Visit visit) const {
    for (const Fragment* want : wants) visit(want->box);
    for (const Holding* holding : holdings) visit(holding->box);
  }

  absl::InlinedVector<const Fragment*, 4> wants;
  absl::InlinedVector<const Holding*, 4> holdings;
};

struct Cut {
  // The slabs that a box reaches into.
  Interval SlabsOf(const Box& box) const {
    const auto inner = absl::MakeConstSpan(edges).subspan(1, edges.size() - 2);
    return {std::ranges::upper_bound(inner, box.offset[axis]) - inner.begin(),
            std::ranges::lower_bound(inner, box.end(axis)) - inner.begin() + 1};
  }

  int axis = 0;
  absl::InlinedVector<int64_t, 8> edges;  // Ascending, with the region's own.
  int64_t part_count = 0;                 // Of all boxes together.
};

Cut CutAlong(int axis, const Box& region, const Contents& contents) {
  Cut cut = {axis, {region.offset[axis], region.end(axis)}};
  contents.ForEachBox([&](const Box& box) {
    if (box.offset[axis] > region.offset[axis]) cut.edges.push_back(box.offset[axis]);
    if (box.end(axis) < region.end(axis)) cut.edges.push_back(box.end(axis));
  });
  if (cut.edges.size() == 2) return cut;
  std::ranges::sort(cut.edges);
  cut.edges.erase(std::unique(cut.edges.begin(), cut.edges.end()), cut.edges.end());
  contents.ForEachBox([&](const Box& box) {
    const Interval slabs = cut.SlabsOf(box);
    cut.part_count += slabs.end - slabs.start;
  });
  return cut;
}

// The cut that breaks the boxes into the fewest parts. None if every box covers the whole region.
std::optional<Cut> BestCut(const Box& region, const Contents& contents) {
  std::optional<Cut> best;
  for (int axis = 0; axis < region.axis_count(); ++axis) {
    Cut cut = CutAlong(axis, region, contents);
    if (cut.part_count > 0 && (!best || cut.part_count < best->part_count)) best = std::move(cut);
  }
  return best;
}

struct Cutter {
  bool IsLocal(const Holding* holding) const { return !holding->On(node).empty(); }

  // If a holding covers the region, keeps only it (last) and, if it is remote, the local holdings.
  void DropNeedless(const Box& region, Contents& contents) const {
    auto& holdings = contents.holdings;
    if (holdings.size() < 2) return;
    const Holding* best = nullptr;
    const auto merit = [&](const Holding* holding) {
      return std::pair(IsLocal(holding), holding->replicas.size());
    };
    for (const Holding* holding : holdings) {
      if (holding->box.Contains(region) && (best == nullptr || merit(holding) > merit(best))) {
        best = holding;
      }
    }
    if (best == nullptr) return;
    if (IsLocal(best)) holdings.clear();
    holdings.erase(std::remove_if(holdings.begin(), holdings.end(),
                                  [&](const Holding* holding) { return !IsLocal(holding); }),
                   holdings.end());
    holdings.push_back(best);
  }

  absl::Status Run(const Box& region, Contents& contents) {
    DropNeedless(region, contents);
    const std::optional<Cut> cut = BestCut(region, contents);
    if (!cut) {
      return visit(region, contents.wants,
                   contents.holdings.empty() ? nullptr : contents.holdings.back());
    }
    FERRY_RETURN_IF_ERROR(budget.Spend(4 * cut->part_count));
    std::vector<Contents> slabs(cut->edges.size() - 1);
    for (const Fragment* want : contents.wants) {
      const auto [first, last] = cut->SlabsOf(want->box);
      for (int64_t i = first; i < last; ++i) slabs[i].wants.push_back(want);
    }
    for (const Holding* holding : contents.holdings) {
      const auto [first, last] = cut->SlabsOf(holding->box);
      for (int64_t i = first; i < last; ++i) {
        if (!slabs[i].wants.empty()) slabs[i].holdings.push_back(holding);
      }
    }
    Box slab = region;
    for (size_t i = 0; i < slabs.size(); ++i) {
      if (slabs[i].wants.empty()) continue;
      slab.offset[cut->axis] = cut->edges[i];
      slab.shape[cut->axis] = cut->edges[i + 1] - cut->edges[i];
      FERRY_RETURN_IF_ERROR(Run(slab, slabs[i]));
    }
    return absl::OkStatus();
  }

  int node;
  PlanBudget& budget;
  CellVisitor visit;
};

}  // namespace

absl::Status Overlay(const Shape& shape, const std::vector<Fragment>& wants,
                     const std::vector<const Holding*>& holdings, int node, PlanBudget& budget,
                     CellVisitor visit) {
  Contents contents = {.holdings = {holdings.begin(), holdings.end()}};
  for (const Fragment& want : wants) contents.wants.push_back(&want);
  return Cutter{node, budget, visit}.Run(Box::Whole(shape), contents);
}

}  // namespace ferry
