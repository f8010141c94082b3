#include "server/comm/p2p_matcher.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "core/limits.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::server {

struct P2pMatcher::Request {
  int rank() const { return is_send ? route.source : route.destination; }
  int peer() const { return is_send ? route.destination : route.source; }
  bool IsWaiting() const { return started && !settled; }

  Route route;
  bool is_send = false;
  Payload payload = Buffer();
  Reply<int> reply;
  bool started = false;
  bool offered = false;
  bool settled = false;
};

namespace {

// Pops a queue's first request, and erases the queue once empty, since tags are unbounded.
template <typename Queues>
auto PopFirst(Queues& queues, typename Queues::iterator queue) {
  auto first = std::move(queue->second.front());
  queue->second.pop_front();
  if (queue->second.empty()) queues.erase(queue);
  return first;
}

P2pMatcher::Payload ParcelOf(const v1::PeerRequest::Offer& offer) {
  if (!offer.refusal().empty()) return absl::InvalidArgumentError(offer.refusal());
  FERRY_ASSIGN_OR_RETURN(const DType dtype, FromProto(offer.dtype()));
  FERRY_ASSIGN_OR_RETURN(Shape shape, FromProto(offer.shape()));
  return P2pMatcher::Buffer{{nullptr, dtype, std::move(shape)}};
}

}  // namespace

P2pMatcher::P2pMatcher(Placement placement, EpochPeers peers, const GroupServices& services)
    : placement_(std::move(placement)),
      peers_(std::move(peers)),
      loop_(services.loop),
      blocking_(services.blocking) {}

void P2pMatcher::Open(std::unique_ptr<Queue> queue, std::shared_ptr<Transport> transport,
                      std::function<void(absl::Status)> end_epoch) {
  const MutexLock lock(mutex_);
  queue_ = std::move(queue);
  transport_ = std::move(transport);
  end_epoch_ = std::move(end_epoch);
}

void P2pMatcher::Close() {
  std::shared_ptr<Transport> destroyed_unlocked;
  const MutexLock lock(mutex_);
  destroyed_unlocked = std::move(transport_);
}

absl::StatusOr<P2pMatcher::RequestPtr> P2pMatcher::Reserve(Route route, bool is_send) {
  const auto request = std::make_shared<Request>(Request{route, is_send});
  MutexLock lock(mutex_);
  FERRY_RETURN_IF_ERROR(FindObstacle(route));
  // Refused calls open no task, so the limit on tasks does not bound them.
  const int64_t limit = int64_t{2} * kMaxOpenTasks * std::ssize(placement_.local_ranks());
  if (queued_count_ < limit) {
    ++queued_count_;
    ++unfinished_[request->rank()];
    (is_send ? sends_ : receives_)[route].push_back(request);
    return request;
  }
  lock.unlock();
  const absl::Status error =
      PeerLostError(absl::StrFormat("rank %d of %s ran past the limit of %d unanswered calls; %s",
                                    request->rank(), peers_.GroupName(), limit, kGroupRemedy),
                    {request->rank()});
  end_epoch_(error);
  return error;
}

void P2pMatcher::Start(const RequestPtr& request, Payload payload, Reply<int> reply) {
  Deferred after;
  const MutexLock lock(mutex_);
  request->payload = std::move(payload);
  request->reply = std::move(reply);
  request->started = true;
  const Route route = request->route;
  // A blocked receive has been dequeued already. A blocked send fails when its offer is refused.
  const absl::Status obstacle = request->is_send ? aborted_ : FindObstacle(route);
  if (!request->reply || !obstacle.ok()) Settle(*request, obstacle, after);
  request->is_send ? OfferNext(route, after) : Match(route.destination, route.tag, after);
}

void P2pMatcher::Interrupt(const RequestPtr& request, const absl::Status& reason) {
  MutexLock lock(mutex_);
  if (request->settled) return;
  const int peer = request->peer();
  const std::string call = absl::StrFormat(
      "%s %s with tag %d in %s", request->is_send ? "send to" : "recv from",
      peer == kAnyRank ? "any rank" : FormatRanks({peer}), request->route.tag, peers_.GroupName());
  lock.unlock();
  if (!absl::IsDeadlineExceeded(reason)) {
    return end_epoch_(
        PeerLostError(absl::StrFormat("rank %d gave up its %s (%s); %s", request->rank(), call,
                                      reason.message(), kGroupRemedy),
                      {request->rank()}));
  }
  end_epoch_(TimeoutError(
      absl::StrFormat("rank %d's %s: %s; check that the other rank makes the matching call, and %s",
                      request->rank(), call, reason.message(), kGroupRemedy),
      peer == kAnyRank ? std::vector<int>() : std::vector{peer}));
}

