#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "plan/holdings.h"

namespace ferry {

// Takes a cell, all that want it, and a holding that has all of it: one with a replica on the node
// if there is any, or null if no one has it.
using CellVisitor = absl::FunctionRef<absl::Status(
    const Box& cell, absl::Span<const Fragment* const> wanters, const Holding* holding)>;

// Lays what a node wants of a tensor over what the source holds, and cuts it into disjoint *cells*
// that lie wholly inside or outside of each want. It stops at the first error.
absl::Status Overlay(const Shape& shape, const std::vector<Fragment>& wants,
                     const std::vector<const Holding*>& holdings, int node, PlanBudget& budget,
                     CellVisitor visit);

}  // namespace ferry
