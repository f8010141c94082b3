#include "server/comm/placement.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace ferry::server {

absl::StatusOr<Placement> Placement::Of(const v1::Epoch& epoch, MemberId member_id) {
  Placement placement = {.self = -1};
  std::set<int> seen;
  bool all_have_ranks = true;
  for (const v1::Epoch::Node& node : epoch.nodes()) {
    if (IdOf(node.member()) == member_id) placement.self = placement.node_count();
    placement.ranks.emplace_back(node.ranks().begin(), node.ranks().end());
    placement.size += node.ranks_size();
    seen.insert(node.ranks().begin(), node.ranks().end());
    all_have_ranks &= !node.ranks().empty() && std::ranges::is_sorted(node.ranks()) &&
                      node.seat_ids_size() == node.ranks_size() &&
                      node.claim_ids_size() == node.ranks_size();
  }
  if (placement.self < 0 || !all_have_ranks || std::ssize(seen) != placement.size ||
      *seen.begin() != 0 || *seen.rbegin() != placement.size - 1) {
    return absl::DataLossError("the coordinator sent a malformed group");
  }
  return placement;
}

Placement Placement::OnOneNode(int size) {
  Placement placement = {.ranks = {std::vector<int>(size)}, .size = size};
  std::iota(placement.ranks[0].begin(), placement.ranks[0].end(), 0);
  return placement;
}

int Placement::NodeOf(int rank) const {
  const auto has_it = [rank](const auto& held) { return std::ranges::binary_search(held, rank); };
  return static_cast<int>(std::ranges::find_if(ranks, has_it) - ranks.begin());
}

}  // namespace ferry::server
