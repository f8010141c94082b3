#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "plan/holdings.h"

namespace ferry {

// Gets a cell, the fragments that want it, and a holding that covers it. The holding has a replica
// on the node if any does, and is null if no rank has the cell.
using CellVisitor = absl::FunctionRef<absl::Status(
    const Box& cell, absl::Span<const Fragment* const> wanters, const Holding* holding)>;

// Lays what a node wants of a tensor over what the source holds, and cuts it into disjoint *cells*
// that lie wholly inside or outside of each want. It stops at the first error.
absl::Status Overlay(const Shape& shape, const std::vector<Fragment>& wants,
                     const std::vector<const Holding*>& holdings, int node, PlanBudget& budget,
                     CellVisitor visit);

}  // namespace ferry
