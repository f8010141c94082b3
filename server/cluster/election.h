// Chooses the coordinator through etcd. The cluster's keys there are:
//
//   leader               the v1::Term. It outlives its lease, so a new daemon can find a leader
//                        that has only lost etcd.
//   stranded/TERM/ID     a daemon that cannot reach that term's leader, though its lease is fresh
//   ledger/...           see server/weights/catalog/ledger.h
//
// One failover: the leader dies, and its heartbeats stop for the peer timeout. The members read
// `leader`, see its lease lapse, and try to replace the key by compare-and-swap. One succeeds, and
// the others read the new term and join. A leader that reaches etcd but not its members would hold
// on for ever, so it resigns when more daemons are stranded than are with it.
#pragma once

#include <functional>
#include <memory>
#include <stop_token>

#include "core/mutex.h"
#include "server/cluster/coordinator.h"
#include "server/cluster/coordinator_link.h"
#include "server/cluster/etcd.h"

namespace ferry::server {

inline constexpr char kLeaderKey[] = "leader";

// `leader`'s value, and its inverse. Parsing ignores fields that a later release has added.
std::string PrintTerm(const v1::Term& term);
absl::StatusOr<v1::Term> ParseTerm(const std::string& text);

class Election {
 public:
  struct Hooks {
    std::function<std::shared_ptr<Coordinator>(const v1::Term&, const v1::Term& previous)> lead;
    std::function<void(const absl::Status& why)> step_down;
    // A call to etcd has failed.
    std::function<void(const absl::Status&)> on_error;
  };

  Election(v1::Member self, absl::Duration peer_timeout, Etcd& etcd, CoordinatorLink& link,
           Hooks hooks);

  // Takes part until `stop` is requested, and then resigns. Calls the hooks on this thread.
  void Run(const std::stop_token& stop);

  // Any thread may call these.
  void OnInvited(const v1::Term& term);
  absl::Status etcd_outcome();

 private:
  using Clock = EventLoop::Clock;

  absl::Status Observe();
  absl::Status Campaign(const Etcd::Entry& record, const v1::Term& last);
  absl::Status ReportStranded(const Etcd::Entry& record, const v1::Term& term);
  absl::Status Renew(Clock::time_point began);
  void StepDown(const std::string& why);
  void Resign(const std::string& why);
  void NoteOutcome(const absl::Status& outcome);

  const v1::Member self_;
  const absl::Duration peer_timeout_;
  Etcd& etcd_;
  CoordinatorLink& link_;
  const Hooks hooks_;

  // Only Run()'s thread uses these.
  std::shared_ptr<Coordinator> coordinator_;  // While this daemon leads.
  uint64_t highest_term_ = 0;
  Clock::time_point elected_at_;
  Clock::time_point renewed_until_;
  Clock::time_point abstains_until_;
  uint64_t stranded_term_ = 0;
  int64_t stranded_lease_id_ = 0;

  Mutex mutex_;
  absl::Status etcd_outcome_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::Term> invitation_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ferry::server
