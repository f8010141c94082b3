#include "server/cluster/roster.h"

#include <algorithm>

namespace ferry::server {

Roster::Roster(v1::Epoch epoch) : epoch_(std::move(epoch)) {
  for (const v1::Epoch::Node& node : epoch_.nodes()) {
    for (int i = 0; i < std::min(node.ranks_size(), node.seat_ids_size()); ++i) {
      Count(slots_[RankSlotId{node.seat_ids(i)}] = {node.ranks(i), IdOf(node.member())});
    }
  }
}

std::optional<int> Roster::RankOf(RankSlotId slot_id) const {
  const auto slot = slots_.find(slot_id);
  return slot == slots_.end() ? std::nullopt : std::optional(slot->second.rank);
}

std::vector<RankSlotId> Roster::HeldSlots() const {
  std::vector<RankSlotId> ids;
  for (const auto& [id, slot] : slots_) {
    if (slot.is_held) ids.push_back(id);
  }
  return ids;
}

void Roster::Blame(MemberId reporter_id, absl::Span<const int> ranks) {
  if (left_out_.empty() && !lost_members_.contains(reporter_id)) LeaveOut(ranks);
}

void Roster::LeaveOut(absl::Span<const int> ranks) {
  for (const int rank : ranks) {
    left_out_.insert(rank);
    survivors_.erase(rank);
  }
}

void Roster::Release(RankSlotId slot_id) {
  const auto slot = slots_.find(slot_id);
  if (slot == slots_.end()) return;
  End();
  slot->second.is_held = false;
  Count(slot->second);
}

void Roster::OnMemberLost(MemberId member_id) {
  for (const auto& [id, slot] : slots_) {
    if (slot.member_id != member_id) continue;
    lost_members_.insert(member_id);
    Count(slot);
  }
}

void Roster::OnMemberBack(MemberId member_id, const std::set<RankSlotId>& held) {
  lost_members_.erase(member_id);
  for (const auto& [id, slot] : slots_) {
    if (slot.member_id == member_id) held.contains(id) ? Count(slot) : Release(id);
  }
}

void Roster::Count(const SlotState& slot) {
  present_.erase(slot.rank);
  survivors_.erase(slot.rank);
  if (!slot.is_held || lost_members_.contains(slot.member_id)) return;
  present_.insert(slot.rank);
  if (!left_out_.contains(slot.rank)) survivors_.insert(slot.rank);
}

}  // namespace ferry::server
