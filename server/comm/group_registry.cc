#include "server/comm/group_registry.h"

#include "core/secret.h"
#include "core/text.h"
#include "core/wire.h"
#include "server/comm/ccl/ccl_backends.h"
#include "server/exec/op.h"

namespace ferry::server {
namespace {

constexpr absl::Duration kRetryDelay = absl::Milliseconds(50);

// A seat that was just given up stays taken until the news has reached the coordinator.
constexpr absl::Duration kTakenSeatPatience = absl::Seconds(1);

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
uint64_t NewSeatId() { return (RandomId() >> 12) + 1; }

}  // namespace

void GroupRegistry::Join(const std::shared_ptr<Client>& client, const v1::JoinGroupRequest& request,
                         const std::stop_token& hung_up, Reply<uint64_t> reply) {
  const uint64_t id = NewSeatId();
  v1::PeerRequest::ClaimSeat claim;
  claim.set_claim_id(id);
  *claim.mutable_member() = services_.cluster.self();
  claim.set_namespace_(client->options().name_space);
  claim.set_group(request.name());
  claim.set_rank(request.rank());
  claim.set_size(request.size());
  *claim.mutable_timeout() = request.has_timeout() ? request.timeout() : ToProto(kDefaultTimeout);
  if (const absl::Status valid = CheckClaim(claim); !valid.ok()) return reply(valid);
  const absl::StatusOr<Backend> backend = ChooseGpuBackend(request.backend(), *services_.ccl);
  if (!backend.ok()) return reply(backend.status());

  // The reply owns the callback, because replies are destroyed outside the lock that it takes.
  const auto on_hang_up =
      std::make_shared<std::optional<std::stop_callback<std::function<void()>>>>();
  reply = [on_hang_up, answer = std::move(reply)](absl::StatusOr<uint64_t> seat) mutable {
    answer(std::move(seat));
  };

  {
    const std::lock_guard lock(mutex_);
    entries_[id] = {.owner = client,
                    .claim = claim,
                    .since = EventLoop::Clock::now(),
                    .reply = std::move(reply),
                    .seat = {.timeout = *FromProto(claim.timeout()), .gpu_backend = *backend}};
  }
  const uint64_t hook =
      client->AddEndHook([this, id](const std::string& cause) { Vacate(id, cause); });
  {
    const std::lock_guard lock(mutex_);
    if (const auto entry = entries_.find(id); entry != entries_.end()) {
      entry->second.end_hook = hook;
    }
  }
  on_hang_up->emplace(hung_up, [this, id] { AbandonJoin(id); });
  Claim(id);
}

void GroupRegistry::Claim(uint64_t id) {
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end() || found->second.seat.group != nullptr) return;
  const Entry& entry = found->second;
  const absl::Duration left = std::max(absl::ZeroDuration(), entry.seat.timeout - entry.Waited());
  v1::PeerRequest request;
  *request.mutable_claim_seat() = entry.claim;
  *request.mutable_claim_seat()->mutable_timeout() = ToProto(left);
  lock.unlock();
  // The coordinator keeps the time, since it knows who is missing.
  services_.cluster.AskCoordinator(std::move(request), left + services_.cluster.peer_timeout(),
                                   [this, id](const absl::StatusOr<v1::PeerResponse>& response) {
                                     OnClaimAnswered(id, response);
                                   });
}

void GroupRegistry::OnClaimAnswered(uint64_t id, const absl::StatusOr<v1::PeerResponse>& response) {
  if (response.ok() && response->has_epoch()) {
    if (absl::Status started = StartGroup(response->epoch()); !started.ok()) {
      AnswerJoin(id, started);
    }
    return;
  }
  Deferred after;
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end() || found->second.seat.group != nullptr) return;
  const Entry& entry = found->second;
  if (response.ok()) {
    // The epoch comes with another rank's answer. Should that be lost, start again.
    services_.loop.After(services_.cluster.peer_timeout(), [this, id] { Claim(id); });
  } else if ((absl::IsUnavailable(response.status()) && entry.Waited() < entry.seat.timeout) ||
             (absl::IsAlreadyExists(response.status()) && entry.Waited() < kTakenSeatPatience)) {
    services_.loop.After(kRetryDelay, [this, id] { Claim(id); });
  } else {
    after.Add([&] { AnswerJoin(id, response.status()); });
  }
}

