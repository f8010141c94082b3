#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "core/mutex.h"
#include "server/cluster/coordinator.h"
#include "server/cluster/coordinator_link.h"
#include "server/cluster/etcd.h"
#include "server/cluster/liveness.h"
#include "server/cluster/peer_control.h"
#include "server/runtime/event_loop.h"
#include "server/telemetry/traffic_meter.h"

namespace ferry::server {

class Election;

struct ClusterOptions {
  std::string node_name;
  // The coordinator's address. Without etcd, this daemon coordinates if that is empty or its own.
  std::string join;
  // If set, the daemons elect the coordinator there.
  Etcd* etcd = nullptr;
  absl::Duration peer_timeout = absl::Seconds(10);
};

// This daemon's place in its cluster: it either has the Coordinator, or a link to the daemon that
// has. A lone daemon is its own coordinator. Thread-safe.
class Cluster {
 public:
  Cluster(ClusterOptions options, PeerControl& peers, EventLoop& loop);
  ~Cluster();

  // Call before serving any RPC.
  void SetAddress(const std::string& address, v1::PeerRequest::Origin origin = {}) {
    self_.set_address(address);
    origin_ = std::move(origin);
  }

  // Call once RPCs are served. `first_try` gets the result of the first attempt. Joining is retried
  // and renewed until Stop(), so daemons may start in any order.
  void Join(Done first_try);

  // Call these before Join(). The callbacks must not block.
  // Runs whenever a coordinator with no record of this daemon has admitted it: at first, in each
  // new term, after a coordinator's restart, and after this daemon was declared lost.
  void OnAdmitted(std::function<void()> callback) { on_admitted_.push_back(std::move(callback)); }
  // Runs when this daemon begins a term as coordinator, and with null when that term ends.
  using TermCallback = std::function<void(const std::shared_ptr<Coordinator>&)>;
  void OnOwnTerm(TermCallback callback) { on_own_term_.push_back(std::move(callback)); }

  const v1::Member& self() const { return self_; }
  // Null unless this daemon coordinates.
  std::shared_ptr<Coordinator> coordinator();
  // Null unless the coordinator is elected.
  Etcd* etcd() const { return options_.etcd; }
  absl::Duration peer_timeout() const { return options_.peer_timeout; }
  PeerControl& peers() { return peers_; }
  Liveness& liveness() { return liveness_; }
  TrafficMeter& traffic() { return traffic_; }

  // On a member: how its last try to join went.
  absl::Status join_outcome() { return link_.join_outcome(); }
  // Unavailable if AskCoordinator() would most likely wait for its whole timeout.
  absl::Status CheckCoordinatorNotSilent() { return link_.CheckNotSilent(); }
  // Unavailable unless the coordinator of that term is the one whose word this daemon takes.
  absl::Status CheckTerm(uint64_t number);
  void Describe(v1::NodeStatus& status);

  // Unavailable if the coordinator cannot be reached.
  void AskCoordinator(v1::PeerRequest request, absl::Duration timeout, PeerReply reply);

  // Delivers `request` in order, retrying until a coordinator answers: a lost update would leave a
  // group's name taken. Runs no callbacks, unless this daemon has neither --join nor etcd.
  void TellCoordinator(v1::PeerRequest request);

  // Serves other daemons' membership, liveness and directory requests.
  void Serve(const v1::PeerRequest& request, PeerReply reply);
  // This daemon's coordinator, if another daemon's request is meant for it.
  absl::StatusOr<std::shared_ptr<Coordinator>> CoordinatorFor(const v1::PeerRequest& request);

  // Fails every pending peer call. With etcd it blocks, to end this daemon's term there.
  void Stop();

 private:
  std::shared_ptr<Coordinator> Lead(const v1::Term& term, const v1::Term& previous);
  void StepDown(const absl::Status& why);
  void OnEtcdError(const absl::Status& error);
  void ReportAdmission();
  void ReportFirstTry(const absl::Status& outcome);
  void SendNews();

  const ClusterOptions options_;
  PeerControl& peers_;
  EventLoop& loop_;
  v1::Member self_;
  v1::PeerRequest::Origin origin_;
  TrafficMeter traffic_;
  CoordinatorLink link_;
  Liveness liveness_;
  std::vector<std::function<void()>> on_admitted_;
  std::vector<TermCallback> on_own_term_;

  Mutex mutex_;
  std::shared_ptr<Coordinator> coordinator_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Election> election_ ABSL_GUARDED_BY(mutex_);
  Done first_try_ ABSL_GUARDED_BY(mutex_);
  std::deque<v1::PeerRequest> news_ ABSL_GUARDED_BY(mutex_);  // The front is in flight.
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;

  std::jthread election_thread_;
};

}  // namespace ferry::server
