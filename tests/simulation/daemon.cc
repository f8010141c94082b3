// A simulated daemon's part as holder and reader. coordinator.cc has its part as coordinator.
#include "tests/simulation/daemon.h"

#include <algorithm>

namespace ferry::simulation {
namespace {

using Actions = server::Inventory::Actions;
using Answer = absl::StatusOr<v1::WeightsResponse>;

v1::Member NewMember(World& world, int node) {
  v1::Member member;
  member.set_id(world.NewId());
  member.set_name(absl::StrCat(node));
  return member;
}

// Null if that life of the daemon is over.
Daemon* Find(Cluster& cluster, const v1::Member& member) {
  Daemon* const daemon = cluster.daemons[std::stoi(member.name())].get();
  return daemon != nullptr && daemon->id() == IdOf(member) ? daemon : nullptr;
}

}  // namespace

struct Daemon::Fetching {
  server::VersionSearch search;
  Oracle::Fetch facts;
  FetchReply reply;
};

Daemon::Daemon(Cluster& cluster, int node)
    : cluster_(cluster),
      world_(cluster.world),
      node_(node),
      disk_(cluster.disks[node]),
      self_(NewMember(world_, node)),
      inventory_(self_, disk_.exists) {}

void Daemon::Start() {
  world_.Trace("node %d starts, with %d folders", node_, disk_.folders.size());
  cluster_.oracle.OnDaemonStarted(id());
  inventory_.Load(disk_.drops);
  inventory_.Load(disk_.marks);
  for (const auto& [version_id, folder] : disk_.folders) {
    const auto manifest = std::make_shared<v1::Manifest>(*folder.manifest);
    *manifest->mutable_holders(folder.holder) = self_;
    inventory_.Load({kModel, manifest, folder.holder});
    folders_.insert(version_id);
    UseDisk([this, version_id = version_id] { Verify(version_id); });
  }
  if (node_ == 0 && !cluster_.etcd) StartCatalog();
  Heartbeat();
}

void Daemon::Kill() {
  world_.Trace("node %d ends", node_);
  is_alive_ = false;
  cluster_.oracle.OnDaemonEnded(id());
  const std::shared_ptr<Daemon> self = std::exchange(cluster_.daemons[node_], nullptr);
  if (catalog_) StepDown();
}

void Daemon::Drain() {
  is_draining_ = true;
  Apply(inventory_.Drain());
}

void Daemon::After(Period delay, absl::AnyInvocable<void()> event) {
  world_.After(delay, [weak = weak_from_this(), event = std::move(event)]() mutable {
    if (const std::shared_ptr<Daemon> self = weak.lock(); self && self->is_alive_) event();
  });
}

// What Cluster does: join, notice lost members, and exit once drained.
void Daemon::Heartbeat() {
  if (cluster_.etcd) catalog_ ? Renew() : Observe();
  Follow();
  if (catalog_) {
    WatchMembers();
    CommitChecked();
  }
  const Daemon* const coordinator = cluster_.daemons[leader_node_].get();
  const bool is_busy =
      disk_job_count_ > 0 || check_count_ > 0 || (catalog_ && catalog_->has_undelivered());
  if (is_draining_ && !is_busy && (pending_.empty() || coordinator == nullptr)) return Kill();
  After(kRetryPause, [this] { Heartbeat(); });
}

uint64_t Daemon::HighestSerialSeen() const {
  uint64_t highest = 0;
  for (const VersionId version_id : folders_) {
    if (!disk_.folders.contains(version_id)) continue;
    highest = std::max(highest, disk_.folders.at(version_id).manifest->info().serial());
  }
  for (const auto& copy : cache_) highest = std::max(highest, copy->info().serial());
  return highest;
}

void Daemon::AskCoordinator(v1::CatalogRequest request, server::WeightsReply reply) {
  const uint64_t seen = request.has_hello() ? HighestSerialSeen() : 0;
  world_.Call(
      node_, leader_node_,
      [&cluster = cluster_, node = leader_node_, term = term_, request = std::move(request),
       seen](server::WeightsReply answer) {
        const std::shared_ptr<Daemon> coordinator = cluster.daemons[node];
        if (coordinator == nullptr) return answer(absl::UnavailableError("connection refused"));
        coordinator->ServeAsCoordinator(request, term,
                                        [&cluster, id = coordinator->coordinator_id_, seen,
                                         answer = std::move(answer)](Answer given) mutable {
                                          if (given.ok()) cluster.oracle.OnGreeted(id, seen);
                                          answer(std::move(given));
                                        });
      },
      [weak = weak_from_this(), reply = std::move(reply)](Answer answer) mutable {
        if (const auto self = weak.lock(); self && self->is_alive_) reply(std::move(answer));
      });
}

void Daemon::SendNews() {
  if (is_sending_) return;
  std::optional<v1::CatalogRequest> request = inventory_.NextRequest(world_.now());
  if (!request) return;
  is_sending_ = true;
  AskCoordinator(*std::move(request), [this](const Answer& answer) {
    Apply(inventory_.OnAnswer(answer));
    After(answer.ok() ? Period() : kRetryPause, [this] {
      is_sending_ = false;
      SendNews();
    });
  });
}

void Daemon::Hear(const v1::CatalogUpdate& update, MemberId coordinator_id,
                  server::WeightsReply reply) {
  const absl::StatusOr<Actions> actions = inventory_.Hear(update);
  Apply(actions.value_or(Actions()), coordinator_id);
  if (!actions.ok()) return reply(actions.status());
  v1::WeightsResponse response;
  response.set_has_recorded_drops(has_recorded_drops_);
  response.set_has_recorded_marks(has_recorded_marks_);
  reply(response);
}

void Daemon::Apply(const Actions& actions, MemberId coordinator_id) {
  for (const auto& [part, files, is_dropped] : actions.releases) {
    const VersionId version_id = IdOf(*part.manifest);
    for (const ShardId shard_id : part.ShardIds()) {
      if (shards_.erase(shard_id) > 0) cluster_.oracle.OnFreed(version_id, disk_);
    }
    if (files != Actions::Files::kStay) folders_.erase(version_id);
    if (files != Actions::Files::kErase || !disk_.folders.contains(version_id)) continue;
    world_.Trace("node %d erases %x", node_, version_id);
    cluster_.oracle.OnErasing(version_id, coordinator_id);
    disk_.folders.erase(version_id);
  }
  for (const v1::Drop& drop : actions.drops) {
    std::erase_if(cache_, [&](const server::ManifestPointer& copy) {
      const v1::VersionInfo& info = copy->info();
      return server::Covers(drop, kModel, info.version(), info.serial()) ||
             std::ranges::count(drop.version_ids(), info.id()) > 0;
    });
  }
  if (actions.must_record_marks) {
    has_recorded_marks_ = !disk_.is_full;
    if (has_recorded_marks_) disk_.marks = inventory_.MarksToRecord();
  }
  if (actions.must_record_drops) {
    has_recorded_drops_ = !disk_.is_full;
    disk_.was_ever_full |= disk_.is_full;
    if (has_recorded_drops_) disk_.drops = inventory_.DropsToRecord();
  }
  for (const server::Inventory::Part& part : actions.saves) {
    const VersionId version_id = IdOf(*part.manifest);
    folders_.insert(version_id);
    UseDisk([this, part, version_id] {
      if (!folders_.contains(version_id)) return;
      world_.Trace("node %d %s %x", node_, disk_.is_full ? "cannot save" : "saves", version_id);
      if (disk_.is_full) {
        folders_.erase(version_id);
      } else {
        disk_.folders[version_id] = {part.manifest, part.holder};
        cluster_.oracle.OnVerified(version_id, part.holder, id());
      }
      inventory_.OnSaved(version_id,
                         disk_.is_full ? absl::ResourceExhaustedError("full") : absl::OkStatus());
      SendNews();
    });
  }
  for (const auto& [shard_id, outcome] : actions.outcomes) {
    if (!outcome.ok()) shards_.erase(shard_id);
    pending_.extract(shard_id).mapped()(outcome.status());
  }
  SendNews();
}

void Daemon::UseDisk(absl::AnyInvocable<void()> job) {
  ++disk_job_count_;
  disk_free_at_ = std::max(disk_free_at_, world_.now()) + world_.UpTo(world_.Chance(20) ? 900 : 60);
  After(disk_free_at_ - world_.now(), [this, job = std::move(job)]() mutable {
    --disk_job_count_;
    job();
  });
}

void Daemon::Verify(VersionId version_id) {
  if (!folders_.contains(version_id)) return;
  const Folder& folder = disk_.folders.at(version_id);
  world_.Trace("node %d finds %x %s", node_, version_id, folder.is_damaged ? "damaged" : "intact");
  if (folder.is_damaged) {
    folders_.erase(version_id);
  } else {
    cluster_.oracle.OnVerified(version_id, folder.holder, id());
  }
  Apply(inventory_.OnVerified(
      version_id, folder.is_damaged ? absl::UnavailableError("damaged") : absl::OkStatus()));
}

bool Daemon::Has(VersionId version_id, int holder) const {
  const auto& shards = cluster_.oracle.versions().at(version_id).manifest.shards();
  const auto own = std::ranges::find(shards, holder, &v1::Manifest::Shard::holder);
  if (shards_.contains(IdOf(*own))) return true;
  const auto folder = disk_.folders.find(version_id);
  return folders_.contains(version_id) && folder != disk_.folders.end() &&
         folder->second.holder == holder && !folder->second.is_damaged;
}

void Daemon::Publish(v1::ShardOffer offer, Done on_outcome) {
  if (is_draining_) return on_outcome(absl::UnavailableError("shutting down"));
  if (absl::Status fenced = inventory_.CheckNotFenced(kModel, offer); !fenced.ok()) {
    return on_outcome(fenced);
  }
  Apply(inventory_.TrimBacklog(kModel, offer.rank(), 3));
  const ShardId shard_id = IdOf(offer);
  shards_.insert(shard_id);
  pending_[shard_id] = std::move(on_outcome);
  inventory_.Add(kModel, std::move(offer), world_.now());
  inventory_.Ready(shard_id);
  SendNews();
}

void Daemon::EndPublisher(ClientId publisher_id, bool has_died) {
  inventory_.OnPublisherEnded(publisher_id, has_died ? "killed" : "");
  SendNews();
}

void Daemon::Drop(std::optional<int64_t> label) {
  v1::CatalogRequest request;
  kModel.WriteTo(request).mutable_drop();
  if (label) request.mutable_drop()->set_version(*label);
  if (!label) cluster_.oracle.OnDroppingModel();
  AskCoordinator(request, [this](const Answer& answer) {
    world_.Trace("the drop ends: %s", answer.status().ToString());
    if (!answer.ok()) return;
    for (const v1::VersionInfo& info : answer->versions()) cluster_.oracle.OnDropped(IdOf(info));
  });
}

void Daemon::Mark(VersionId version_id, const std::string& tag) {
  v1::CatalogRequest request;
  kModel.WriteTo(request).mutable_add_mark()->set_version_id(Raw(version_id));
  request.mutable_add_mark()->set_tag(tag);
  AskCoordinator(request, [this, version_id, tag](const Answer& answer) {
    world_.Trace("the mark '%s' of %x ends: %s", tag, version_id, answer.status().ToString());
    if (!answer.ok()) return;
    ++cluster_.mark_count;
    tag.empty() ? cluster_.oracle.OnRolledBack(answer->versions(0))
                : cluster_.oracle.OnTagged(tag, version_id);
  });
}

void Daemon::Untag(const std::string& tag) {
  v1::CatalogRequest request;
  kModel.WriteTo(request).mutable_untag()->set_tag(tag);
  cluster_.oracle.OnUntagging(tag);
  AskCoordinator(request, [](const Answer&) {});
}

server::VersionSearch::Local Daemon::Local() const {
  server::VersionSearch::Local local = {{cache_.begin(), cache_.end()}};
  inventory_.AddTo(kModel, local);
  return local;
}

void Daemon::Fetch(v1::VersionSelector selector, VersionId last_id, FetchReply reply) {
  Search(std::make_shared<Fetching>(
      server::VersionSearch(kModel, selector, kPeerTimeout, world_.now()),
      Oracle::Fetch{selector, id(), world_.now(), last_id}, std::move(reply)));
}

void Daemon::Search(const std::shared_ptr<Fetching>& fetching) {
  AskCoordinator(fetching->search.NextRequest(Local(), world_.now()), [this,
                                                                       fetching](Answer answer) {
    const bool was_answered = answer.ok();
    fetching->facts.coordinator_id = MemberId{was_answered ? std::stoull(answer->address()) : 0};
    const auto found = fetching->search.OnAnswer(std::move(answer), Local(), world_.now());
    if (!found.ok()) return Conclude(*fetching, found.status());
    if (!found->has_value()) {
      return After(was_answered ? Period() : kRetryPause, [this, fetching] { Search(fetching); });
    }
    After(world_.UpTo(40), [this, fetching, found = **found] {
      const absl::Status copied = CachedCopy(found);
      if (copied.ok()) return Conclude(*fetching, found.manifest().info());
      const absl::Status end = fetching->search.OnFailed(found, copied, world_.now());
      end.ok() ? Search(fetching) : Conclude(*fetching, end);
    });
  });
}

absl::Status Daemon::CachedCopy(const v1::Found& found) {
  const v1::Manifest& manifest = found.manifest();
  const VersionId version_id = IdOf(manifest);
  const auto reach = [&](const v1::Member& member) {
    return world_.CanReach(node_, std::stoi(member.name())) ? Find(cluster_, member) : nullptr;
  };
  const auto has_copy = [&](const Daemon* daemon) {
    return daemon != nullptr && std::ranges::any_of(daemon->cache_, [&](const auto& copy) {
             return IdOf(*copy) == version_id;
           });
  };
  const bool is_held = Oracle::Covers(manifest, [&](int holder) {
    const Daemon* const daemon = reach(manifest.holders(holder));
    return std::ranges::count(found.absent_holders(), holder) == 0 && daemon != nullptr &&
           daemon->Has(version_id, holder);
  });
  if (inventory_.drops().Lists(version_id)) return absl::UnavailableError("it has been dropped");
  if (has_copy(this)) return absl::OkStatus();
  if (!is_held && std::ranges::none_of(found.caches(), has_copy, reach)) {
    return absl::UnavailableError("no source");
  }
  if (cache_.size() == 2) cache_.pop_front();
  cache_.push_back(std::make_shared<v1::Manifest>(manifest));
  cached_since_[version_id] = world_.now();
  const Disk& coordinators = cluster_.disks[0];
  const bool has_record = !cluster_.etcd && coordinators.exists && !coordinators.was_ever_full;
  if (manifest.needs_coordinator() && (found.absent_holders().empty() || has_record)) {
    world_.Violate(5, "the copy of %x needs a coordinator, though it could be noted", version_id);
  }
  inventory_.OnCached(kModel, manifest.info());
  SendNews();
  return absl::OkStatus();
}

void Daemon::Conclude(Fetching& fetching, const absl::StatusOr<v1::VersionInfo>& result) {
  for (const server::ManifestPointer& copy : cache_) {
    const VersionId version_id = IdOf(*copy);
    // Rule 4 comes first where a drop could not know of the copy.
    if (copy->needs_coordinator() && fetching.facts.coordinator_id == MemberId{}) continue;
    if (cached_since_.at(version_id) < fetching.facts.started)
      fetching.facts.cached.insert(version_id);
  }
  world_.Trace("node %d fetches %s", node_,
               result.ok() ? absl::StrFormat("%x", result->id()) : result.status().ToString());
  cluster_.oracle.OnFetched(
      fetching.facts, result.ok() ? absl::StatusOr<VersionId>(IdOf(*result)) : result.status());
  fetching.reply(result);
}

}  // namespace ferry::simulation
