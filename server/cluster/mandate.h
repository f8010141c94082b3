// Whether an elected leader may act: it must stop before another daemon can take over.
//
// A daemon takes over only if the leader's etcd lease has lapsed *and* the daemon has lost the
// leader. So either of two things gives the leader its mandate: a fresh renewal of the lease, or a
// standing *promise* from every member. A member promises, each time it answers the leader's
// heartbeat, to start no election for a peer timeout. Promises keep a cluster going without etcd.
#pragma once

#include <chrono>
#include <map>
#include <set>
#include <string>

namespace ferry::server {

// Has no thread, clock or lock of its own. Members go by address, so that a restarted daemon takes
// the place of the one before it.
class Mandate {
 public:
  using Instant = std::chrono::steady_clock::time_point;
  using Period = Instant::duration;

  explicit Mandate(Period peer_timeout) : peer_timeout_(peer_timeout) {}

  // The member has answered a heartbeat that was sent at `asked`.
  void OnPromise(const std::string& address, Instant asked);
  // The member's connections were closed or refused.
  void OnExited(const std::string& address);

  // A renewal that began at `began` has succeeded, and holds until `until`. `has_stranded`: some
  // daemon that reaches etcd says that it cannot reach the leader, and so has promised nothing.
  void OnRenewed(Instant began, Instant until, bool has_stranded);
  void OnRenewalFailed(Instant began);

  bool Holds(Instant now) const;

 private:
  void Forget(const std::string& address);
  void NoteAwake(Instant now);

  const Period peer_timeout_;
  Instant renewed_until_ = Instant::min();
  Instant awake_until_ = Instant::min();
  bool has_stranded_ = false;
  std::map<std::string, Instant> promised_until_;
  std::set<std::pair<Instant, std::string>> by_end_;  // The same promises.
  std::map<std::string, Instant> silent_since_;       // Those whose promises have been forgotten.
  std::set<std::string> exited_;                      // Since the last renewal.
};

}  // namespace ferry::server