bool P2pMatcher::Withdraw(int rank, const absl::Status& error) {
  Deferred after;
  const MutexLock lock(mutex_);
  int64_t unmet = 0;
  for (const auto& [route, requests] : receives_) {
    if (route.destination == rank) unmet += std::ranges::count(requests, true, &Request::IsWaiting);
  }
  if (unfinished_[rank] > unmet) return false;
  left_.emplace(rank, error);
  FailWhatIsStuck(after);
  return true;
}

void P2pMatcher::OfferNext(const Route& route, Deferred& after) {
  const auto queue = sends_.find(route);
  if (queue == sends_.end()) return;
  const RequestPtr& first = queue->second.front();
  if (!first->started || std::exchange(first->offered, true)) return;
  after.Add([self = shared_from_this(), first] { self->MakeOffer(first); });
}

void P2pMatcher::MakeOffer(const RequestPtr& send) {
  const Route& route = send->route;
  auto on_answer = [self = shared_from_this(), send](const absl::StatusOr<uint64_t>& link_tag) {
    self->OnAnswer(send, link_tag);
  };
  if (IsLocal(route.destination)) return Admit({route, send->payload, std::move(on_answer)});
  v1::PeerRequest::Offer offer;
  offer.set_source_rank(route.source);
  offer.set_destination_rank(route.destination);
  offer.set_tag(route.tag);
  if (send->payload.ok()) {
    offer.set_dtype(ToProto(send->payload->dtype));
    *offer.mutable_shape() = ToProto(send->payload->shape);
  } else {
    offer.set_refusal(Printable(send->payload.status().message(), 400));
  }
  peers_.Offer(placement_.NodeOf(route.destination), std::move(offer), std::move(on_answer));
}

void P2pMatcher::HearOffer(const v1::PeerRequest::Offer& offer, Reply<uint64_t> reply) {
  const int source = offer.source_rank();
  if (source < 0 || source >= placement_.size || IsLocal(source) ||
      !IsLocal(offer.destination_rank())) {
    return reply(absl::DataLossError("a peer offered a send whose ranks are on other nodes"));
  }
  Admit({{offer.destination_rank(), offer.tag(), source}, ParcelOf(offer), std::move(reply)});
}

void P2pMatcher::Admit(Offer offer) {
  Deferred after;
  const MutexLock lock(mutex_);
  const Route route = offer.route;
  absl::Status obstacle = FindObstacle(route);
  if (offers_.contains(route)) obstacle.Update(absl::DataLossError("the offer was made twice"));
  if (!obstacle.ok()) return after.Reply(std::move(offer.answer), obstacle);
  offers_.emplace(route, std::move(offer));
  Match(route.destination, route.tag, after);
}

void P2pMatcher::Match(int destination, int64_t tag, Deferred& after) {
  auto next = offers_.lower_bound({destination, tag, 0});
  while (next != offers_.end() && next->first.destination == destination &&
         next->first.tag == tag) {
    const auto offer = next++;
    if (RequestPtr receive = TakeReceive(offer->first)) {
      Dispatch({std::move(offers_.extract(offer).mapped()), std::move(receive)}, after);
    }
  }
}

P2pMatcher::RequestPtr P2pMatcher::TakeReceive(const Route& route) {
  auto queue = receives_.find(route);
  if (queue == receives_.end()) queue = receives_.find({route.destination, route.tag, kAnyRank});
  if (queue == receives_.end() || !queue->second.front()->started) return nullptr;
  --queued_count_;
  RequestPtr receive = PopFirst(receives_, queue);
  receive->route.source = route.source;
  return receive;
}

