#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <vector>

#include "core/mutex.h"
#include "proto/groups.pb.h"
#include "server/comm/group.h"
#include "server/comm/group_services.h"
#include "server/exec/client.h"
#include "server/runtime/ids.h"

namespace ferry::server {

// A client's place in a group: a rank in the latest epoch, and the options given at joining.
struct RankSlot {
  int rank() const { return group->placement().local_ranks()[index]; }

  std::shared_ptr<Group> group;
  int index = 0;
  absl::Duration timeout;
  Backend gpu_backend = Backend::kNccl;
};

// This node's groups, and the rank slots that clients hold in them. Thread-safe.
class GroupRegistry {
 public:
  explicit GroupRegistry(GroupServices services);

  using Kind = v1::PeerRequest::ClaimSeat::Kind;
  struct JoinResult {
    RankSlotId slot_id = {};
    int rank = 0;
    std::vector<int> former_ranks;  // After a shrink, by new rank.
  };

  // Replies once the group is ready. The slot is given up when the client ends,
  // or if `hung_up` is requested first, since no one could then use it or leave it.
  void Join(const std::shared_ptr<Client>& client, const v1::JoinGroupRequest& request,
            const std::stop_token& hung_up, Reply<JoinResult> reply);

  // Leaves the slot's epoch, and claims a rank in the next. The client keeps the slot on failure.
  void Rejoin(const Client& client, RankSlotId slot_id, Kind kind,
              std::optional<absl::Duration> timeout, const std::stop_token& hung_up,
              Reply<JoinResult> reply);

  // NotFound unless the slot is this client's.
  absl::StatusOr<RankSlot> Find(const Client& client, RankSlotId slot_id);
  absl::Status Leave(const Client& client, RankSlotId slot_id);

  // Null once the epoch has closed.
  std::shared_ptr<Group> FindEpoch(EpochId epoch_id);
  // The epoch has come from the coordinator, or from another of its nodes. It may come twice.
  absl::Status StartGroup(const v1::Epoch& epoch);
  std::vector<std::shared_ptr<Group>> All();
  // Adds the groups that run here, and those that ranks here wait to join.
  void Describe(v1::NodeStatus& status);

  // After all clients have ended: gives the groups a moment to close in good order, and then aborts
  // them.
  void Close();

 private:
  // One call that waits for a group to form and link up.
  struct Attempt {
    v1::PeerRequest::ClaimSeat claim;
    EventLoop::Clock::time_point deadline;
    Reply<JoinResult> reply;
    bool is_claiming = true;  // The coordinator has yet to form the group.
    std::optional<EventLoop::Clock::time_point> refused_since;
    EventLoop::Clock::time_point began = EventLoop::Clock::now();
  };
  // From the request to join until the slot is given up.
  struct Entry {
    std::shared_ptr<Client> owner;
    std::shared_ptr<void> quota;
    uint64_t end_hook = 0;
    v1::PeerRequest::ClaimSeat claim;  // With the rank and the size that the client knows.
    RankSlot slot;                     // In the last epoch that has formed, if any has.
    std::shared_ptr<Group> known;      // The last epoch reported to the client.
    std::optional<Attempt> attempt;
    absl::Status fenced;  // If not OK, why the slot may never join another epoch.
  };
  struct AttemptId {
    RankSlotId slot;
    ClaimId claim;
  };

  void BeginAttempt(Entry& entry, Kind kind, absl::Duration timeout, const std::stop_token& hung_up,
                    Reply<JoinResult> reply, Deferred& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReleaseOwnOldSlot(const Entry& entry, Deferred& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Entry* FindAttempt(AttemptId id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Entry*> FindOwn(const Client& client, RankSlotId slot_id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void Claim(AttemptId id);
  void OnClaimAnswered(AttemptId id, const absl::StatusOr<v1::PeerResponse>& response);
  void EndAttempt(AttemptId id, const absl::Status& outcome);
  void Vacate(RankSlotId slot_id, const std::string& cause, const absl::Status& error);
  void Withdraw(const v1::PeerRequest::ClaimSeat& claim, ClaimId claim_id, bool releases_slot);
  void Reannounce();

  const GroupServices services_;

  Mutex mutex_;
  std::condition_variable group_closed_;
  std::map<RankSlotId, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::map<EpochId, std::shared_ptr<Group>> groups_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
