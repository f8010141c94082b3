#include "server/cluster/roster.h"

#include <algorithm>

namespace ferry::server {

Roster::Roster(v1::Epoch epoch) : epoch_(std::move(epoch)) {
  for (const v1::Epoch::Node& node : epoch_.nodes()) {
    for (int i = 0; i < std::min(node.ranks_size(), node.seat_ids_size()); ++i) {
      Count(seats_[node.seat_ids(i)] = {node.ranks(i), node.member().id()});
    }
  }
}

std::optional<int> Roster::RankOf(uint64_t seat_id) const {
  const auto seat = seats_.find(seat_id);
  return seat == seats_.end() ? std::nullopt : std::optional(seat->second.rank);
}

std::vector<uint64_t> Roster::HeldSeats() const {
  std::vector<uint64_t> ids;
  for (const auto& [id, seat] : seats_) {
    if (seat.is_held) ids.push_back(id);
  }
  return ids;
}

void Roster::Blame(uint64_t reporter_id, absl::Span<const int> ranks) {
  if (left_out_.empty() && !lost_members_.contains(reporter_id)) LeaveOut(ranks);
}

void Roster::LeaveOut(absl::Span<const int> ranks) {
  for (const int rank : ranks) {
    left_out_.insert(rank);
    survivors_.erase(rank);
  }
}

void Roster::Release(uint64_t seat_id) {
  const auto seat = seats_.find(seat_id);
  if (seat == seats_.end()) return;
  End();
  seat->second.is_held = false;
  Count(seat->second);
}

void Roster::OnMemberLost(uint64_t member_id) {
  for (const auto& [id, seat] : seats_) {
    if (seat.member_id != member_id) continue;
    lost_members_.insert(member_id);
    Count(seat);
  }
}

void Roster::OnMemberBack(uint64_t member_id, absl::Span<const uint64_t> held_seat_ids) {
  lost_members_.erase(member_id);
  const std::set<uint64_t> held(held_seat_ids.begin(), held_seat_ids.end());
  for (const auto& [id, seat] : seats_) {
    if (seat.member_id == member_id) held.contains(id) ? Count(seat) : Release(id);
  }
}

void Roster::Count(const Seat& seat) {
  present_.erase(seat.rank);
  survivors_.erase(seat.rank);
  if (!seat.is_held || lost_members_.contains(seat.member_id)) return;
  present_.insert(seat.rank);
  if (!left_out_.contains(seat.rank)) survivors_.insert(seat.rank);
}

}  // namespace ferry::server
