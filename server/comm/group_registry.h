#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "proto/groups.pb.h"
#include "server/comm/group.h"
#include "server/comm/group_services.h"
#include "server/exec/client.h"

namespace ferry::server {

// A client's place in a group.
struct Seat {
  int rank() const { return group->placement().local_ranks()[index]; }

  std::shared_ptr<Group> group;
  int index = 0;
  absl::Duration timeout;
  Backend gpu_backend = Backend::kNccl;
};

// This node's groups, and which client sits where. Any thread may use it.
class GroupRegistry {
 public:
  explicit GroupRegistry(GroupServices services) : services_(std::move(services)) {}

  // Replies with the seat's id once the group is ready. The seat is given up when the client ends,
  // or if `hung_up` is requested first, since no one could then use it or leave it.
  void Join(const std::shared_ptr<Client>& client, const v1::JoinGroupRequest& request,
            const std::stop_token& hung_up, Reply<uint64_t> reply);

  // NotFound unless the seat is this client's.
  absl::StatusOr<Seat> Find(const Client& client, uint64_t seat_id);
  absl::Status Leave(const Client& client, uint64_t seat_id);

  // Null once the epoch has closed.
  std::shared_ptr<Group> FindEpoch(uint64_t epoch_id);
  std::vector<std::shared_ptr<Group>> All();

  // After all clients have ended: gives the groups a moment to close in good order, and then aborts
  // them.
  void Close();

 private:
  // From the request to join until the seat is given up. Its id is also that of its claim.
  struct Entry {
    absl::Duration Waited() const { return absl::FromChrono(EventLoop::Clock::now() - since); }

    std::shared_ptr<Client> owner;
    uint64_t end_hook = 0;
    v1::PeerRequest::ClaimSeat claim;
    EventLoop::Clock::time_point since;
    Reply<uint64_t> reply;  // Null once the client has its answer.
    Seat seat;              // With no group until the coordinator has formed one.
  };

  void Claim(uint64_t id);
  void OnClaimAnswered(uint64_t id, const absl::StatusOr<v1::PeerResponse>& response);
  absl::Status StartGroup(const v1::Epoch& epoch);
  void AnswerJoin(uint64_t id, const absl::Status& outcome);
  void AbandonJoin(uint64_t id);
  void Vacate(uint64_t id, const std::string& cause);

  const GroupServices services_;

  std::mutex mutex_;
  std::condition_variable group_closed_;
  std::map<uint64_t, Entry> entries_;
  std::map<uint64_t, std::shared_ptr<Group>> groups_;  // By epoch.
};

}  // namespace ferry::server
