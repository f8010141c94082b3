#include "server/comm/group_registry.h"

#include "core/os/secret.h"
#include "core/text.h"
#include "core/wire.h"
#include "server/cluster/roster.h"
#include "server/comm/ccl/ccl_backends.h"
#include "server/exec/op.h"

namespace ferry::server {
namespace {

using Clock = EventLoop::Clock;
using Request = v1::PeerRequest::ClaimSeat;

constexpr absl::Duration kRetryDelay = absl::Milliseconds(50);

// How long to retry a taken rank: its release may not have reached the coordinator yet.
constexpr std::chrono::seconds kTakenSlotPatience(1);
// The same for a rank of an ended group, whose holders do not all close it at once.
constexpr std::chrono::seconds kEndedSlotPatience(5);

absl::StatusOr<Backend> ChooseGpuBackend(const std::string& name, CclBackends& ccl) {
  if (name.empty() || name == "auto") return Backend::kNccl;  // Opened when a GPU is first used.
  for (const Backend backend : {Backend::kGloo, Backend::kNccl, Backend::kFlagcx}) {
    if (name != NameOf(backend)) continue;
    FERRY_RETURN_IF_ERROR(ccl.Check(backend));
    return backend;
  }
  return InvalidArgument("%s is not a backend; use auto, gloo, nccl or flagcx", Quote(name));
}

// Small enough for a JSON number to hold.
RankSlotId NewSlotId() { return RankSlotId{(RandomId() >> 12) + 1}; }

// By rank in `now`: the rank that its slot had in `before`, or -1 if it had none.
std::vector<int> FormerRanks(const v1::Epoch& before, const Group& now) {
  const Roster roster(before);
  std::vector<int> former(now.placement().size);
  for (const v1::Epoch::Node& node : now.epoch().nodes()) {
    for (int i = 0; i < node.ranks_size(); ++i) {
      former[node.ranks(i)] = roster.RankOf(RankSlotId{node.seat_ids(i)}).value_or(-1);
    }
  }
  return former;
}

}  // namespace

GroupRegistry::GroupRegistry(GroupServices services) : services_(std::move(services)) {
  services_.cluster.OnAdmitted([this] { Reannounce(); });
}

void GroupRegistry::Join(const std::shared_ptr<Client>& client, const v1::JoinGroupRequest& request,
                         const std::stop_token& hung_up, Reply<JoinResult> reply) {
  const RankSlotId id = NewSlotId();
  Request claim;
  claim.set_seat_id(Raw(id));
  *claim.mutable_member() = services_.cluster.self();
  claim.set_namespace_(client->options().name_space);
  claim.set_group(request.name());
  claim.set_rank(request.rank());
  claim.set_size(request.size());
  *claim.mutable_timeout() = request.has_timeout() ? request.timeout() : ToProto(kDefaultTimeout);
  if (const absl::Status valid = CheckClaim(claim); !valid.ok()) return reply(valid);
  const absl::StatusOr<Backend> backend = ChooseGpuBackend(request.backend(), *services_.ccl);
  if (!backend.ok()) return reply(backend.status());
  absl::StatusOr<std::shared_ptr<void>> quota = client->rank_slots().Take();
  if (!quota.ok()) return reply(quota.status());

  Deferred after;
  const MutexLock lock(mutex_);
  const absl::Duration timeout = *FromProto(claim.timeout());
  Entry& entry = entries_[id] = {.owner = client,
                                 .quota = *std::move(quota),
                                 .claim = claim,
                                 .slot = {.timeout = timeout, .gpu_backend = *backend}};
  after.Add([this, client, id] {
    const uint64_t hook = client->AddEndHook(
        [this, id](const std::string& cause) { Vacate(id, cause, ClientEndedError(cause)); });
    const MutexLock relock(mutex_);
    if (const auto own = entries_.find(id); own != entries_.end()) own->second.end_hook = hook;
  });
  ReleaseOwnOldSlot(entry, after);
  BeginAttempt(entry, Request::KIND_JOIN, timeout, hung_up, std::move(reply), after);
}

// A client may join again without closing the group that has ended.
void GroupRegistry::ReleaseOwnOldSlot(const Entry& entry, Deferred& after) {
  for (auto& [id, old] : entries_) {
    if (old.owner != entry.owner || old.attempt || old.known == nullptr || !old.fenced.ok() ||
        old.claim.group() != entry.claim.group() || !old.slot.group->has_ended()) {
      continue;
    }
    old.fenced = InvalidArgument("this client has joined that group anew; use the new one");
    after.Add([this, claim = old.claim] { Withdraw(claim, ClaimId{}, /*releases_slot=*/true); });
  }
}

void GroupRegistry::Rejoin(const Client& client, RankSlotId slot_id, Kind kind,
                           std::optional<absl::Duration> timeout, const std::stop_token& hung_up,
                           Reply<JoinResult> reply) {
  Deferred after;
  const MutexLock lock(mutex_);
  const absl::StatusOr<Entry*> entry = FindOwn(client, slot_id);
  if (!entry.ok()) return after.Reply(std::move(reply), entry.status());
  if (!(*entry)->fenced.ok()) return after.Reply(std::move(reply), (*entry)->fenced);
  const RankSlot& slot = (*entry)->slot;
  after.Add([slot, kind] {
    slot.group->Leave(slot.index,
                      kind == Request::KIND_SHRINK ? "it called shrink" : "it called recover");
  });
  BeginAttempt(**entry, kind, timeout.value_or(slot.timeout), hung_up, std::move(reply), after);
}

void GroupRegistry::BeginAttempt(Entry& entry, Kind kind, absl::Duration timeout,
                                 const std::stop_token& hung_up, Reply<JoinResult> reply,
                                 Deferred& after) {
  const AttemptId id = {RankSlotId{entry.claim.seat_id()}, ClaimId{RandomId()}};
  // The reply owns the stop callback, which takes `mutex_` and so must be destroyed outside it.
  const auto on_hang_up =
      std::make_shared<std::optional<std::stop_callback<std::function<void()>>>>();
  entry.attempt = {entry.claim, Clock::now() + absl::ToChronoNanoseconds(timeout),
                   [on_hang_up, reply = std::move(reply)](
                       absl::StatusOr<JoinResult> joined) mutable { reply(std::move(joined)); }};
  entry.attempt->claim.set_claim_id(Raw(id.claim));
  entry.attempt->claim.set_kind(kind);
  after.Add([this, id, on_hang_up, hung_up] {
    on_hang_up->emplace(hung_up,
                        [this, id] { EndAttempt(id, absl::CancelledError("it gave up joining")); });
    Claim(id);
  });
}

GroupRegistry::Entry* GroupRegistry::FindAttempt(AttemptId id) {
  const auto found = entries_.find(id.slot);
  const bool is_open = found != entries_.end() && found->second.attempt &&
                       ClaimId{found->second.attempt->claim.claim_id()} == id.claim;
  return is_open ? &found->second : nullptr;
}

void GroupRegistry::Claim(AttemptId id) {
  MutexLock lock(mutex_);
  const Entry* const entry = FindAttempt(id);
  if (entry == nullptr || !entry->attempt->is_claiming) return;
  const absl::Duration left =
      std::max(absl::ZeroDuration(), absl::FromChrono(entry->attempt->deadline - Clock::now()));
  v1::PeerRequest request;
  *request.mutable_claim_seat() = entry->attempt->claim;
  *request.mutable_claim_seat()->mutable_timeout() = ToProto(left);
  lock.unlock();
  // The coordinator enforces the timeout, since it knows which ranks are missing.
  services_.cluster.AskCoordinator(std::move(request), left + services_.cluster.peer_timeout(),
                                   [this, id](const absl::StatusOr<v1::PeerResponse>& response) {
                                     OnClaimAnswered(id, response);
                                   });
}

void GroupRegistry::OnClaimAnswered(AttemptId id,
                                    const absl::StatusOr<v1::PeerResponse>& response) {
  if (response.ok() && response->has_epoch()) {
    if (absl::Status started = StartGroup(response->epoch()); !started.ok()) {
      EndAttempt(id, started);
    }
    return;
  }
  Deferred after;
  const MutexLock lock(mutex_);
  Entry* const entry = FindAttempt(id);
  if (entry == nullptr || !entry->attempt->is_claiming) return;
  Attempt& attempt = *entry->attempt;
  const Clock::time_point now = Clock::now();
  const bool is_taken = absl::IsAlreadyExists(response.status());
  if (is_taken && !attempt.refused_since) attempt.refused_since = now;
  const auto patience =
      RanksAtFault(response.status()).empty() ? kTakenSlotPatience : kEndedSlotPatience;
  if (response.ok()) {
    // The epoch comes with another local claim's answer, or from another node, and may be lost.
    services_.loop.After(services_.cluster.peer_timeout(), [this, id] { Claim(id); });
  } else if ((absl::IsUnavailable(response.status()) && now < attempt.deadline) ||
             (is_taken && now < *attempt.refused_since + patience)) {
    services_.loop.After(kRetryDelay, [this, id] { Claim(id); });
  } else {
    // Without an answer the coordinator may still hold the claim, so it must be withdrawn.
    attempt.is_claiming = absl::IsUnavailable(response.status());
    if (absl::IsAborted(response.status())) {
      entry->fenced = response.status();
      after.Add(
          [this, claim = entry->claim] { Withdraw(claim, ClaimId{}, /*releases_slot=*/true); });
    }
    after.Add([&] { EndAttempt(id, response.status()); });
  }
}

absl::Status GroupRegistry::StartGroup(const v1::Epoch& epoch) {
  FERRY_ASSIGN_OR_RETURN(const Placement placement,
                         Placement::Of(epoch, IdOf(services_.cluster.self())));
  const EpochId epoch_id{epoch.id()};
  const auto group = std::make_shared<Group>(services_, epoch, placement, [this, epoch_id] {
    const MutexLock lock(mutex_);
    groups_.erase(epoch_id);
    group_closed_.notify_all();
  });
  Deferred after;
  const MutexLock lock(mutex_);
  if (!groups_.emplace(epoch_id, group).second) return absl::OkStatus();  // A repeated answer.

  std::vector<AttemptId> placed;
  Clock::duration timeout = absl::ToChronoNanoseconds(kDefaultTimeout);
  const v1::Epoch::Node& own = epoch.nodes(placement.self);
  for (int index = 0; index < own.claim_ids_size(); ++index) {
    const AttemptId id = {RankSlotId{own.seat_ids(index)}, ClaimId{own.claim_ids(index)}};
    Entry* const entry = FindAttempt(id);
    if (entry == nullptr || !std::exchange(entry->attempt->is_claiming, false)) {
      after.Add([group, index] { group->Leave(index, "it ended while the group was forming"); });
      continue;
    }
    entry->slot.group = group;
    entry->slot.index = index;
    placed.push_back(id);
    timeout = std::min(timeout, absl::ToChronoNanoseconds(entry->slot.timeout));
  }
  after.Add([this, group, placed, timeout] {
    group->Start(absl::FromChrono(timeout), [this, placed](const absl::Status& outcome) {
      for (const AttemptId id : placed) EndAttempt(id, outcome);
    });
  });
  return absl::OkStatus();
}

void GroupRegistry::EndAttempt(AttemptId id, const absl::Status& outcome) {
  Deferred after;
  const MutexLock lock(mutex_);
  Entry* const entry = FindAttempt(id);
  if (entry == nullptr) return;
  constexpr char kCause[] = "it gave up joining";
  if (!outcome.ok() && entry->known == nullptr) {
    return after.Add([=, this] { Vacate(id.slot, kCause, outcome); });
  }
  Attempt attempt = *std::exchange(entry->attempt, std::nullopt);
  const RankSlot& slot = entry->slot;
  if (!outcome.ok()) {
    after.Add([this, slot, kCause, claim = attempt.claim, is_claiming = attempt.is_claiming] {
      slot.group->Leave(slot.index, kCause);
      if (is_claiming) Withdraw(claim, ClaimId{claim.claim_id()}, /*releases_slot=*/false);
    });
    return after.Reply(std::move(attempt.reply), outcome);
  }
  JoinResult joined = {id.slot, slot.rank()};
  if (attempt.claim.kind() == Request::KIND_SHRINK) {
    joined.former_ranks = FormerRanks(entry->known->epoch(), *slot.group);
  }
  entry->claim.set_rank(slot.rank());
  entry->claim.set_size(slot.group->placement().size);
  after.Add([freed = std::exchange(entry->known, slot.group)] {});
  after.Reply(std::move(attempt.reply), std::move(joined));
}

absl::StatusOr<GroupRegistry::Entry*> GroupRegistry::FindOwn(const Client& client,
                                                             RankSlotId slot_id) {
  const auto found = entries_.find(slot_id);
  if (found == entries_.end() || found->second.owner.get() != &client ||
      found->second.known == nullptr) {
    return absl::NotFoundError(absl::StrFormat(
        "this client has no group %d; it has been closed, or belongs to another client",
        Raw(slot_id)));
  }
  if (!found->second.attempt) return &found->second;
  const Request& claim = found->second.claim;
  return InvalidArgument("%s is forming again; wait until recover or shrink has returned",
                         DescribeGroup(claim.namespace_(), claim.group()));
}

absl::StatusOr<RankSlot> GroupRegistry::Find(const Client& client, RankSlotId slot_id) {
  const MutexLock lock(mutex_);
  FERRY_ASSIGN_OR_RETURN(const Entry* const entry, FindOwn(client, slot_id));
  return entry->slot;
}

absl::Status GroupRegistry::Leave(const Client& client, RankSlotId slot_id) {
  if (absl::Status found = Find(client, slot_id).status(); absl::IsNotFound(found)) return found;
  Vacate(slot_id, "it closed the group", absl::CancelledError("the group has been closed"));
  return absl::OkStatus();
}

// Releases the slot. A pending join, recover or shrink fails with `error`.
void GroupRegistry::Vacate(RankSlotId slot_id, const std::string& cause,
                           const absl::Status& error) {
  MutexLock lock(mutex_);
  const auto removed = entries_.extract(slot_id);
  lock.unlock();
  if (!removed) return;
  Entry& entry = removed.mapped();
  entry.owner->RemoveEndHook(entry.end_hook);
  if (entry.slot.group != nullptr) entry.slot.group->Leave(entry.slot.index, cause);
  // If the group forms first, StartGroup() finds the slot empty.
  const bool is_claiming = entry.attempt && entry.attempt->is_claiming;
  if (is_claiming || entry.slot.group != nullptr) {
    Withdraw(entry.claim, ClaimId{is_claiming ? entry.attempt->claim.claim_id() : 0},
             /*releases_slot=*/true);
  }
  if (entry.attempt) entry.attempt->reply(error);
}

void GroupRegistry::Withdraw(const Request& claim, ClaimId claim_id, bool releases_slot) {
  v1::PeerRequest request;
  v1::PeerRequest::Withdraw& withdraw = *request.mutable_withdraw();
  withdraw.set_namespace_(claim.namespace_());
  withdraw.set_group(claim.group());
  withdraw.set_claim_id(Raw(claim_id));
  if (releases_slot) withdraw.set_seat_id(claim.seat_id());
  services_.cluster.TellCoordinator(std::move(request));
}

void GroupRegistry::Reannounce() {
  Deferred after;
  const MutexLock lock(mutex_);  // Held throughout, so no Withdraw() overtakes these.
  std::map<std::shared_ptr<Group>, v1::PeerRequest> requests;
  for (const auto& [id, entry] : entries_) {
    if (entry.slot.group == nullptr || !entry.fenced.ok()) continue;
    requests[entry.slot.group].mutable_restore_epoch()->add_held_seat_ids(Raw(id));
  }
  for (auto& [group, request] : requests) {
    request.mutable_restore_epoch()->set_member_id(services_.cluster.self().id());
    *request.mutable_restore_epoch()->mutable_epoch() = group->epoch();
    services_.cluster.TellCoordinator(std::move(request));
    after.Add([ended = group] { ended->RepeatEnd(); });
  }
}

std::shared_ptr<Group> GroupRegistry::FindEpoch(EpochId epoch_id) {
  const MutexLock lock(mutex_);
  const auto found = groups_.find(epoch_id);
  return found == groups_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Group>> GroupRegistry::All() {
  std::vector<std::shared_ptr<Group>> all;
  const MutexLock lock(mutex_);
  for (const auto& [id, group] : groups_) all.push_back(group);
  return all;
}

void GroupRegistry::Describe(v1::NodeStatus& status) {
  for (const std::shared_ptr<Group>& group : All()) *status.add_groups() = group->Describe();
  const MutexLock lock(mutex_);
  for (const auto& [id, entry] : entries_) {
    if (!entry.attempt || !entry.attempt->is_claiming) continue;
    const Request& claim = entry.attempt->claim;
    v1::NodeStatus::Group& group = *status.add_forming_groups();
    group.set_namespace_(claim.namespace_());
    group.set_name(claim.group());
    group.set_size(claim.size());
    group.add_local_ranks(claim.rank());
    v1::Wait& wait = *group.mutable_wait();
    wait.set_op(std::array{"join", "recover", "shrink"}[claim.kind()]);
    wait.add_arrived_ranks(claim.rank());
    *wait.mutable_duration() = ToProto(absl::FromChrono(Clock::now() - entry.attempt->began));
  }
}

void GroupRegistry::Close() {
  {
    MutexLock lock(mutex_);
    group_closed_.wait_for(lock, std::chrono::seconds(2), [this] {
      mutex_.AssertHeld();
      return groups_.empty();
    });
  }
  for (const auto& group : All()) {
    group->HearEnd({absl::UnavailableError("the daemon is shutting down")});
  }
}

}  // namespace ferry::server
