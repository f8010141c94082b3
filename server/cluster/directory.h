#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "core/mutex.h"
#include "server/cluster/peer_control.h"
#include "server/cluster/roster.h"
#include "server/runtime/deferred.h"
#include "server/runtime/event_loop.h"
#include "server/runtime/ids.h"

namespace ferry::server {

// The coordinator's table of groups. Each rank sends a *claim*; once all have, they form an
// *epoch*. A running epoch does not depend on the directory, and members rebuild the directory
// after a coordinator restart. peer.proto describes the requests. Thread-safe.
class Directory : public std::enable_shared_from_this<Directory> {
 public:
  // A restored epoch does not wait for the last term's leader, since its loss began this term.
  Directory(EventLoop& loop, absl::Duration peer_timeout, MemberId predecessor_id = {})
      : loop_(loop), peer_timeout_(peer_timeout), predecessor_id_(predecessor_id) {}

  void ClaimSlot(const v1::PeerRequest::ClaimSeat& request, PeerReply reply);
  void Withdraw(const v1::PeerRequest::Withdraw& request);
  void Meet(const v1::PeerRequest::Meet& request, PeerReply reply);
  void Retire(const v1::PeerRequest::RetireEpoch& request);
  void Restore(const v1::PeerRequest::RestoreEpoch& request, const v1::Member& coordinator);

  // Drops a lost daemon's claims, and frees the names of its epochs.
  void Forget(MemberId member_id, const std::string& cause);

  // The number of groups that have an epoch or a pending claim.
  int64_t size();

  // Fails pending and future claims, and pending meetings.
  void Stop();

 private:
  using Request = v1::PeerRequest::ClaimSeat;
  using Name = std::pair<std::string, std::string>;  // Namespace and group.
  using Line = std::map<int, ClaimId>;               // Pending claims, by rank.

  struct Claim {
    Request request;
    int rank = 0;  // Key in its Line. For a shrink, the rank in the last epoch.
    PeerReply reply;
    EventLoop::Timer deadline;
  };
  struct Formed {
    v1::PeerResponse Answer() const;
    // Stops waiting for an unheard daemon whose address `member` now has: that daemon is dead.
    void NoteSuccessor(const v1::Member& member);

    Roster roster;
    std::set<ClaimId> claim_ids;       // Empty for an epoch that was restored.
    std::map<int, PeerReply> meeting;  // By node.
    std::string complaint;             // Of one of the nodes in `meeting`.
    std::set<MemberId> unheard;        // Members yet to report this epoch after a restart.
  };
  struct Entry {
    Line& LineOf(const Request& request) {
      return request.kind() == Request::KIND_SHRINK ? shrinking : joining;
    }

    std::optional<Formed> last;
    Line joining;
    Line shrinking;
  };

  absl::Status CheckStanding(const Entry& entry, const Request& request) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckVacancy(Entry& entry, const Request& request, int rank, Deferred& after)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Settle(ClaimId claim_id, absl::StatusOr<v1::PeerResponse> answer, Deferred& after)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SettleAll(Line line, const absl::Status& error, Deferred& after)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Form(const Name& name, Line line, Deferred& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Replace(const Name& name, std::optional<Formed> formed, Deferred& after)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailMeeting(Formed& formed, const absl::Status& error, Deferred& after)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DismissStaleClaims(const Name& name, Deferred& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Review(Name name, Deferred& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Runs `work` later, unless the term has ended and this object has gone.
  EventLoop::Timer After(absl::Duration delay, absl::AnyInvocable<void()> work);
  void Expire(ClaimId claim_id);
  void GiveUpOnUnheard(EpochId epoch_id);

  EventLoop& loop_;
  const absl::Duration peer_timeout_;
  const MemberId predecessor_id_;

  Mutex mutex_;
  std::map<Name, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::map<ClaimId, Claim> claims_ ABSL_GUARDED_BY(mutex_);
  std::map<EpochId, Name> name_of_epoch_ ABSL_GUARDED_BY(mutex_);
  // Recently withdrawn claims. A withdrawal can overtake its claim, which must then be refused.
  std::set<ClaimId> withdrawn_ ABSL_GUARDED_BY(mutex_);
  // Slots whose group went on without them. Each is refused until its client releases it.
  std::set<RankSlotId> fenced_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ferry::server