absl::Status P2pMatcher::CheckAgreement(const Offer& offer, const Payload& wanted) const {
  const Payload& sent = offer.payload;
  if (sent.ok() && wanted.ok() && sent->dtype == wanted->dtype && sent->shape == wanted->shape) {
    return absl::OkStatus();
  }
  std::string message = absl::StrFormat(
      "ranks disagree on a message with tag %d in %s: ", offer.route.tag, peers_.GroupName());
  std::set<int> blamed;
  const auto tell = [&](int rank, absl::string_view call, const Payload& own,
                        const Payload& other) {
    absl::StrAppend(&message, "rank ", rank,
                    own.ok()
                        ? absl::StrCat(" called ", call, "(", FormatTensor(own->dtype, own->shape))
                        : " had a call refused (" + Printable(own.status().message(), 400),
                    "); ");
    if (other.ok() || !own.ok()) blamed.insert(rank);
  };
  tell(offer.route.source, "send", sent, wanted);
  tell(offer.route.destination, "recv", wanted, sent);
  return MismatchError(message + "both must give the same dtype and shape",
                       std::vector(blamed.begin(), blamed.end()));
}

void P2pMatcher::Dispatch(Delivery delivery, Deferred& after) {
  const absl::Status agreed = CheckAgreement(delivery.offer, delivery.receive->payload);
  const int node = placement_.NodeOf(delivery.offer.route.source);
  if (!agreed.ok()) {
    Settle(*delivery.receive, agreed, after);
    after.Reply(std::move(delivery.offer.answer), agreed);
  } else if (node == placement_.self) {
    after.Add(
        [this, delivery = std::move(delivery)]() mutable { CopyLocally(std::move(delivery)); });
  } else {
    if (!inbound_.contains(node)) {
      blocking_.Run([self = shared_from_this(), node] { self->ReceiveFrom(node); });
    }
    inbound_[node].push_back(std::move(delivery));
  }
}

void P2pMatcher::CopyLocally(Delivery delivery) {
  const Buffer& from = *delivery.offer.payload;
  const Buffer& to = *delivery.receive->payload;
  CopyKernel kernel = {{{from.data, {to.data}, from.bytes()}}};
  Device* const gpu = to.gpu != nullptr ? to.gpu : from.gpu;
  absl::StatusOr<std::shared_ptr<Queue>> queue = queue_;
  if (gpu != nullptr) queue = gpu->NewQueue();

  auto finish = [self = shared_from_this(),
                 delivery = std::move(delivery)](const absl::Status& copied) mutable {
    const absl::Status outcome = copied.ok() ? copied : self->AwaitCause(copied);
    self->Finish(*delivery.receive, outcome);
    delivery.offer.answer(outcome.ok() ? absl::StatusOr<uint64_t>(0) : outcome);
  };
  auto done = [&blocking = blocking_,
               finish = std::move(finish)](const absl::Status& copied) mutable {
    if (copied.ok()) return finish(copied);
    blocking.Run([finish = std::move(finish), copied]() mutable { finish(copied); });
  };
  queue.ok() ? (*queue)->Launch(std::move(kernel), stop_.get_token(), std::move(done))
             : done(queue.status());
}

// Receives from `node` serially: the messages share one link, and the sender needs one thread.
void P2pMatcher::ReceiveFrom(int node) {
  MutexLock lock(mutex_);
  for (std::deque<Delivery>& waiting = inbound_.at(node); !waiting.empty(); lock.lock()) {
    Delivery delivery = std::move(waiting.front());
    waiting.pop_front();
    const uint64_t link_tag = next_link_tag_++;
    const absl::Status aborted = aborted_;
    lock.unlock();
    delivery.offer.answer(aborted.ok() ? absl::StatusOr<uint64_t>(link_tag) : aborted);
    const TensorView& to = *delivery.receive->payload;
    Finish(*delivery.receive, Transfer(link_tag, {}, {{node, to.data, to.bytes()}}));
  }
  inbound_.erase(node);
}

void P2pMatcher::OnAnswer(const RequestPtr& send, const absl::StatusOr<uint64_t>& link_tag) {
  Deferred after;
  const MutexLock lock(mutex_);
  const int node = placement_.NodeOf(send->route.destination);
  if (aborted_.ok()) {
    --queued_count_;
    PopFirst(sends_, sends_.find(send->route));
    // Go through the event loop: sends that are answered synchronously would recurse without bound.
    if (sends_.contains(send->route)) {
      loop_.After(absl::ZeroDuration(), [self = shared_from_this(), route = send->route] {
        Deferred offers;
        const MutexLock relock(self->mutex_);
        self->OfferNext(route, offers);
      });
    }
  }
  const absl::Status& answer = link_tag.status();
  if (node == placement_.self || absl::IsFailedPrecondition(answer) || send->settled ||
      !RanksAtFault(answer).empty()) {
    return Settle(*send, answer, after);
  }
  blocking_.Run([self = shared_from_this(), send, node, link_tag] {
    self->Finish(
        *send,
        link_tag.ok()
            ? self->Transfer(*link_tag, {{node, send->payload->data, send->payload->bytes()}}, {})
            : self->AwaitCause(WithRanksAtFault(link_tag.status(), {node})));
  });
}

