#include "plan/holdings.h"

#include <algorithm>
#include <numeric>
#include "absl/container/flat_hash_map.h"

namespace ferry {
namespace {

void SwapLastAxes(Index& index) { std::swap(index.rbegin()[0], index.rbegin()[1]); }

void Transpose(Box& box) {
  SwapLastAxes(box.offset);
  SwapLastAxes(box.shape);
}

}  // namespace

BufferPlace Fragment::At(const Box& part) const {
  BufferPlace inner = place;
  for (int axis = 0; axis < box.axis_count(); ++axis) {
    inner.offset += (part.offset[axis] - box.offset[axis]) * place.strides[axis];
  }
  return inner;
}

void AddFragments(const Piece& piece, const RankLayout& rank, int rank_index,
                  std::vector<Fragment>& fragments) {
  if (PlaceOf(piece).numel() == 0) return;
  const Index buffer_strides = StridesOf(rank.buffers[piece.buffer].shape);
  BufferPlace place = {rank_index, piece.buffer};
  for (size_t axis = 0; axis < buffer_strides.size(); ++axis) {
    place.offset += piece.position[axis] * buffer_strides[axis];
  }
  Box stored = piece.box;
  if (piece.transposed) Transpose(stored);
  place.strides = StridesOf(stored.shape);
  if (!piece.flat) {
    std::copy_n(buffer_strides.rbegin(), std::min(buffer_strides.size(), place.strides.size()),
                place.strides.rbegin());
  }
  if (piece.transposed) SwapLastAxes(place.strides);
  if (!piece.flat) return fragments.push_back({piece.box, std::move(place)});

  for (Box& box : BoxesOfRange(stored, *piece.flat)) {
    if (piece.transposed) Transpose(box);
    fragments.push_back({box, place});
    place.offset += box.numel();
  }
}

absl::Span<const Replica> Holding::On(int node) const {
  const auto found = std::ranges::equal_range(replicas, node, {}, &Replica::node);
  return {found.data(), found.size()};
}

Holdings::Holdings(const Layout& layout) : layout_(layout), tensors_(layout.tensors.size()) {
  std::vector<int> ranks(layout.ranks.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return layout.ranks[rank].node; });
  for (const int rank : ranks) {
    for (const Piece& piece : layout.ranks[rank].pieces) {
      tensors_[piece.tensor].pieces.push_back({layout.ranks[rank].node, rank, &piece});
    }
  }
}

const std::vector<Fragment>& Holdings::FragmentsOf(const Replica& replica) {
  fragments_.clear();
  AddFragments(*replica.piece, layout_.ranks[replica.rank], replica.rank, fragments_);
  return fragments_;
}

BufferPlace Holdings::Locate(const Replica& replica, const Box& box) {
  const auto has_it = [&](const Fragment& fragment) { return fragment.box.Contains(box); };
  return std::ranges::find_if(FragmentsOf(replica), has_it)->At(box);
}

void Holdings::BuildIndex(OfTensor& tensor) {
  absl::flat_hash_map<Box, size_t> known;
  std::vector<Box> boxes;
  const auto add = [&](const Box& box, const Replica& replica) {
    const auto [entry, is_new] = known.try_emplace(box, boxes.size());
    if (is_new) tensor.holdings.push_back({boxes.emplace_back(box)});
    tensor.holdings[entry->second].replicas.push_back(replica);
  };
  for (const Replica& replica : std::exchange(tensor.pieces, {})) {
    if (replica.piece->flat) {
      for (const Fragment& fragment : FragmentsOf(replica)) add(fragment.box, replica);
    } else if (replica.piece->box.numel() > 0) {
      add(replica.piece->box, replica);
    }
  }
  tensor.tree.emplace(std::move(boxes));
}

absl::StatusOr<std::vector<const Holding*>> Holdings::Near(int index,
                                                           const std::vector<Fragment>& wants,
                                                           PlanBudget& budget) {
  OfTensor& tensor = tensors_[index];
  if (!tensor.tree) BuildIndex(tensor);
  std::vector<int> found;
  const auto drop_repeats = [&] {
    std::ranges::sort(found);
    found.erase(std::unique(found.begin(), found.end()), found.end());
  };
  for (const Fragment& want : wants) {
    FERRY_RETURN_IF_ERROR(budget.Spend(tensor.tree->Find(want.box, found)));
    if (found.size() > 2 * tensor.holdings.size()) drop_repeats();
  }
  drop_repeats();
  std::vector<const Holding*> near;
  for (const int holding : found) near.push_back(&tensor.holdings[holding]);
  return near;
}

}  // namespace ferry
