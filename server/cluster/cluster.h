#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include "core/mutex.h"
#include "server/cluster/directory.h"
#include "server/cluster/liveness.h"
#include "server/cluster/peer_control.h"
#include "server/runtime/event_loop.h"
#include "server/telemetry/traffic_meter.h"

namespace ferry::server {

// How long a restarted coordinator waits for members to rejoin: five of their retries.
inline constexpr absl::Duration kSettlingTime = absl::Milliseconds(500);

struct ClusterOptions {
  std::string node_name;
  // The coordinator's address. This daemon coordinates if the address is empty or its own.
  std::string join;
  absl::Duration peer_timeout = absl::Seconds(10);
};

// This daemon's cluster membership and, on the coordinator, the list of members. A lone daemon is
// its own coordinator. Thread-safe.
class Cluster {
 public:
  Cluster(ClusterOptions options, PeerControl& peers, EventLoop& loop);

  // Call before serving any RPC.
  void SetAddress(const std::string& address, v1::PeerRequest::Origin origin = {}) {
    self_.set_address(address);
    origin_ = std::move(origin);
  }

  // Call once RPCs are served. `first_try` gets the result of the first attempt. Joining is retried
  // and renewed until Stop(), so daemons may start in any order.
  void Join(Done first_try);

  // Call before Join(). `callback` runs whenever the coordinator admits this daemon as a new
  // member: at first, after a coordinator restart, or after it was declared lost. Must not block.
  void OnAdmitted(std::function<void()> callback) { on_admitted_.push_back(std::move(callback)); }

  const v1::Member& self() const { return self_; }
  bool is_coordinator() const { return is_coordinator_; }

  // On the coordinator: itself, and then the others by name.
  std::vector<v1::Member> Members();
  // On a member: how its last try to join went.
  absl::Status join_outcome();
  // A restarted coordinator forms no group before this time, so that members can first report the
  // epochs that they still run.
  EventLoop::Clock::time_point settled_at() const;
  void NoteRestart() { has_restarted_ = true; }
  int64_t directory_size() { return directory_.size(); }
  absl::Duration peer_timeout() const { return options_.peer_timeout; }
  PeerControl& peers() { return peers_; }
  Liveness& liveness() { return liveness_; }
  TrafficMeter& traffic() { return traffic_; }

  // Unavailable if the coordinator cannot be reached.
  void AskCoordinator(v1::PeerRequest request, absl::Duration timeout, PeerReply reply);

  // Delivers `request` in order, retrying until the coordinator answers: a lost update would leave
  // a group's name taken. Runs no callbacks, unless this daemon is the coordinator.
  void TellCoordinator(v1::PeerRequest request);

  // Serves other daemons' membership, liveness and directory requests.
  void Serve(const v1::PeerRequest& request, PeerReply reply);

  // Fails every pending peer call.
  void Stop();

 private:
  using Origin = v1::PeerRequest::Origin;
  struct Admitted {
    v1::Member member;
    Origin origin;
    uint64_t admission_id = 0;
  };
  struct Lost {
    v1::Member member;
    std::string cause;
    EventLoop::Clock::time_point time;
  };
  v1::PeerResponse ListMembers();
  void OnJoinAnswered(const absl::StatusOr<v1::PeerResponse>& response);
  void SendNews();
  void Coordinate(const v1::PeerRequest& request, PeerReply reply);
  void Admit(const v1::Member& member, const Origin& origin, Done done);
  absl::Status CheckNetworks(const v1::Member& member, const Origin& origin)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Remove(const v1::Member& member, const std::string& cause);
  v1::PeerResponse AdmissionOf(const v1::Member& member);

  const ClusterOptions options_;
  PeerControl& peers_;
  EventLoop& loop_;
  v1::Member self_;
  Origin origin_;
  TrafficMeter traffic_;
  Liveness liveness_;
  Directory directory_;
  const EventLoop::Clock::time_point started_ = EventLoop::Clock::now();
  std::atomic<bool> is_coordinator_;
  std::atomic<bool> has_restarted_ = false;
  std::atomic<MemberId> first_coordinator_id_ = MemberId{};
  std::vector<std::function<void()>> on_admitted_;

  Mutex mutex_;
  std::map<MemberId, Admitted> members_ ABSL_GUARDED_BY(mutex_);  // On the coordinator.
  std::deque<v1::PeerRequest> news_ ABSL_GUARDED_BY(mutex_);      // The front is in flight.
  std::optional<uint64_t> admission_id_ ABSL_GUARDED_BY(mutex_);  // This daemon's.
  std::deque<Lost> lost_ ABSL_GUARDED_BY(mutex_);                 // Recently lost members.
  absl::Status joined_ ABSL_GUARDED_BY(mutex_) = absl::UnknownError("no join has been tried");
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ferry::server