absl::Status P2pMatcher::Transfer(uint64_t link_tag, absl::Span<const Transport::Send> sends,
                                  absl::Span<const Transport::Receive> receives) {
  MutexLock lock(mutex_);
  FERRY_RETURN_IF_ERROR(aborted_);
  const std::shared_ptr<Transport> transport = transport_;
  lock.unlock();
  const absl::Status moved = transport == nullptr
                                 ? absl::CancelledError("the links have closed")
                                 : transport->Transfer(link_tag, sends, receives, kNoTimeout);
  return moved.ok() ? moved : AwaitCause(moved);
}

absl::Status P2pMatcher::AwaitCause(const absl::Status& symptom) {
  MutexLock lock(mutex_);
  if (on_abort_.wait_for(lock, kCauseDelay, [this] {
        mutex_.AssertHeld();
        return !aborted_.ok();
      }))
    return aborted_;
  lock.unlock();
  const absl::Status cause = peers_.BlameLink(symptom);
  end_epoch_(cause);
  return cause;
}

void P2pMatcher::Finish(Request& request, const absl::Status& outcome) {
  Deferred after;
  const MutexLock lock(mutex_);
  Settle(request, outcome, after);
}

void P2pMatcher::Settle(Request& request, const absl::Status& outcome, Deferred& after) {
  if (std::exchange(request.settled, true)) return;
  --unfinished_[request.rank()];
  if (!request.reply) return;
  after.Reply(std::move(request.reply),
              outcome.ok() ? absl::StatusOr<int>(request.route.source) : outcome);
}

absl::Status P2pMatcher::FindObstacle(const Route& route) const {
  FERRY_RETURN_IF_ERROR(aborted_);
  for (const int rank : {route.source, route.destination}) {
    if (const auto left = left_.find(rank); left != left_.end()) return left->second;
  }
  const bool alone = !left_.empty() && std::ssize(left_) == placement_.size - 1;
  return route.source == kAnyRank && alone ? left_.begin()->second : absl::OkStatus();
}

void P2pMatcher::HearEnd(const Ending& ending) {
  Deferred after;
  const MutexLock lock(mutex_);
  if (ending.from_sequence) {
    for (const int rank : RanksAtFault(ending.error)) left_.emplace(rank, ending.error);
  } else {
    aborted_.Update(ending.error);
    on_abort_.notify_all();
    stop_.request_stop();
  }
  FailWhatIsStuck(after);
}

// Fails the requests that can no longer be matched. A request whose bytes are moving is skipped,
// and fails only once its copy has stopped.
void P2pMatcher::FailWhatIsStuck(Deferred& after) {
  for (auto next = offers_.begin(); next != offers_.end();) {
    const auto offer = next++;
    const absl::Status obstacle = FindObstacle(offer->first);
    if (!obstacle.ok()) after.Reply(std::move(offers_.extract(offer).mapped().answer), obstacle);
  }
  const auto fail = [&](const std::deque<RequestPtr>& requests, const absl::Status& obstacle) {
    mutex_.AssertHeld();
    if (obstacle.ok()) return false;
    for (const RequestPtr& request : requests) {
      const bool answered_here = request->offered && IsLocal(request->route.destination);
      if (request->started && !answered_here) Settle(*request, obstacle, after);
    }
    queued_count_ -= std::ssize(requests);
    return true;
  };
  std::erase_if(receives_, [&](auto& queue) {
    mutex_.AssertHeld();
    return fail(queue.second, FindObstacle(queue.first));
  });
  // A send to a rank that has left may have been received first, which only its answer can tell.
  std::erase_if(sends_, [&](auto& queue) {
    mutex_.AssertHeld();
    return fail(queue.second, aborted_);
  });
}

}  // namespace ferry::server
