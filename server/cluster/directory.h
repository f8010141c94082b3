#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "server/cluster/peer_control.h"
#include "server/runtime/deferred.h"
#include "server/runtime/event_loop.h"

namespace ferry::server {

// Refuses a bad name, rank or size.
absl::Status CheckClaim(const v1::PeerRequest::ClaimSeat& claim);

// The coordinator's list of groups. It brings ranks together into an epoch and keeps its name
// taken; a running epoch needs nothing more from it. peer.proto describes the requests. Any thread
// may use it.
class Directory {
 public:
  explicit Directory(EventLoop& loop) : loop_(loop) {}

  void ClaimSeat(const v1::PeerRequest::ClaimSeat& request, PeerReply reply);
  void WithdrawClaim(uint64_t claim_id);
  void Exchange(const v1::PeerRequest::Exchange& request, PeerReply reply);
  void Retire(uint64_t epoch_id, const absl::Status& error);

  // Drops a lost daemon's claims, and retires its epochs.
  void Forget(uint64_t member_id, const std::string& cause);

  // Fails whatever waits, now and later.
  void Stop();

 private:
  using Name = std::pair<std::string, std::string>;  // Namespace and group.

  struct Claim {
    v1::PeerRequest::ClaimSeat request;
    PeerReply reply;
    EventLoop::Timer deadline;
  };
  using Claims = std::map<int, Claim>;  // By rank.

  struct Formed {
    v1::PeerResponse AnswerFor(uint64_t member_id) const;

    v1::Epoch epoch;
    std::map<uint64_t, std::vector<uint64_t>> claim_ids;                      // By member.
    std::map<int, std::pair<v1::PeerRequest::Exchange, PeerReply>> exchange;  // By node.
  };

  // These need the lock.
  absl::Status CheckVacancy(const v1::PeerRequest::ClaimSeat& request, Deferred& after);
  void Settle(uint64_t claim_id, absl::StatusOr<v1::PeerResponse> answer, Deferred& after);
  void Form(const Name& name, Deferred& after);
  void RetireLocked(uint64_t epoch_id, const absl::Status& error, Deferred& after);

  void Expire(uint64_t claim_id);

  EventLoop& loop_;

  std::mutex mutex_;
  std::map<Name, Claims> forming_;
  std::map<uint64_t, std::pair<Name, int>> seat_of_claim_;
  std::map<Name, uint64_t> epoch_of_name_;
  std::map<uint64_t, Formed> formed_;
  std::set<uint64_t> withdrawn_;  // Lately, in case the claim is still on its way.
  bool stopped_ = false;
};

// "group 'name'", with the namespace if there is one.
std::string DescribeGroup(absl::string_view name_space, absl::string_view name);

// PeerLost, blaming the node's ranks.
absl::Status NodeLostError(const v1::Epoch& epoch, const v1::Epoch::Node& node,
                           absl::string_view cause);

}  // namespace ferry::server
