#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "core/mutex.h"
#include "server/cluster/peer_control.h"
#include "server/runtime/deferred.h"
#include "server/runtime/event_loop.h"
#include "server/runtime/ids.h"

namespace ferry::server {

// How long the coordinator keeps a member's Join open: less than a NAT keeps an idle connection.
inline constexpr absl::Duration kJoinHold = absl::Seconds(60);

// A member's connection to the coordinator of one term at a time. It joins, and joins again
// whenever the coordinator has forgotten it. The coordinator's liveness calls are the only
// heartbeat, so an idle member costs one call for each quarter of the peer timeout. Thread-safe.
class CoordinatorLink {
 public:
  struct Hooks {
    // The outcome of each try to join.
    std::function<void(const absl::Status&)> on_tried;
    // The coordinator has admitted this daemon as a new member.
    std::function<void()> on_admitted;
  };

  // `self` and `origin` must outlive this object, and be complete by the first Follow().
  CoordinatorLink(const v1::Member& self, const v1::PeerRequest::Origin& origin,
                  absl::Duration peer_timeout, PeerControl& peers, EventLoop& loop, Hooks hooks);

  // Both fail the calls that are open to the previous coordinator.
  void Follow(const v1::Term& term);
  void Unfollow(const absl::Status& why);

  std::optional<v1::Term> term();
  // How the last try to join went.
  absl::Status join_outcome();

  // Unavailable if the coordinator cannot be reached.
  void Ask(v1::PeerRequest request, absl::Duration timeout, PeerReply reply);
  // Unavailable once the coordinator has been silent for the peer timeout, and until it answers.
  absl::Status CheckNotSilent();

  // Another daemon's liveness call has arrived. Returns the term to promise it, or 0.
  uint64_t OnAsked(MemberId asker_id);
  // Whether this daemon is free of its promise: the coordinator is unknown, has said that its
  // term has ended, or has been unheard for its peer timeout. A refused connection is not enough:
  // that may be a firewall's doing, while the coordinator lives and counts on the promise.
  bool HasLostCoordinator();
  // Runs `campaign` if HasLostCoordinator(), and promises nothing until that returns.
  absl::Status CampaignIfLost(absl::FunctionRef<absl::Status()> campaign);

 private:
  using Clock = EventLoop::Clock;

  void Join(uint64_t ticket);
  void OnJoinAnswered(uint64_t ticket, absl::StatusOr<v1::PeerResponse> response);
  void CheckHeartbeat();
  void Switch(std::optional<v1::Term> term, const absl::Status& outcome, Deferred& after)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteOutcome(const absl::Status& outcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ScheduleJoin(absl::Duration delay) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Duration Patience() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Duration Silence() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status SilenceError() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsLost() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const v1::Member& self_;
  const v1::PeerRequest::Origin& origin_;
  const absl::Duration peer_timeout_;
  PeerControl& peers_;
  EventLoop& loop_;
  const Hooks hooks_;

  Mutex mutex_;
  std::optional<v1::Term> term_ ABSL_GUARDED_BY(mutex_);
  absl::Status joined_ ABSL_GUARDED_BY(mutex_) = absl::UnavailableError("no join has been tried");
  bool has_logged_outcome_ ABSL_GUARDED_BY(mutex_) = false;
  uint64_t ticket_ ABSL_GUARDED_BY(mutex_) = 0;  // Only the latest Join's answer counts.
  Clock::time_point join_began_ ABSL_GUARDED_BY(mutex_);
  bool has_term_ended_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<Clock::time_point> silent_from_ ABSL_GUARDED_BY(mutex_);
  uint64_t admission_id_ ABSL_GUARDED_BY(mutex_) = 0;
  MemberId first_coordinator_id_ ABSL_GUARDED_BY(mutex_) = {};
  Clock::time_point heard_at_ ABSL_GUARDED_BY(mutex_);
  EventLoop::Timer heartbeat_due_ ABSL_GUARDED_BY(mutex_);
  bool is_campaigning_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<uint64_t, PeerReply> open_calls_ ABSL_GUARDED_BY(mutex_);
  uint64_t call_count_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ferry::server
