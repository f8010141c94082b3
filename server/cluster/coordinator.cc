#include "server/cluster/coordinator.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/os/secret.h"
#include "core/text.h"
#include "core/wire.h"
#include "server/cluster/coordinator_link.h"
#include "server/runtime/log.h"

namespace ferry::server {
namespace {

using Clock = EventLoop::Clock;

constexpr size_t kMostLost = 16;
constexpr size_t kMostToInvite = 1024;
constexpr size_t kInvitedAtOnce = 16;

absl::Status LoopbackError(const v1::Member& offender, const v1::Member& elsewhere) {
  return InvalidArgument(
      "node %s advertises %s, which is a loopback address there, but node %s is on another host; "
      "give node %s an address or an interface that the others can reach, with --advertise",
      Quote(offender.name()), Quote(offender.address()), Quote(elsewhere.name()),
      Quote(offender.name()));
}

}  // namespace

v1::PeerResponse TermEndedResponse() {
  v1::PeerResponse response;
  response.set_has_term_ended(true);
  return response;
}

Coordinator::Coordinator(Options options, PeerControl& peers, Liveness& liveness, EventLoop& loop)
    : options_(std::move(options)),
      peers_(peers),
      liveness_(liveness),
      loop_(loop),
      watcher_id_(RandomId()),
      directory_(std::make_shared<Directory>(loop, options_.peer_timeout,
                                             MemberId{options_.previous_term.leader_id()})),
      has_predecessor_(options_.term.number() > 1),
      mandate_(absl::ToChronoNanoseconds(options_.peer_timeout)) {
  const std::string& previous = options_.previous_term.leader_address();
  if (!previous.empty() && previous != options_.self.address()) to_invite_.push_back(previous);
}

int64_t Coordinator::member_count() {
  const MutexLock lock(mutex_);
  return 1 + std::ssize(members_);
}

absl::Status Coordinator::CheckMandate() {
  const MutexLock lock(mutex_);
  if (stopped_) return absl::UnavailableError("it no longer coordinates");
  if (!is_elected() || mandate_.Holds(Clock::now())) return absl::OkStatus();
  return absl::UnavailableError(absl::StrFormat(
      "node %s has stopped coordinating, since a daemon that it cannot reach may have taken over; "
      "check that it reaches etcd and the other daemons",
      Quote(options_.self.name())));
}

void Coordinator::UpdateMandate(absl::FunctionRef<void(Mandate&)> change) {
  const MutexLock lock(mutex_);
  if (is_elected()) change(mandate_);
}

void Coordinator::Serve(const v1::PeerRequest& request, PeerReply reply) {
  // Joins need no mandate, since a returning member is one way to regain it.
  if (request.has_join()) return Join(request, std::move(reply));
  if (const absl::Status mandate = CheckMandate(); !mandate.ok()) return reply(mandate);
  switch (request.request_case()) {
    case v1::PeerRequest::kListMembers:
      return reply(ListMembers());
    case v1::PeerRequest::kClaimSeat:
      return ClaimSlot(request, WithMandate(std::move(reply)));
    case v1::PeerRequest::kWithdraw:
      directory_->Withdraw(request.withdraw());
      return reply(v1::PeerResponse());
    case v1::PeerRequest::kMeet:
      return directory_->Meet(request.meet(), std::move(reply));
    case v1::PeerRequest::kRetireEpoch:
      directory_->Retire(request.retire_epoch());
      return reply(v1::PeerResponse());
    case v1::PeerRequest::kRestoreEpoch:
      directory_->Restore(request.restore_epoch(), options_.self);
      return reply(v1::PeerResponse());
    default:
      return reply(InvalidArgument("the coordinator has no request %d", request.request_case()));
  }
}

void Coordinator::Join(const v1::PeerRequest& request, PeerReply reply) {
  Admit(request.join().member(), request.origin(),
        [this, self = shared_from_this(), id = IdOf(request.join().member()),
         admission_id = request.join().admission_id(),
         reply = std::move(reply)](const absl::Status& outcome) mutable {
          if (!outcome.ok()) return reply(outcome);
          Deferred after;
          const MutexLock lock(mutex_);
          if (stopped_) return after.Reply(std::move(reply), TermEndedResponse());
          const auto admitted = members_.find(id);
          if (admitted == members_.end() || admitted->second.admission_id != admission_id) {
            return after.Reply(std::move(reply), AdmissionOf(id));
          }
          AnswerHeldJoin(id, AdmissionOf(id), after);
          admitted->second.held_join = std::move(reply);
          admitted->second.end_of_hold = loop_.After(kJoinHold, [this, self, id] {
            Deferred later;
            const MutexLock relock(mutex_);
            AnswerHeldJoin(id, AdmissionOf(id), later);
          });
        });
}

void Coordinator::AnswerHeldJoin(MemberId member_id, absl::StatusOr<v1::PeerResponse> answer,
                                 Deferred& after) {
  const auto admitted = members_.find(member_id);
  if (admitted == members_.end() || !admitted->second.held_join) return;
  loop_.Cancel(admitted->second.end_of_hold);
  after.Reply(std::exchange(admitted->second.held_join, nullptr), std::move(answer));
}

v1::PeerResponse Coordinator::AdmissionOf(MemberId member_id) {
  v1::PeerResponse response;
  *response.add_members() = options_.self;
  response.set_peer_timeout_ms(
      absl::ToInt64Milliseconds(absl::Ceil(options_.peer_timeout, absl::Milliseconds(1))));
  const auto admitted = members_.find(member_id);
  if (admitted != members_.end()) response.set_admission_id(admitted->second.admission_id);
  return response;
}

void Coordinator::ClaimSlot(const v1::PeerRequest& request, PeerReply reply) {
  // Members must first report the epochs that they still run.
  if (has_predecessor_ && !options_.self.address().empty() &&
      Clock::now() < started_ + absl::ToChronoNanoseconds(kSettlingTime)) {
    return reply(absl::UnavailableError("the coordinator has just restarted"));
  }
  Admit(request.claim_seat().member(), request.origin(),
        [directory = directory_, claim = request.claim_seat(),
         reply = std::move(reply)](const absl::Status& admitted) mutable {
          if (!admitted.ok()) return reply(admitted);
          directory->ClaimSlot(claim, std::move(reply));
        });
}

absl::Status Coordinator::CheckNetworks(const v1::Member& member, const Origin& origin) {
  const auto check = [&](const v1::Member& other, const Origin& others) {
    if (origin.network_id() == others.network_id()) return absl::OkStatus();
    if (origin.advertises_loopback()) return LoopbackError(member, other);
    return others.advertises_loopback() ? LoopbackError(other, member) : absl::OkStatus();
  };
  absl::Status outcome = check(options_.self, options_.origin);
  for (const auto& [id, other] : members_) outcome.Update(check(other.member, other.origin));
  return outcome;
}

void Coordinator::Admit(const v1::Member& member, const Origin& origin, Done done) {
  MutexLock lock(mutex_);
  const bool known = IdOf(member) == IdOf(options_.self) || members_.contains(IdOf(member));
  const absl::Status fits = known ? absl::OkStatus() : CheckNetworks(member, origin);
  lock.unlock();
  if (known || !fits.ok()) return done(fits);

  // A daemon that the others cannot reach would fail every group that it is in.
  liveness_.Probe(member, [self = shared_from_this(), member, origin,
                           done = std::move(done)](const absl::Status& reached) mutable {
    if (!reached.ok()) {
      return done(absl::UnavailableError(
          absl::StrFormat("it cannot reach node %s at %s (%s); check that daemon's --advertise",
                          Quote(member.name()), Quote(member.address()), reached.message())));
    }
    self->Enrol(member, origin);
    done(absl::OkStatus());
  });
}

void Coordinator::Enrol(const v1::Member& member, const Origin& origin) {
  MutexLock lock(mutex_);
  if (stopped_ || !members_.try_emplace(IdOf(member), member, origin, RandomId()).second) return;
  std::erase(to_invite_, member.address());
  lock.unlock();
  Log(Severity::kInfo,
      absl::StrCat("node ", Quote(member.name()), " joined from ", Quote(member.address())),
      {{"event", "node_joined"}, {"peer", member.name()}});
  liveness_.WatchClosely(member, watcher_id_,
                         [weak = weak_from_this(), member](const Liveness::Loss& loss) {
                           if (const auto self = weak.lock()) self->Remove(member, loss);
                         });
  lock.lock();
  const bool has_missed_stop = stopped_;
  lock.unlock();
  if (has_missed_stop) liveness_.Unwatch(IdOf(member), watcher_id_);
}

void Coordinator::Remove(const v1::Member& member, const Liveness::Loss& loss) {
  Log(Severity::kInfo, absl::StrCat("node ", Quote(member.name()), " has gone: ", loss.cause),
      {{"event", "node_lost"}, {"peer", member.name()}});
  if (!loss.fell_silent) UpdateMandate([&](Mandate& own) { own.OnExited(member.address()); });
  directory_->Forget(IdOf(member), loss.cause);
  Deferred after;
  const MutexLock lock(mutex_);
  AnswerHeldJoin(IdOf(member), AdmissionOf(MemberId{}), after);
  members_.erase(IdOf(member));
  std::erase(to_invite_, member.address());
  to_invite_.push_front(member.address());
  if (to_invite_.size() > kMostToInvite) to_invite_.pop_back();
  std::erase_if(lost_, [&](const Lost& lost) { return lost.member.name() == member.name(); });
  lost_.push_back({member, loss.cause, Clock::now()});
  if (lost_.size() > kMostLost) lost_.pop_front();
}

v1::PeerResponse Coordinator::ListMembers() {
  v1::PeerResponse response;
  auto& members = *response.mutable_members();
  *members.Add() = options_.self;
  const MutexLock lock(mutex_);
  for (const auto& [id, admitted] : members_) *members.Add() = admitted.member;
  std::sort(members.pointer_begin() + 1, members.pointer_end(),
            [](const v1::Member* a, const v1::Member* b) { return a->name() < b->name(); });
  for (const auto& [member, cause, time] : lost_) {
    if (std::ranges::count(members, member.name(), &v1::Member::name) > 0) continue;
    v1::LostMember& lost = *response.add_lost_members();
    *lost.mutable_member() = member;
    lost.set_cause(Printable(cause, 2000));
    *lost.mutable_ago() = ToProto(absl::FromChrono(Clock::now() - time));
  }
  return response;
}

void Coordinator::InviteLostMembers() {
  v1::PeerRequest request;
  *request.mutable_invite() = term();
  Deferred after;
  const MutexLock lock(mutex_);
  for (size_t i = 0; i < std::min(to_invite_.size(), kInvitedAtOnce); ++i) {
    after.Add([&, address = to_invite_.front()] {
      peers_.Call(address, request, absl::Seconds(1), [](const auto&) {});
    });
    std::ranges::rotate(to_invite_, to_invite_.begin() + 1);
  }
}

void Coordinator::Stop() {
  {
    Deferred after;
    const MutexLock lock(mutex_);
    stopped_ = true;
    for (const auto& [id, admitted] : members_) {
      after.Add([this, member_id = id] { liveness_.Unwatch(member_id, watcher_id_); });
      AnswerHeldJoin(id, TermEndedResponse(), after);
    }
    members_.clear();
  }
  directory_->Stop();
}

}  // namespace ferry::server
