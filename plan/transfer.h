// Plans that move a model from one layout to another; core/layout.h defines the terms.
//
// A *transfer* reads one box of a global tensor from one rank of the source layout, and writes it
// to every rank on one node that wants it. A plan guarantees that:
//
//   - each element of the target's pieces is written exactly once, and no padding is touched;
//   - no element comes to a node twice, or from another node if its own has it;
//   - replicas share the load, with those that have given the node least so far going first;
//   - a node's share depends only on the two layouts, so that nodes can plan apart.
//
// Its cost grows with the pieces that overlap, and not with their sizes.
#pragma once

#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/array.h"
#include "core/layout.h"
#include "core/limits.h"

namespace ferry {

// Where the elements of a box lie in a buffer.
struct BufferPlace {
  bool operator==(const BufferPlace&) const = default;

  int rank = 0;
  int buffer = 0;
  int64_t offset = 0;  // Of the first, in elements.
  Index strides;       // For each axis of the box, in elements.
};

struct Transfer {
  bool operator==(const Transfer&) const = default;

  int tensor = 0;  // In the target's list.
  Box box;
  BufferPlace from;
  absl::InlinedVector<BufferPlace, 1> to;
};

// What the target's ranks on one node receive.
struct NodePlan {
  bool operator==(const NodePlan&) const = default;

  int node = 0;
  std::vector<Transfer> transfers;
};

// In the order of the nodes.
using TransferPlan = std::vector<NodePlan>;

struct TransferOptions {
  // Plan, and check, only what this node receives.
  std::optional<int> node;
  // The most writes to a place that a plan may have. Planning time is bounded in proportion.
  int64_t max_copies = kMaxCopies;
};

// Tensors are matched by name.
//   InvalidArgument: a layout is malformed, two of the target's pieces overlap in a buffer, or the
//     target wants an element that the source lacks.
//   ResourceExhausted: the plan would be past `max_copies`.
absl::StatusOr<TransferPlan> PlanTransfer(const Layout& source, const Layout& target,
                                          const TransferOptions& options = {});

// Like PlanTransfer(), for a plan too large to keep: visits one node's share at a time, and
// `max_copies` limits each share.
absl::Status PlanEachNode(const Layout& source, const Layout& target,
                          const TransferOptions& options, absl::FunctionRef<void(NodePlan)> visit);

// A place in the forms that the kernels take, both in the box's row-major order. So a copy from one
// view to another runs a transfer, as does a slice of one list followed by a set of another.
Array ViewOf(const Box& box, const BufferPlace& place, void* buffer, DType dtype);
std::vector<Interval> IntervalsOf(const Box& box, const BufferPlace& place);

}  // namespace ferry
