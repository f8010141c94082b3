#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <stop_token>

#include "core/mutex.h"
#include "server/comm/epoch_peers.h"
#include "server/comm/group_services.h"
#include "server/comm/placement.h"
#include "server/device/device.h"
#include "server/runtime/deferred.h"
#include "server/transport/transport.h"

namespace ferry::server {

// The sends and receives of one epoch, on one node. Each *route* has a queue of sends at its
// source's node, and one of receives at its destination's. The first send is *offered* to the
// destination's node, which answers when a receive has met it. Only then do bytes move, so a
// waiting call holds no thread, and Gloo is never sent a size that it does not expect.
//
// Any thread may call any method. None blocks, and callbacks run outside the lock.
class P2pMatcher : public std::enable_shared_from_this<P2pMatcher> {
 public:
  static constexpr int kAnyRank = -1;  // As a receive's source.

  struct Route {
    auto operator<=>(const Route&) const = default;

    int destination = 0;
    int64_t tag = 0;
    int source = 0;
  };

  // Bytes that go to or from another node must be on the host.
  struct Buffer : TensorView {
    Device* gpu = nullptr;
  };

  // A call's tensor, or why the call was refused.
  using Payload = absl::StatusOr<Buffer>;

  // One send or receive.
  struct Request;
  using RequestPtr = std::shared_ptr<Request>;

  P2pMatcher(Placement placement, EpochPeers peers, const GroupServices& services);

  // Call before any send or receive. `end_epoch` must lead to HearEnd().
  void Open(std::unique_ptr<Queue> queue, std::shared_ptr<Transport> transport,
            std::function<void(absl::Status)> end_epoch);

  // Lets go of the links, once the epoch is aborted or all local ranks have left.
  void Close();

  // Gives a call its place on its route. It must be followed by Start() or by Interrupt().
  absl::StatusOr<RequestPtr> Reserve(Route route, bool is_send);

  // Replies with the source rank. `reply` is null for a refusal, whose rank does not wait.
  void Start(const RequestPtr& request, Payload payload, Reply<int> reply);

  // A call was cancelled or missed its deadline. Unless it has finished, the epoch is aborted.
  void Interrupt(const RequestPtr& request, const absl::Status& reason);

  // For a rank that leaves. If all its unfinished calls are receives that no send has met, this
  // fails them and returns true. Otherwise the epoch must be aborted.
  bool Withdraw(int rank, const absl::Status& error);

  // From another node. The reply has the tag under which to send the bytes.
  void HearOffer(const v1::PeerRequest::Offer& offer, Reply<uint64_t> reply);

  void HearEnd(const Ending& ending);

 private:
  struct Offer {
    Route route;
    Payload payload;  // With no data if it is from another node.
    Reply<uint64_t> answer;
  };
  // An offer and the receive that it has met.
  struct Delivery {
    Offer offer;
    RequestPtr receive;
  };
  using Queues = std::map<Route, std::deque<RequestPtr>>;

  void MakeOffer(const RequestPtr& send);
  void Admit(Offer offer);
  void OnAnswer(const RequestPtr& send, const absl::StatusOr<uint64_t>& link_tag);
  void CopyLocally(Delivery delivery);
  void ReceiveFrom(int node);
  absl::Status Transfer(uint64_t link_tag, absl::Span<const Transport::Send> sends,
                        absl::Span<const Transport::Receive> receives);
  absl::Status AwaitCause(const absl::Status& symptom);
  void Finish(Request& request, const absl::Status& outcome);
  absl::Status CheckAgreement(const Offer& offer, const Payload& wanted) const;
  bool IsLocal(int rank) const { return placement_.NodeOf(rank) == placement_.self; }

  absl::Status FindObstacle(const Route& route) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OfferNext(const Route& route, Deferred& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Match(int destination, int64_t tag, Deferred& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  RequestPtr TakeReceive(const Route& route) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Dispatch(Delivery delivery, Deferred& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Settle(Request& request, const absl::Status& outcome, Deferred& after)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailWhatIsStuck(Deferred& after) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Placement placement_;
  EpochPeers peers_;
  EventLoop& loop_;
  BlockingPool& blocking_;
  std::shared_ptr<Queue> queue_;
  std::function<void(absl::Status)> end_epoch_;
  std::stop_source stop_;

  Mutex mutex_;
  std::condition_variable on_abort_;
  std::shared_ptr<Transport> transport_ ABSL_GUARDED_BY(mutex_);
  Queues sends_ ABSL_GUARDED_BY(mutex_);
  Queues receives_ ABSL_GUARDED_BY(mutex_);
  std::map<Route, Offer> offers_ ABSL_GUARDED_BY(mutex_);  // Not yet matched.
  // By sending node; one thread serves each.
  std::map<int, std::deque<Delivery>> inbound_ ABSL_GUARDED_BY(mutex_);
  std::map<int, int64_t> unfinished_ ABSL_GUARDED_BY(mutex_);  // By local rank.
  std::map<int, absl::Status> left_ ABSL_GUARDED_BY(mutex_);   // By rank.
  absl::Status aborted_ ABSL_GUARDED_BY(mutex_);
  int64_t queued_count_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t next_link_tag_ ABSL_GUARDED_BY(mutex_) = kFirstSendTag;
};

}  // namespace ferry::server
