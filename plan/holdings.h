// Who has what: a layout's pieces in the form that planning needs.
#pragma once

#include <optional>
#include <vector>

#include "plan/box_tree.h"
#include "plan/plan_budget.h"
#include "plan/transfer.h"

namespace ferry {

// A non-empty box of a global tensor, and its place in a buffer. A flat piece may need several.
struct Fragment {
  // Requires a box within this one.
  BufferPlace At(const Box& part) const;

  Box box;
  BufferPlace place;
};

// Requires a layout that passed CheckLayout().
void AddFragments(const Piece& piece, const RankLayout& rank, int rank_index,
                  std::vector<Fragment>& fragments);

// A piece, with the rank and the node that have it.
struct Replica {
  int node;
  int rank;
  const Piece* piece;
};

// A box, and all the pieces that have a fragment of just that box.
struct Holding {
  absl::Span<const Replica> On(int node) const;

  Box box;
  std::vector<Replica> replicas;  // By node, and then by rank.
};

// A layout's holdings, indexed per tensor on first use. The layout must outlive this object.
class Holdings {
 public:
  explicit Holdings(const Layout& layout);

  // The tensor's holdings that overlap any of `wants`, in a deterministic order.
  absl::StatusOr<std::vector<const Holding*>> Near(int tensor, const std::vector<Fragment>& wants,
                                                   PlanBudget& budget);

  // Requires a box within the replica's holding.
  BufferPlace Locate(const Replica& replica, const Box& box);

 private:
  struct OfTensor {
    std::vector<Replica> pieces;
    std::vector<Holding> holdings;
    std::optional<BoxTree> tree;
  };

  const std::vector<Fragment>& FragmentsOf(const Replica& replica);
  void BuildIndex(OfTensor& tensor);

  const Layout& layout_;
  std::vector<OfTensor> tensors_;
  std::vector<Fragment> fragments_;  // Of the last piece.
};

}  // namespace ferry
