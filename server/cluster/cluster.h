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

// For members to find a coordinator that has restarted: five of their retries.
inline constexpr absl::Duration kSettlingTime = absl::Milliseconds(500);

struct ClusterOptions {
  std::string node_name;
  // The coordinator. If empty, or if it turns out to be our own address, that is us.
  std::string join;
  absl::Duration peer_timeout = absl::Seconds(10);
};

// This daemon's place among the others. A lone daemon is a cluster, and its own coordinator. Any
// thread may use it.
class Cluster {
 public:
  Cluster(ClusterOptions options, PeerControl& peers, EventLoop& loop);

  // Before any call is served.
  void SetAddress(const std::string& address, v1::PeerRequest::Origin origin = {}) {
    self_.set_address(address);
    origin_ = std::move(origin);
  }

  // Once calls are served. It reports how the first try went, and keeps trying, and repeating
  // itself, until Stop(); so daemons may start in any order.
  void Join(Done first_try);

  // Before Join(). `callback` runs whenever the coordinator has admitted this daemon and knew
  // nothing of it: at first, after a restart, or after taking it for lost. It must not block.
  void OnAdmitted(std::function<void()> callback) { on_admitted_.push_back(std::move(callback)); }

  const v1::Member& self() const { return self_; }
  bool is_coordinator() const { return is_coordinator_; }

  // On the coordinator: itself, and then the others by name.
  std::vector<v1::Member> Members();
  // On a member: how its last try to join went.
  absl::Status join_outcome();
  // A coordinator that is known to have had a predecessor gives the members a moment to tell it
  // what they have. It forms no group before this time.
  EventLoop::Clock::time_point settled_at() const;
  void NoteRestart() { has_restarted_ = true; }
  int64_t directory_size() { return directory_.size(); }
  absl::Duration peer_timeout() const { return options_.peer_timeout; }
  PeerControl& peers() { return peers_; }
  Liveness& liveness() { return liveness_; }
  TrafficMeter& traffic() { return traffic_; }

  // Unavailable if the coordinator cannot be reached.
  void AskCoordinator(v1::PeerRequest request, absl::Duration timeout, PeerReply reply);

  // For news that must arrive, or a name would stay taken. It goes in order, and each is repeated
  // until it has been heard. Unless this is the coordinator, it calls nothing back.
  void TellCoordinator(v1::PeerRequest request);

  // Serves all peers' requests but those for a running epoch.
  void Serve(const v1::PeerRequest& request, PeerReply reply);

  // Answers every call that it holds.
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
  std::atomic<uint64_t> first_coordinator_id_ = 0;
  std::vector<std::function<void()>> on_admitted_;

  Mutex mutex_;
  std::map<uint64_t, Admitted> members_ ABSL_GUARDED_BY(mutex_);  // The others, if we coordinate.
  std::deque<v1::PeerRequest> news_ ABSL_GUARDED_BY(mutex_);      // The first is on its way.
  std::optional<uint64_t> admission_id_ ABSL_GUARDED_BY(mutex_);  // Our own.
  std::deque<Lost> lost_ ABSL_GUARDED_BY(mutex_);                 // The last few.
  absl::Status joined_ ABSL_GUARDED_BY(mutex_) = absl::UnknownError("it has not asked yet");
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ferry::server
