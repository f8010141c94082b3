// A simulated daemon's part as coordinator.
#include "tests/simulation/daemon.h"

namespace ferry::simulation {
namespace {

using Step = server::Catalog::Step;

constexpr std::chrono::hours kTimeSince1970(24 * 365 * 57);

}  // namespace

void Daemon::StartCatalog() {
  const Period wall_time = kTimeSince1970 + world_.now().time_since_epoch() + cluster_.clock_error;
  const auto watch = [this](const v1::Member& member) {
    if (IdOf(member) == coordinator_id_) return;
    watched_[IdOf(member)] = {std::stoi(member.name()), world_.now()};
  };
  const auto serial = static_cast<uint64_t>(wall_time.count() / 1000);
  coordinator_id_ = cluster_.etcd ? MemberId{world_.NewId()} : id();
  catalog_.emplace(server::Catalog::Options{coordinator_id_, serial, 5 * kRetryPause, kPeerTimeout},
                   server::Catalog::Hooks{
                       watch, std::bind_front(&Daemon::Send, this),
                       [this](const auto&, const v1::Manifest& manifest) { Check(manifest); }});
  if (!cluster_.etcd) return;
  cluster_.oracle.OnElected(coordinator_id_);
  ledger_.emplace(cluster_.etcd->ledger, serial);
  SaveLedger();
  UpdateCatalog([&](Step step) {
    catalog_->Serve(ledger_->Hello(coordinator_id_), [](const auto&) {}, step);
  });
}

void Daemon::AfterInTerm(Period delay, absl::AnyInvocable<void()> event) {
  After(delay, [this, own = coordinator_id_, event = std::move(event)]() mutable {
    if (own == coordinator_id_) event();
  });
}

// What Liveness does.
void Daemon::WatchMembers() {
  for (auto next = watched_.begin(); next != watched_.end();) {
    const auto watched = next++;
    const MemberId member_id = watched->first;
    auto& [node, heard] = watched->second;
    Daemon* const member = cluster_.daemons[node].get();
    const bool is_there = member != nullptr && member->id() == member_id;
    const bool is_reached = world_.CanReach(node_, node);
    if (is_reached && is_there) heard = world_.now();
    if (is_reached ? is_there : world_.now() < heard + kPeerTimeout) continue;
    world_.Trace("node %d is lost", node);
    if (is_there && member->admitted_by_ == coordinator_id_) member->admitted_by_ = {};
    if (mandate_ && is_reached && member == nullptr) mandate_->OnExited(absl::StrCat(node));
    watched_.erase(watched);
    UpdateCatalog(
        [&](Step step) { catalog_->OnMemberLost(member_id, "simulated", !is_reached, step); });
  }
}

void Daemon::ServeAsCoordinator(const v1::CatalogRequest& request, uint64_t term,
                                server::WeightsReply reply) {
  if (term != term_ || !HasMandate()) return reply(absl::UnavailableError("no mandate"));
  UpdateCatalog([&](Step step) {
    catalog_->Serve(
        request,
        [this, reply = std::move(reply)](absl::StatusOr<v1::WeightsResponse> answer) mutable {
          if (!HasMandate()) return reply(absl::UnavailableError("no mandate"));
          // Simulated daemons have no use for an address, so it says who answered.
          if (answer.ok()) answer->set_address(absl::StrCat(Raw(coordinator_id_)));
          reply(std::move(answer));
        },
        step);
  });
}

void Daemon::UpdateCatalog(absl::FunctionRef<void(Step)> change) {
  {
    server::Deferred after;
    change({world_.now(), after});
    TellOracle();
  }
  if (ledger_ && ledger_->NoteSerial(catalog_->last_serial())) SaveLedger();
  const Instant next = catalog_->next_tick();
  if (next >= next_tick_) return;
  AfterInTerm((next_tick_ = next) - world_.now(), [this, next] {
    if (next != next_tick_) return;
    next_tick_ = server::kNever;
    UpdateCatalog([&](Step step) { catalog_->Tick(step); });
  });
}

// The oracle hears of commits and drops at once, though the updates may be queued behind others.
void Daemon::TellOracle() {
  if (catalog_->drops().last_serial() != last_drop_serial_) {
    last_drop_serial_ = catalog_->drops().last_serial();
    v1::StoredDrops all;
    catalog_->drops().CopyTo(*all.mutable_drops());
    for (const v1::Drop& drop : all.drops()) cluster_.oracle.OnDropping(drop);
  }
  const server::CommittedVersion* const newest = catalog_->NewestOf(kModel);
  if (newest == nullptr || CoordinatorOf(newest->manifest()) != coordinator_id_) return;
  const auto& known = cluster_.oracle.versions();
  // Rollbacks that were held until the coordinator had settled all happen in one step.
  for (const v1::Mark& mark : catalog_->marks().Of(kModel)) {
    if (!server::IsRollback(mark) || mark.serial() <= last_commit_serial_ ||
        mark.serial() >= newest->info().serial() ||
        MemberId{mark.coordinator_id()} != coordinator_id_) {
      continue;
    }
    const auto first = std::make_shared<v1::Manifest>(known.at(IdOf(mark)).manifest);
    first->mutable_info()->clear_serial();
    cluster_.oracle.OnCommitted(*server::WithRollback(first, {mark}), /*is_rollback=*/true);
  }
  const auto same = known.find(IdOf(newest->info()));
  if (same != known.end() && newest->info().serial() <= last_commit_serial_) return;
  last_commit_serial_ = newest->info().serial();
  cluster_.oracle.OnCommitted(newest->manifest(),
                              newest->info().serial() != newest->first_manifest().info().serial());
}

void Daemon::Send(const v1::Member& member, v1::CatalogUpdate update) {
  if (coordinator_id_ == MemberId{}) return;
  update.set_term(term_);
  const auto answer = [this, weak = weak_from_this(), own = coordinator_id_, member,
                       update](const absl::StatusOr<v1::WeightsResponse>& given) {
    if (!weak.expired() && own == coordinator_id_) OnSent(member, update, given);
  };
  if (!HasMandate())
    return AfterInTerm({}, [answer] { answer(absl::UnavailableError("no mandate")); });
  if (was_deposed_by_member_)
    world_.Violate(6, "node %d sends an update after it was deposed", node_);
  if (ledger_ && IdOf(member) == coordinator_id_) {
    return AfterInTerm(world_.UpTo(10), [this, update, answer] {
      ledger_->Hear(update);
      v1::WeightsResponse response;
      response.set_has_recorded_drops(SaveLedger());
      response.set_has_recorded_marks(is_ledger_saved_);
      answer(response);
    });
  }
  const int node = std::stoi(member.name());
  world_.Call(
      node_, node,
      [&cluster = cluster_, node, update, own = coordinator_id_](server::WeightsReply reply) {
        // Whichever daemon now has that address gets it.
        const std::shared_ptr<Daemon> daemon = cluster.daemons[node];
        if (daemon == nullptr) return reply(absl::UnavailableError("connection refused"));
        if (daemon->term_ != update.term()) return reply(absl::UnavailableError("another term"));
        daemon->Hear(update, own, std::move(reply));
      },
      answer);
}

void Daemon::OnSent(const v1::Member& member, const v1::CatalogUpdate& update,
                    const absl::StatusOr<v1::WeightsResponse>& answer) {
  if (!absl::IsUnavailable(answer.status())) {
    UpdateCatalog(
        [&](Step step) { catalog_->OnDelivered(IdOf(member), update.sequence(), answer, step); });
  } else if (catalog_->IsDue(IdOf(member), update.sequence())) {
    AfterInTerm(kRetryPause, [this, member, update] { Send(member, update); });
  }
}

void Daemon::Check(const v1::Manifest& manifest) {
  ++check_count_;
  checks_end_at_ = std::max(checks_end_at_, world_.now()) + world_.UpTo(world_.Chance(5) ? 400 : 5);
  AfterInTerm(checks_end_at_ - world_.now(), [this, manifest, completed = world_.now()] {
    absl::StatusOr<server::ModelVersions::Contents> contents =
        server::ModelVersions::Contents{1, 1};
    if (const absl::Status status = CallRoll(manifest, completed); !status.ok()) contents = status;
    checked_.emplace_back(IdOf(manifest), contents);
    CommitChecked();
  });
}

void Daemon::CommitChecked() {
  for (; !checked_.empty() && HasMandate(); checked_.pop_front()) {
    if (was_deposed_by_member_) world_.Violate(6, "node %d commits after it was deposed", node_);
    --check_count_;
    UpdateCatalog([&](Step step) {
      catalog_->OnChecked(kModel, checked_.front().first, checked_.front().second, step);
    });
  }
}

absl::Status Daemon::CallRoll(const v1::Manifest& manifest, Instant completed) const {
  for (int rank = 0; manifest.has_roll_call() && rank < manifest.shards_size(); ++rank) {
    const v1::Member& member = manifest.holders(manifest.shards(rank).holder());
    const int node = std::stoi(member.name());
    Daemon* const holder = cluster_.daemons[node].get();
    if (holder == nullptr || holder->id() != IdOf(member) || !world_.CanReach(node_, node)) {
      return PeerLostError("it did not answer the roll call", {rank});
    }
    FERRY_RETURN_IF_ERROR(holder->inventory_.AnswerRollCall(
        IdOf(manifest.shards(rank)), server::Coming::Of(manifest.roll_call(), completed),
        manifest.roll_call().process_set()));
  }
  return absl::OkStatus();
}

}  // namespace ferry::simulation