absl::Status GroupRegistry::StartGroup(const v1::Epoch& epoch) {
  FERRY_ASSIGN_OR_RETURN(const Placement placement,
                         Placement::Of(epoch, services_.cluster.self().id()));
  const auto group = std::make_shared<Group>(services_, epoch, placement, [this, id = epoch.id()] {
    const std::lock_guard lock(mutex_);
    groups_.erase(id);
    group_closed_.notify_all();
  });

  Deferred after;
  const std::lock_guard lock(mutex_);
  if (!groups_.emplace(epoch.id(), group).second) return absl::OkStatus();  // A repeated answer.
  std::vector<uint64_t> seated;
  absl::Duration timeout = kDefaultTimeout;
  for (int index = 0; index < epoch.claim_ids_size(); ++index) {
    const auto entry = entries_.find(epoch.claim_ids(index));
    if (entry == entries_.end() || entry->second.seat.group != nullptr) {
      after.Add([group, index] { group->Leave(index, "it ended while the group was forming"); });
      continue;
    }
    entry->second.seat.group = group;
    entry->second.seat.index = index;
    seated.push_back(entry->first);
    timeout = std::min(timeout, entry->second.seat.timeout);
  }
  after.Add([this, group, seated, timeout] {
    group->Start(timeout, [this, seated](const absl::Status& outcome) {
      for (const uint64_t id : seated) AnswerJoin(id, outcome);
    });
  });
  return absl::OkStatus();
}

void GroupRegistry::AnswerJoin(uint64_t id, const absl::Status& outcome) {
  Deferred after;
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end() || !found->second.reply) return;
  Entry& entry = found->second;
  if (outcome.ok()) return after.Reply(std::exchange(entry.reply, nullptr), id);
  after.Add([owner = entry.owner, hook = entry.end_hook] { owner->RemoveEndHook(hook); });
  after.Reply(std::move(entry.reply), outcome);
  entries_.erase(found);
}

absl::StatusOr<Seat> GroupRegistry::Find(const Client& client, uint64_t seat_id) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(seat_id);
  if (found == entries_.end() || found->second.owner.get() != &client || found->second.reply) {
    return absl::NotFoundError(absl::StrFormat(
        "this client has no group %d; it has been closed, or belongs to another client", seat_id));
  }
  return found->second.seat;
}

absl::Status GroupRegistry::Leave(const Client& client, uint64_t seat_id) {
  FERRY_RETURN_IF_ERROR(Find(client, seat_id).status());
  Vacate(seat_id, "it closed the group");
  return absl::OkStatus();
}

void GroupRegistry::AbandonJoin(uint64_t id) {
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end() || !found->second.reply) return;
  lock.unlock();
  Vacate(id, "it gave up joining");
}

void GroupRegistry::Vacate(uint64_t id, const std::string& cause) {
  std::unique_lock lock(mutex_);
  const auto removed = entries_.extract(id);
  lock.unlock();
  if (!removed) return;
  Entry& entry = removed.mapped();
  entry.owner->RemoveEndHook(entry.end_hook);
  if (entry.reply) entry.reply(ClientEndedError(cause));
  if (entry.seat.group != nullptr) return entry.seat.group->Leave(entry.seat.index, cause);

  // If the group forms first, StartGroup() finds the seat empty.
  v1::PeerRequest request;
  request.mutable_withdraw_claim()->set_claim_id(id);
  services_.cluster.TellCoordinator(request);
}

std::shared_ptr<Group> GroupRegistry::FindEpoch(uint64_t epoch_id) {
  const std::lock_guard lock(mutex_);
  const auto found = groups_.find(epoch_id);
  return found == groups_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Group>> GroupRegistry::All() {
  std::vector<std::shared_ptr<Group>> all;
  const std::lock_guard lock(mutex_);
  for (const auto& [id, group] : groups_) all.push_back(group);
  return all;
}

void GroupRegistry::Close() {
  {
    std::unique_lock lock(mutex_);
    group_closed_.wait_for(lock, std::chrono::seconds(2), [this] { return groups_.empty(); });
  }
  for (const auto& group : All()) {
    group->HearEnd({absl::UnavailableError("the daemon is shutting down")});
  }
}

}  // namespace ferry::server
