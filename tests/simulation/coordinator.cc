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
    watched_[IdOf(member)] = {std::stoi(member.name()), world_.now()};
  };
  catalog_.emplace(server::Catalog::Options{id(), static_cast<uint64_t>(wall_time.count() / 1000),
                                            5 * kRetryPause, kPeerTimeout},
                   server::Catalog::Hooks{
                       watch, std::bind_front(&Daemon::Send, this),
                       [this](const auto&, const v1::Manifest& manifest) { Check(manifest); }});
}

void Daemon::UpdateCatalog(absl::FunctionRef<void(Step)> change) {
  {
    server::Deferred after;
    change({world_.now(), after});
    TellOracle();
  }
  const Instant next = catalog_->next_tick();
  if (next >= next_tick_) return;
  After((next_tick_ = next) - world_.now(), [this, next] {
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
  if (newest == nullptr || CoordinatorOf(newest->manifest()) != id()) return;
  const auto& known = cluster_.oracle.versions();
  const auto same = known.find(IdOf(newest->info()));
  if (same != known.end() && newest->info().serial() <= last_commit_serial_) return;
  last_commit_serial_ = newest->info().serial();
  cluster_.oracle.OnCommitted(newest->manifest(),
                              newest->info().serial() != newest->first_manifest().info().serial());
}

void Daemon::Send(const v1::Member& member, const v1::CatalogUpdate& update) {
  if (!is_alive_) return;
  const int node = std::stoi(member.name());
  world_.Call(
      0, node,
      [&cluster = cluster_, node, update, own = id()](server::WeightsReply reply) {
        // Whichever daemon now has that address gets it.
        const std::shared_ptr<Daemon> daemon = cluster.daemons[node];
        if (daemon == nullptr) return reply(absl::UnavailableError("connection refused"));
        daemon->Hear(update, own, std::move(reply));
      },
      [this, weak = weak_from_this(), member,
       update](const absl::StatusOr<v1::WeightsResponse>& answer) {
        if (weak.expired() || !is_alive_) return;
        if (!absl::IsUnavailable(answer.status())) {
          UpdateCatalog([&](Step step) {
            catalog_->OnDelivered(IdOf(member), update.sequence(), answer, step);
          });
        } else if (catalog_->IsDue(IdOf(member), update.sequence())) {
          After(kRetryPause, [this, member, update] { Send(member, update); });
        }
      });
}

void Daemon::Check(const v1::Manifest& manifest) {
  ++check_count_;
  checks_end_at_ = std::max(checks_end_at_, world_.now()) + world_.UpTo(world_.Chance(5) ? 400 : 5);
  After(checks_end_at_ - world_.now(), [this, manifest, completed = world_.now()] {
    --check_count_;
    absl::StatusOr<server::ModelVersions::Contents> contents =
        server::ModelVersions::Contents{1, 1};
    if (const absl::Status status = CallRoll(manifest, completed); !status.ok()) contents = status;
    UpdateCatalog([&](Step step) { catalog_->OnChecked(kModel, IdOf(manifest), contents, step); });
  });
}

absl::Status Daemon::CallRoll(const v1::Manifest& manifest, Instant completed) const {
  for (int rank = 0; manifest.has_roll_call() && rank < manifest.shards_size(); ++rank) {
    const v1::Member& member = manifest.holders(manifest.shards(rank).holder());
    const int node = std::stoi(member.name());
    const Daemon* const holder = cluster_.daemons[node].get();
    if (holder == nullptr || holder->id() != IdOf(member) || !world_.CanReach(0, node)) {
      return PeerLostError("it did not answer the roll call", {rank});
    }
    FERRY_RETURN_IF_ERROR(holder->inventory_.AnswerRollCall(
        IdOf(manifest.shards(rank)), server::Coming::Of(manifest.roll_call(), completed)));
  }
  return absl::OkStatus();
}

}  // namespace ferry::simulation
