#include "server/weights/spec/reachable.h"

#include <algorithm>

#include "plan/transfer_wire.h"

namespace ferry::server {

absl::StatusOr<VersionLayout> Reachable(const VersionLayout& version,
                                        const std::set<int>& absent_nodes,
                                        const std::vector<CopySource>& copies) {
  VersionLayout reachable = version;
  std::vector<RankLayout>& ranks = reachable.layout.ranks;
  for (RankLayout& rank : ranks) {
    if (absent_nodes.contains(rank.node)) rank.pieces.clear();
  }
  for (const auto& [node, offer] : copies) {
    const auto& offsets = offer.layout().offsets_bytes();
    FERRY_ASSIGN_OR_RETURN(Layout layout, FromProto(offer.layout().layout()));
    if (layout.ranks.size() != 1 || std::ssize(layout.ranks[0].buffers) != offsets.size() ||
        std::ranges::any_of(offsets, [](int64_t at) { return at < 0 || at > kMaxElements; })) {
      return absl::DataLossError("the layout of a cached copy is malformed");
    }
    ranks.emplace_back(std::move(layout.ranks[0])).node = node;
    reachable.shards.push_back(
        std::make_shared<ShardLayout>(ShardLayout{.offsets = {offsets.begin(), offsets.end()}}));
  }
  if (!copies.empty()) FERRY_RETURN_IF_ERROR(CheckLayout(reachable.layout));

  absl::flat_hash_set<std::tuple<int, Box, int64_t, int64_t>> seen;
  for (RankLayout& rank : ranks) {
    std::erase_if(rank.pieces, [&](const Piece& piece) {
      const Interval flat = piece.flat.value_or(Interval{0, piece.box.numel()});
      return version.per_rank_tensors.contains(piece.tensor) &&
             !seen.emplace(piece.tensor, piece.box, flat.start, flat.end).second;
    });
  }
  return reachable;
}

}  // namespace ferry::server
