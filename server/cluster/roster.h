#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "absl/types/span.h"
#include "proto/peer.pb.h"
#include "server/runtime/ids.h"

namespace ferry::server {

// The coordinator's record of a group's last epoch and its rank slots. A slot is *held* until its
// client releases it, which may be long after the epoch has ended.
class Roster {
 public:
  explicit Roster(v1::Epoch epoch);

  const v1::Epoch& epoch() const { return epoch_; }
  EpochId epoch_id() const { return EpochId{epoch_.id()}; }
  int size() const { return static_cast<int>(slots_.size()); }
  bool is_running() const { return !has_ended_ && lost_members_.empty(); }
  // No slot is held on a daemon within reach.
  bool is_deserted() const { return present_.empty(); }
  // The ranks that a shrink waits for.
  const std::set<int>& survivors() const { return survivors_; }
  // The slot's rank in this epoch, even if the slot has been released.
  std::optional<int> RankOf(RankSlotId slot_id) const;

  std::vector<RankSlotId> HeldSlots() const;

  void End() { has_ended_ = true; }
  // Excludes `ranks` from a shrink. Partitioned daemons blame each other, so the first one wins.
  void Blame(MemberId reporter_id, absl::Span<const int> ranks);
  void LeaveOut(absl::Span<const int> ranks);
  void Release(RankSlotId slot_id);

  // A daemon that the coordinator has lost may come back, and its epoch may have run on meanwhile.
  void OnMemberLost(MemberId member_id);
  void OnMemberBack(MemberId member_id, const std::set<RankSlotId>& held);

 private:
  struct SlotState {
    int rank = 0;
    MemberId member_id = {};
    bool is_held = true;
  };

  void Count(const SlotState& slot);

  v1::Epoch epoch_;
  std::map<RankSlotId, SlotState> slots_;
  std::set<MemberId> lost_members_;
  std::set<int> left_out_;
  std::set<int> present_;
  std::set<int> survivors_;
  bool has_ended_ = false;
};

}  // namespace ferry::server
