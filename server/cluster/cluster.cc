#include "server/cluster/cluster.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/os/secret.h"
#include "core/text.h"
#include "core/wire.h"
#include "server/runtime/log.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kRetryDelay = absl::Milliseconds(100);

v1::Member NewMember(const std::string& name) {
  v1::Member member;
  member.set_id(RandomId());
  member.set_name(name);
  return member;
}

void LogJoin(const std::string& coordinator, const absl::Status& outcome) {
  if (outcome.ok()) {
    return Log(Severity::kInfo, "joined the cluster at " + coordinator, {{"event", "joined"}});
  }
  Log(absl::IsUnavailable(outcome) ? Severity::kWarning : Severity::kError,
      absl::StrCat("not in the cluster yet: ", outcome.message()), {{"event", "join_failed"}});
}

absl::Status LoopbackError(const v1::Member& offender, const v1::Member& elsewhere) {
  return InvalidArgument(
      "node %s advertises %s, which is a loopback address there, but node %s is on another host; "
      "give node %s an address or an interface that the others can reach, with --advertise",
      Quote(offender.name()), Quote(offender.address()), Quote(elsewhere.name()),
      Quote(offender.name()));
}

}  // namespace

Cluster::Cluster(ClusterOptions options, PeerControl& peers, EventLoop& loop)
    : options_(std::move(options)),
      peers_(peers),
      loop_(loop),
      self_(NewMember(options_.node_name)),
      liveness_(IdOf(self_), options_.peer_timeout, peers, loop),
      directory_(loop, options_.peer_timeout),
      is_coordinator_(options_.join.empty()) {}

void Cluster::Join(Done first_try) {
  if (is_coordinator_) {
    MutexLock lock(mutex_);
    const bool admitted = admission_id_.has_value();
    lock.unlock();
    if (!admitted) OnJoinAnswered(v1::PeerResponse());
    return first_try(absl::OkStatus());
  }
  v1::PeerRequest request;
  *request.mutable_join()->mutable_member() = self_;
  AskCoordinator(std::move(request), options_.peer_timeout,
                 [this, report = std::move(first_try)](
                     const absl::StatusOr<v1::PeerResponse>& response) mutable {
                   OnJoinAnswered(response);
                   report(response.status());
                 });
}

void Cluster::OnJoinAnswered(const absl::StatusOr<v1::PeerResponse>& response) {
  Deferred after;
  const MutexLock lock(mutex_);
  if (stopped_) return;
  if (response.ok() &&
      std::exchange(admission_id_, response->admission_id()) != response->admission_id()) {
    for (const std::function<void()>& callback : on_admitted_) after.Add(callback);
  }
  if (response.ok() && is_coordinator_) return;
  if (std::exchange(joined_, response.status()).code() != response.status().code()) {
    LogJoin(options_.join, response.status());
  }
  const auto join_again = [this] { Join([](const absl::Status&) {}); };
  if (!response.ok() || response->members().empty()) {
    loop_.After(kRetryDelay, join_again);
    return;
  }
  // Keep a call open to the coordinator. The call fails at once if the coordinator dies, so this
  // daemon rejoins a restarted one promptly.
  v1::Member coordinator = response->members(0);
  if (first_coordinator_id_ == MemberId{}) first_coordinator_id_ = IdOf(coordinator);
  coordinator.set_address(options_.join);
  after.Add([this, coordinator, join_again] {
    liveness_.Linger(coordinator, [this, join_again](const absl::Status& status) {
      loop_.After(status.ok() ? absl::ZeroDuration() : kRetryDelay, join_again);
    });
  });
}

void Cluster::AskCoordinator(v1::PeerRequest request, absl::Duration timeout, PeerReply reply) {
  if (is_coordinator_) return Coordinate(request, std::move(reply));
  request.set_first_coordinator_id(Raw(first_coordinator_id_.load()));
  *request.mutable_origin() = origin_;
  peers_.Call(options_.join, std::move(request), timeout,
              [this, reply = std::move(reply)](absl::StatusOr<v1::PeerResponse> response) mutable {
                if (!absl::IsUnavailable(response.status())) return reply(std::move(response));
                reply(Annotate(response.status(), "the coordinator at " + options_.join));
              });
}

