#include "server/comm/group.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "core/limits.h"
#include "core/text.h"
#include "core/wire.h"
#include "server/comm/ccl/ccl_communicator.h"
#include "server/comm/host/host_communicator.h"
#include "server/comm/inline_payload.h"
#include "server/comm/links.h"
#include "server/device/cpu/cpu_queue.h"
#include "server/runtime/log.h"
#include "server/transport/metered_transport.h"

namespace ferry::server {
namespace {

// Generous, since a slower node may be in a large transfer. Liveness detects a lost one sooner.
constexpr absl::Duration kLongestClosing = absl::Minutes(10);

// Refused calls open no task, so the limit on tasks does not bound them.
constexpr uint64_t kMaxRoundsAhead = uint64_t{2} * kMaxOpenTasks;

std::shared_ptr<Transport> Metered(std::shared_ptr<Transport> links, const v1::Epoch& epoch,
                                   Cluster& cluster) {
  std::vector<std::atomic<int64_t>*> counters;
  for (const v1::Epoch::Node& node : epoch.nodes()) {
    counters.push_back(
        &cluster.traffic().Counter(node.member().name(), TrafficMeter::Purpose::kGroups));
  }
  return std::make_shared<MeteredTransport>(std::move(links), std::move(counters));
}

void LogAbort(const v1::Epoch& epoch, const absl::Status& cause) {
  Log(Severity::kInfo, cause.message(),
      {{"event", "group_failed"},
       {"namespace", epoch.namespace_()},
       {"group", epoch.group()},
       {"ranks", absl::StrJoin(RanksAtFault(cause), ",")}});
}

}  // namespace

Group::Group(const GroupServices& services, v1::Epoch epoch, Placement placement,
             absl::AnyInvocable<void()> on_closed)
    : services_(services),
      placement_(std::move(placement)),
      peers_(services.cluster, services.loop, std::move(epoch)),
      addresses_(placement_.self, placement_.node_count(),
                 std::bind_front(&EpochPeers::PassAddresses, &peers_)),
      name_(peers_.GroupName()),
      matcher_(std::make_shared<P2pMatcher>(placement_, peers_, services)),
      shared_results_(services.memory),
      on_closed_(std::move(on_closed)),
      progress_(placement_.local_ranks().size()) {}

std::function<void(absl::Status)> Group::Aborter() {
  return [weak = weak_from_this()](absl::Status error) {
    if (const auto self = weak.lock()) self->End({std::move(error)});
  };
}

void Group::Start(absl::Duration timeout, Done on_ready) {
  if (placement_.node_count() == 1) return Link(std::move(on_ready));
  const auto abort = Aborter();
  {
    const MutexLock lock(mutex_);
    watchdog_ = services_.loop.After(timeout, [abort, name = name_] {
      abort(absl::DeadlineExceededError("the daemons of " + name +
                                        " did not link up; check their logs"));
    });
  }
  peers_.PassEpochOn();
  peers_.Watch(abort);
  services_.blocking.Run([self = shared_from_this(), on_ready = std::move(on_ready)]() mutable {
    self->Link(std::move(on_ready));
  });
}

absl::StatusOr<std::shared_ptr<Transport>> Group::OpenBackends() {
  FERRY_ASSIGN_OR_RETURN(auto collective_queue, services_.memory.host().NewQueue());
  FERRY_ASSIGN_OR_RETURN(auto mail_queue, services_.memory.host().NewQueue());
  std::shared_ptr<Transport> transport;
  if (placement_.node_count() > 1) {
    FERRY_ASSIGN_OR_RETURN(
        transport, ConnectLinks(epoch_id(), placement_, services_, addresses_, abort_.get_token()));
    transport = Metered(std::move(transport), peers_.epoch(), services_.cluster);
    FERRY_ASSIGN_OR_RETURN(auto inline_queue, services_.memory.host().NewQueue());
    for_inline_ = NewHostCommunicator(Placement::OnOneNode(placement_.size),
                                      WithShortKernelsInline(std::move(inline_queue)), nullptr);
    collective_queue = WithShortKernelsInline(std::move(collective_queue));
  }
  communicators_[Backend::kGloo] =
      NewHostCommunicator(placement_, std::move(collective_queue), transport);
  matcher_->Open(std::move(mail_queue), transport, Aborter());
  return transport;
}

void Group::Link(Done on_ready) {
  absl::StatusOr<std::shared_ptr<Transport>> transport = OpenBackends();
  if (!transport.ok()) End({transport.status()});

  MutexLock lock(mutex_);
  services_.loop.Cancel(watchdog_);
  // A rank on a quicker node may have left already, which does not undo the joining.
  if (IsAborted()) {
    const absl::Status error = ending_->error;
    lock.unlock();
    on_ready(error);
    return EndRounds({}, error);
  }
  transport_ = *std::move(transport);
  ready_ = true;
  busy_ = false;
  lock.unlock();
  on_ready(absl::OkStatus());
  Advance();
}

v1::NodeStatus::Group Group::Describe() {
  v1::NodeStatus::Group group;
  group.set_namespace_(peers_.epoch().namespace_());
  group.set_name(peers_.epoch().group());
  group.set_size(placement_.size);
  for (const int rank : placement_.local_ranks()) group.add_local_ranks(rank);
  group.set_node_count(placement_.node_count());
  group.set_epoch_id(peers_.epoch().id());
  const MutexLock lock(mutex_);
  group.set_finished_collective_count(current_);
  if (HasEnded(current_)) {
    group.set_end_cause(ToProto(ending_->error).message());
    return group;
  }
  const auto round = rounds_.find(current_);
  if (!running_ && round == rounds_.end()) return group;
  const auto& [kind, time] = running_ ? *running_ : round->second.opening;
  v1::Wait& wait = *group.mutable_wait();
  wait.set_op(kind ? std::string(NameOf(*kind)) : "refused call");
  *wait.mutable_duration() = ToProto(absl::FromChrono(EventLoop::Clock::now() - time));
  for (size_t index = 0; index < progress_.size(); ++index) {
    if (running_ || round->second.arrived[index]) wait.add_arrived_ranks(group.local_ranks(index));
  }
  return group;
}

std::shared_ptr<Transport> Group::links() {
  const MutexLock lock(mutex_);
  return transport_;
}

bool Group::has_ended() {
  const MutexLock lock(mutex_);
  return ending_.has_value();
}

absl::StatusOr<uint64_t> Group::NextSequence(int index) {
  MutexLock lock(mutex_);
  RankProgress& state = progress_[index];
  if (HasEnded(state.next_sequence)) return ending_->error;
  if (state.next_sequence - current_ < kMaxRoundsAhead) {
    ++state.unfinished;
    return state.next_sequence++;
  }
  lock.unlock();
  const int rank = placement_.local_ranks()[index];
  const absl::Status error =
      PeerLostError(absl::StrFormat("rank %d of %s ran past the limit of %d unanswered calls; %s",
                                    rank, name_, kMaxRoundsAhead, kGroupRemedy),
                    {rank});
  End({error});
  return error;
}

bool Group::IsAwaited(int index) {
  const MutexLock lock(mutex_);
  return progress_[index].next_sequence <
         std::ranges::max(progress_, {}, &RankProgress::next_sequence).next_sequence;
}

void Group::Arrive(int index, uint64_t sequence, CallSignature signature, RankBuffers buffers,
                   Done done) {
  {
    Deferred after;
    const MutexLock lock(mutex_);
    if (!done) --progress_[index].unfinished;
    if (HasEnded(sequence)) {
      if (done) after.Reply(std::move(done), ending_->error);
      return;
    }
    Round& round = rounds_[sequence];
    if (round.arrived_count == 0) round.opening.time = EventLoop::Clock::now();
    if (signature.ok() && !round.opening.kind) round.opening.kind = signature->kind;
    round.signatures.resize(progress_.size());
    round.buffers.resize(progress_.size());
    round.callers.resize(progress_.size());
    round.arrived.resize(progress_.size());
    round.signatures[index] = std::move(signature);
    round.buffers[index] = std::move(buffers);
    round.callers[index] = std::move(done);
    round.arrived[index] = true;
    ++round.arrived_count;
  }
  Advance();
}

void Group::Advance() {
  const auto self = shared_from_this();
  MutexLock lock(mutex_);
  // A round may finish synchronously and re-enter here. Loop instead, to bound the stack.
  if (std::exchange(advancing_, true)) return;
  while (!busy_) {
    Round round;  // Stays empty for the closing agreement.
    if (HasEnded(current_)) {
      StartClosingWatchdog();
    } else {
      const auto next = rounds_.find(current_);
      if (next == rounds_.end() || next->second.arrived_count < progress_.size()) break;
      round = std::move(rounds_.extract(next).mapped());
      running_ = round.opening;
    }
    busy_ = true;
    const bool may_block = placement_.node_count() > 1 ||
                           std::ranges::any_of(round.buffers, &RankBuffers::is_being_staged);
    auto run = [self, sequence = current_, round = std::move(round)]() mutable {
      self->Run(sequence, std::move(round));
    };
    lock.unlock();
    may_block ? services_.blocking.Run(std::move(run)) : run();
    lock.lock();
  }
  advancing_ = false;
}

void Group::StartClosingWatchdog() {
  watchdog_ = services_.loop.After(
      kLongestClosing,
      [self = shared_from_this(), error = ending_->error] { self->HearEnd({error}); });
}

void Group::Run(uint64_t sequence, Round round) {
  shared_results_.Forget(sequence);
  absl::StatusOr<AgreementResult> result =
      Agree(placement_, links().get(), sequence, round.signatures, agreement_buffers_,
            InlinePayloadOf(placement_, round.signatures, round.buffers));
  if (!result.ok()) return EndRounds(std::move(round.callers), result.status());
  if (result->closing) {
    return EndRounds(std::move(round.callers), absl::AbortedError("a node has closed the group"));
  }
  auto done = [self = shared_from_this(), sequence,
               callers = std::move(round.callers)](const absl::Status& outcome) mutable {
    if (outcome.ok()) return self->Finish(std::move(callers), outcome);
    if (!absl::IsFailedPrecondition(outcome)) return self->EndRounds(std::move(callers), outcome);
    const std::string context =
        absl::StrFormat("ranks disagree on collective %d of %s", sequence, self->name_);
    self->Finish(std::move(callers), Annotate(outcome, context));
  };
  if (!result->mismatch.ok()) return done(result->mismatch);
  if (!result->payloads.empty()) {
    return RunInline(sequence, std::move(round), result->payloads, std::move(done));
  }

  const Collective& collective = *round.signatures[0];
  std::unique_ptr<Communicator>& communicator = communicators_[collective.backend];
  if (communicator == nullptr) {
    communicator = NewCclCommunicator(*services_.ccl, peers_.epoch(), placement_, links());
  }
  communicator->Start(collective, sequence, std::move(round.buffers), abort_.get_token(),
                      std::move(done));
}

void Group::RunInline(uint64_t sequence, Round round, absl::Span<const absl::string_view> payloads,
                      Done done) {
  const Collective& collective = *round.signatures[0];
  absl::StatusOr<std::vector<RankBuffers>> buffers =
      UnpackInlinePayloads(placement_, collective, std::move(round.buffers), payloads);
  if (!buffers.ok()) return done(buffers.status());
  for_inline_->Start(collective, sequence, *std::move(buffers), abort_.get_token(),
                     std::move(done));
}

void Group::Finish(std::vector<Done> callers, const absl::Status& outcome) {
  {
    Deferred after;
    const MutexLock lock(mutex_);
    Answer(callers, outcome, after);
    ++current_;
    running_.reset();
    busy_ = false;
  }
  Advance();
}

void Group::Answer(std::vector<Done>& callers, const absl::Status& outcome, Deferred& after) {
  for (size_t index = 0; index < callers.size(); ++index) {
    if (!callers[index]) continue;
    --progress_[index].unfinished;
    after.Reply(std::move(callers[index]), outcome);
  }
}

void Group::EndRounds(std::vector<Done> callers, const absl::Status& symptom) {
  const absl::Status cause = AwaitCause(symptom);
  {
    Deferred after;
    const MutexLock lock(mutex_);
    rounds_over_ = true;
    Answer(callers, cause, after);
    services_.loop.Cancel(watchdog_);
  }
  CloseIfUnused();
}

void Group::CloseIfUnused() {
  MutexLock lock(mutex_);
  const bool unused = rounds_over_ && (IsAborted() || left_count_ == progress_.size());
  if (!unused || std::exchange(closing_, true)) return;
  StartClosingWatchdog();
  lock.unlock();
  if (placement_.node_count() == 1) return Close();
  services_.blocking.Run([self = shared_from_this()] { self->Close(); });
}

void Group::Close() {
  MutexLock lock(mutex_);
  if (!IsAborted()) {
    lock.unlock();
    Agree(placement_, links().get(), kFarewellTag, {}, agreement_buffers_).IgnoreError();
    lock.lock();
  }
  closed_ = true;
  services_.loop.Cancel(watchdog_);
  std::shared_ptr<Transport> transport = std::move(transport_);
  lock.unlock();
  peers_.Close();
  matcher_->Close();
  shared_results_.Close();
  communicators_.clear();
  transport.reset();
  std::exchange(on_closed_, nullptr)();
}

absl::Status Group::AwaitCause(const absl::Status& symptom) {
  MutexLock lock(mutex_);
  const auto delay = placement_.node_count() > 1 ? kCauseDelay : std::chrono::seconds(0);
  if (!ended_.wait_for(lock, delay, [this] {
        mutex_.AssertHeld();
        return HasEnded(current_);
      })) {
    lock.unlock();
    End({peers_.BlameLink(symptom)});
    lock.lock();
  }
  return ending_->error;
}

void Group::Interrupt(int index, uint64_t sequence, const absl::Status& reason) {
  MutexLock lock(mutex_);
  if (sequence < current_) return;
  if (absl::IsDeadlineExceeded(reason)) {
    const bool is_first = !expired_;
    expired_ = std::max(sequence, expired_.value_or(0));
    lock.unlock();
    if (is_first) BlameLateRanks(reason);
    return;
  }
  lock.unlock();
  const int rank = placement_.local_ranks()[index];
  End({PeerLostError(absl::StrFormat("rank %d gave up collective %d of %s (%s); %s", rank, sequence,
                                     name_, reason.message(), kGroupRemedy),
                     {rank})});
}

void Group::BlameLateRanks(const absl::Status& reason) {
  MutexLock lock(mutex_);
  const uint64_t sequence = current_;
  if (sequence > *expired_) return expired_.reset();  // It finished after all.
  lock.unlock();
  peers_.FindLateRanks(sequence, [self = shared_from_this(), sequence,
                                  reason](std::vector<int> late) {
    for (const int rank : self->LateRanks(sequence)) late.push_back(rank);
    std::ranges::sort(late);
    MutexLock relock(self->mutex_);
    const bool moved_on = self->current_ != sequence;
    relock.unlock();
    if (moved_on) return self->BlameLateRanks(reason);
    const std::string finding =
        late.empty()
            ? "all ranks had arrived; raise the timeout"
            : FormatRanks(late) + " had not arrived, or did not answer; check the logs there";
    self->End({TimeoutError(absl::StrFormat("collective %d of %s: %s: %s, and %s", sequence,
                                            self->name_, reason.message(), finding, kGroupRemedy),
                            late)});
  });
}

std::vector<int> Group::LateRanks(uint64_t sequence) {
  const MutexLock lock(mutex_);
  if (sequence < current_ || (sequence == current_ && busy_ && ready_)) return {};
  const auto round = rounds_.find(sequence);
  std::vector<int> late;
  for (size_t index = 0; index < progress_.size(); ++index) {
    if (round == rounds_.end() || !round->second.arrived[index]) {
      late.push_back(placement_.local_ranks()[index]);
    }
  }
  return late;
}

void Group::Leave(int index, absl::string_view cause) {
  {
    const MutexLock lock(mutex_);
    if (std::exchange(progress_[index].has_left, true)) return;
  }
  const int rank = placement_.local_ranks()[index];
  Ending ending = {PeerLostError(
      absl::StrFormat("rank %d has left %s: %s; %s", rank, name_, cause, kGroupRemedy), {rank})};
  const bool has_mail = !matcher_->Withdraw(rank, ending.error);
  {
    const MutexLock lock(mutex_);
    ++left_count_;
    if (ready_ && progress_[index].unfinished == 0 && !has_mail) {
      ending.from_sequence = progress_[index].next_sequence;
    }
  }
  End(ending);
  CloseIfUnused();
}

void Group::End(const Ending& ending) {
  Deferred after;
  const MutexLock lock(mutex_);
  // Announce every rank that leaves, since receives on other nodes may be waiting for it.
  if (Adopt(ending, after) || (ending.from_sequence && !IsAborted())) {
    own_cause_.Update(ending.error);
    after.Add([this, ending] { peers_.Announce(ending); });
  }
}

void Group::HearEnd(const Ending& ending) {
  Deferred after;
  const MutexLock lock(mutex_);
  Adopt(ending, after);
}

bool Group::HearLeaves(const LeaveRelay::Leaves& leaves) {
  if (!peers_.PassLeavesOn(leaves)) return false;
  for (const v1::PeerRequest::EndEpoch& leave : leaves.leaves()) HearEnd(Ending::FromProto(leave));
  return true;
}

void Group::RepeatEnd() {
  Deferred after;
  const MutexLock lock(mutex_);
  if (ending_) after.Add([this, cause = own_cause_] { peers_.Retire(cause); });
}

// Returns whether `ending` ends the epoch at an earlier round than `ending_` did.
bool Group::Adopt(Ending ending, Deferred& after) {
  after.Add([this, ending] { matcher_->HearEnd(ending); });
  // An abort, being nullopt, sorts before every sequence number.
  if (closed_ || (ending_ && ending_->from_sequence <= ending.from_sequence)) return false;
  if (HasEnded(current_)) ending.error = ending_->error;  // The first cause is the true one.
  ending_ = ending;
  ended_.notify_all();

  const auto doomed = rounds_.lower_bound(ending.from_sequence.value_or(0));
  for (auto round = doomed; round != rounds_.end(); ++round) {
    Answer(round->second.callers, ending.error, after);
  }
  rounds_.erase(doomed, rounds_.end());
  if (!ending.from_sequence) {
    after.Add([this] { abort_.request_stop(); });
    after.Add([this, cause = ending.error] { LogAbort(peers_.epoch(), cause); });
    if (transport_ != nullptr) {
      services_.blocking.Run([transport = transport_] { transport->Abort(); });
    }
  }
  after.Add([self = shared_from_this()] {
    self->Advance();
    self->CloseIfUnused();
  });
  return true;
}

}  // namespace ferry::server