void Cluster::TellCoordinator(v1::PeerRequest request) {
  if (is_coordinator_) return Coordinate(request, [](const absl::StatusOr<v1::PeerResponse>&) {});
  const MutexLock lock(mutex_);
  news_.push_back(std::move(request));
  if (news_.size() == 1) loop_.After(absl::ZeroDuration(), [this] { SendNews(); });
}

void Cluster::SendNews() {
  MutexLock lock(mutex_);
  v1::PeerRequest request = news_.front();
  lock.unlock();
  AskCoordinator(std::move(request), options_.peer_timeout,
                 [this](const absl::StatusOr<v1::PeerResponse>& response) {
                   const bool heard = !absl::IsUnavailable(response.status());
                   const MutexLock relock(mutex_);
                   if (heard) news_.pop_front();
                   if (news_.empty()) return;
                   loop_.After(heard ? absl::ZeroDuration() : kRetryDelay, [this] { SendNews(); });
                 });
}

void Cluster::Serve(const v1::PeerRequest& request, PeerReply reply) {
  if (request.has_watch()) return liveness_.Answer(request.watch(), std::move(reply));
  // A daemon whose --join points at itself coordinates, so all daemons can share the same flags.
  if (request.has_join() && IdOf(request.join().member()) == IdOf(self_)) is_coordinator_ = true;
  if (is_coordinator_) return Coordinate(request, std::move(reply));

  MutexLock lock(mutex_);
  const bool joined = joined_.ok();
  lock.unlock();
  if (!joined) return reply(absl::UnavailableError("the daemon there has joined no cluster yet"));
  reply(InvalidArgument("node %s is not the coordinator; join %s", Quote(self_.name()),
                        options_.join));
}

void Cluster::Coordinate(const v1::PeerRequest& request, PeerReply reply) {
  switch (request.request_case()) {
    case v1::PeerRequest::kJoin:
      return Admit(request.join().member(), request.origin(),
                   [this, member = request.join().member(),
                    reply = std::move(reply)](const absl::Status& admitted) mutable {
                     if (!admitted.ok()) return reply(admitted);
                     reply(AdmissionOf(member));
                   });
    case v1::PeerRequest::kListMembers:
      return reply(ListMembers());
    case v1::PeerRequest::kClaimSeat:
      if (EventLoop::Clock::now() < settled_at()) {
        return reply(absl::UnavailableError("the coordinator has just restarted"));
      }
      return Admit(request.claim_seat().member(), request.origin(),
                   [this, claim = request.claim_seat(),
                    reply = std::move(reply)](const absl::Status& admitted) mutable {
                     if (!admitted.ok()) return reply(admitted);
                     directory_.ClaimSlot(claim, std::move(reply));
                   });
    case v1::PeerRequest::kWithdraw:
      directory_.Withdraw(request.withdraw());
      return reply(v1::PeerResponse());
    case v1::PeerRequest::kExchange:
      return directory_.Exchange(request.exchange(), std::move(reply));
    case v1::PeerRequest::kRetireEpoch:
      directory_.Retire(request.retire_epoch());
      return reply(v1::PeerResponse());
    case v1::PeerRequest::kRestoreEpoch:
      directory_.Restore(request.restore_epoch(), self_);
      return reply(v1::PeerResponse());
    default:
      return reply(InvalidArgument("the coordinator has no request %d", request.request_case()));
  }
}

absl::Status Cluster::CheckNetworks(const v1::Member& member, const Origin& origin) {
  const auto check = [&](const v1::Member& other, const Origin& others) {
    if (origin.network_id() == others.network_id()) return absl::OkStatus();
    if (origin.advertises_loopback()) return LoopbackError(member, other);
    return others.advertises_loopback() ? LoopbackError(other, member) : absl::OkStatus();
  };
  absl::Status outcome = check(self_, origin_);
  for (const auto& [id, other] : members_) outcome.Update(check(other.member, other.origin));
  return outcome;
}

void Cluster::Admit(const v1::Member& member, const Origin& origin, Done done) {
  MutexLock lock(mutex_);
  const bool known = IdOf(member) == IdOf(self_) || members_.contains(IdOf(member));
  const absl::Status fits = known ? absl::OkStatus() : CheckNetworks(member, origin);
  lock.unlock();
  if (known || !fits.ok()) return done(fits);

  // A daemon that the others cannot reach would fail every group that it is in.
  liveness_.Probe(
      member, [this, member, origin, done = std::move(done)](const absl::Status& reached) mutable {
        if (!reached.ok()) {
          return done(absl::UnavailableError(
              absl::StrFormat("it cannot reach node %s at %s (%s); check that daemon's --advertise",
                              Quote(member.name()), Quote(member.address()), reached.message())));
        }
        MutexLock relock(mutex_);
        const bool is_new = members_.try_emplace(IdOf(member), member, origin, RandomId()).second;
        relock.unlock();
        if (is_new) {
          Log(Severity::kInfo,
              absl::StrCat("node ", Quote(member.name()), " joined from ", Quote(member.address())),
              {{"event", "node_joined"}, {"peer", member.name()}});
          liveness_.Watch(member, self_.id(),
                          [this, member](const std::string& cause) { Remove(member, cause); });
        }
        done(absl::OkStatus());
      });
}

void Cluster::Remove(const v1::Member& member, const std::string& cause) {
  Log(Severity::kInfo, absl::StrCat("node ", Quote(member.name()), " has gone: ", cause),
      {{"event", "node_lost"}, {"peer", member.name()}});
  directory_.Forget(IdOf(member), cause);
  const MutexLock lock(mutex_);
  members_.erase(IdOf(member));
  constexpr size_t kMostLost = 16;
  std::erase_if(lost_, [&](const Lost& lost) { return lost.member.name() == member.name(); });
  lost_.push_back({member, cause, EventLoop::Clock::now()});
  if (lost_.size() > kMostLost) lost_.pop_front();
}

v1::PeerResponse Cluster::ListMembers() {
  v1::PeerResponse response;
  for (v1::Member& member : Members()) *response.add_members() = std::move(member);
  const MutexLock lock(mutex_);
  for (const auto& [member, cause, time] : lost_) {
    if (std::ranges::count(response.members(), member.name(), &v1::Member::name) > 0) continue;
    v1::LostMember& lost = *response.add_lost_members();
    *lost.mutable_member() = member;
    lost.set_cause(Printable(cause, 2000));
    *lost.mutable_ago() = ToProto(absl::FromChrono(EventLoop::Clock::now() - time));
  }
  return response;
}

absl::Status Cluster::join_outcome() {
  const MutexLock lock(mutex_);
  return joined_;
}

v1::PeerResponse Cluster::AdmissionOf(const v1::Member& member) {
  v1::PeerResponse response;
  *response.add_members() = self_;
  const MutexLock lock(mutex_);
  const auto admitted = members_.find(IdOf(member));
  if (admitted != members_.end()) response.set_admission_id(admitted->second.admission_id);
  return response;
}

EventLoop::Clock::time_point Cluster::settled_at() const {
  const bool waits = has_restarted_ && !self_.address().empty();
  return started_ + absl::ToChronoNanoseconds(waits ? kSettlingTime : absl::ZeroDuration());
}

std::vector<v1::Member> Cluster::Members() {
  std::vector<v1::Member> members = {self_};
  const MutexLock lock(mutex_);
  for (const auto& [id, admitted] : members_) members.push_back(admitted.member);
  std::sort(members.begin() + 1, members.end(),
            [](const v1::Member& a, const v1::Member& b) { return a.name() < b.name(); });
  return members;
}

void Cluster::Stop() {
  {
    const MutexLock lock(mutex_);
    stopped_ = true;
  }
  directory_.Stop();
  liveness_.Stop();
}

}  // namespace ferry::server
