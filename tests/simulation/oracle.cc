#include "tests/simulation/oracle.h"

#include <algorithm>

namespace ferry::simulation {

bool Oracle::Covers(const v1::Manifest& manifest, absl::FunctionRef<bool(int holder)> has) {
  return std::ranges::all_of(manifest.shards(), [&](const v1::Manifest::Shard& wanted) {
    return std::ranges::any_of(manifest.shards(), [&](const v1::Manifest::Shard& replica) {
      return replica.layout_id() == wanted.layout_id() && has(replica.holder());
    });
  });
}

bool Oracle::IsStored(VersionId version_id) const {
  return Covers(versions_.at(version_id).manifest, [&](int holder) {
    return std::ranges::any_of(disks_, [&](const Disk& disk) {
      const auto folder = disk.folders.find(version_id);
      return folder != disk.folders.end() && folder->second.holder == holder &&
             !folder->second.is_damaged;
    });
  });
}

bool Oracle::MayBeDropped(const Version& version) const {
  const v1::VersionInfo& info = version.manifest.info();
  return version.was_dropped || std::ranges::any_of(drops_, [&](const v1::Drop& drop) {
           return version.first_serial < drop.serial() &&
                  (!drop.has_version() || drop.version() == info.version());
         });
}

void Oracle::OnElected(MemberId coordinator_id) {
  OnDaemonStarted(coordinator_id);
  uint64_t highest = 0;
  for (const auto& [id, floor] : floors_) highest = std::max(highest, floor);
  floors_[coordinator_id] = highest;
}

void Oracle::OnPublished(ShardId shard_id, int launch, int64_t label) {
  shards_[shard_id] = {launch, label};
}

void Oracle::OnGreeted(MemberId coordinator_id, uint64_t serial) {
  floors_[coordinator_id] = std::max(floors_[coordinator_id], serial);
}

void Oracle::OnCommitted(const v1::Manifest& manifest, bool is_rollback) {
  const v1::VersionInfo& info = manifest.info();
  const int launch = shards_.at(IdOf(manifest.shards(0))).first;
  world_.Trace("commit %x: step %d of launch %d, serial %d", IdOf(info), info.version(), launch,
               info.serial());
  for (const v1::Manifest::Shard& shard : manifest.shards()) {
    const auto [its_launch, label] = shards_.at(IdOf(shard));
    if (its_launch == launch && label == info.version()) continue;
    world_.Violate(1, "version %x mixes step %d of launch %d with step %d of launch %d", IdOf(info),
                   info.version(), launch, label, its_launch);
  }
  uint64_t& floor = floors_[CoordinatorOf(manifest)];
  if (info.serial() <= floor) {
    world_.Violate(2, "version %x has the serial %d, and a daemon has seen %d", IdOf(info),
                   info.serial(), floor);
  }
  floor = info.serial();
  if (versions_.contains(IdOf(info)) && versions_.at(IdOf(info)).dropped_for_good) {
    world_.Violate(4, "version %x commits again after its drop", IdOf(info));
  }
  Version& version = versions_[IdOf(info)];
  version.is_rolled_back = is_rollback;
  version.manifest = manifest;
  version.order = ++commit_count_;
  if (!is_rollback) {
    version.sure_order = version.first_order = version.order;
    version.first_serial = info.serial();
  }
  version.launch = launch;
  version.committed = world_.now();
}

void Oracle::OnVerified(VersionId version_id, int holder, MemberId daemon_id) {
  versions_.at(version_id).verified_by[holder].insert(daemon_id);
}

std::map<std::string, VersionId> Oracle::Tags() const {
  std::map<std::string, VersionId> tags = tags_;
  std::erase_if(tags, [&](const auto& tag) {
    const Version& version = versions_.at(tag.second);
    return version.was_restored || MayBeDropped(version);
  });
  return tags;
}

bool Oracle::IsTagged(VersionId version_id) const {
  return std::ranges::any_of(Tags(), [&](const auto& tag) { return tag.second == version_id; });
}

void Oracle::OnRestored(VersionId version_id) {
  Version& version = versions_.at(version_id);
  version.was_restored = true;
  version.sure_order = version.first_order;
}

void Oracle::OnTagged(const std::string& tag, VersionId version_id) {
  if (world_.now() >= tags_void_until_) tags_[tag] = version_id;
}

void Oracle::OnRolledBack(const v1::VersionInfo& info) {
  Version& version = versions_.at(IdOf(info));
  const bool is_last = version.manifest.info().serial() == info.serial();
  if (is_last && world_.now() >= tags_void_until_ && !version.was_restored)
    version.sure_order = version.order;
}

void Oracle::OnDroppingModel() {
  tags_.clear();
  tags_void_until_ = world_.now() + 10 * kPeerTimeout;
  for (auto& [id, version] : versions_) version.sure_order = version.first_order;
}

void Oracle::OnFreed(VersionId version_id, const Disk& disk) {
  const Version& version = versions_.at(version_id);
  if (IsTagged(version_id) && !disk.folders.contains(version_id)) {
    world_.Violate(3, "version %x has a tag, and leaves memory for no disk", version_id);
  }
  if (commit_count_ - version.sure_order >= keep_ || MayBeDropped(version)) return;
  world_.Violate(2, "version %x has left memory, with only %d later commits", version_id,
                 commit_count_ - version.order);
}

void Oracle::OnErasing(VersionId version_id, MemberId coordinator_id) {
  const Version& version = versions_.at(version_id);
  if (version.was_dropped || !IsStored(version_id)) return;
  if (IsTagged(version_id)) world_.Violate(3, "version %x has a tag, and is erased", version_id);
  // Damage after a daemon's check cannot be known, until that daemon starts again.
  const auto could_report = [&](MemberId daemon_id) {
    return lives_.at(daemon_id).second >= lives_.at(coordinator_id).first;
  };
  const auto later_count = std::ranges::count_if(versions_, [&](const auto& entry) {
    const Version& other = entry.second;
    return &other != &version && other.order > version.sure_order &&
           Covers(other.manifest, [&](int holder) {
             return other.verified_by.contains(holder) &&
                    std::ranges::any_of(other.verified_by.at(holder), could_report);
           });
  });
  if (later_count >= keep_) return;
  world_.Violate(3, "version %x is erased with %d later ones verified, and keep is %d", version_id,
                 later_count, keep_);
}

void Oracle::OnDropping(const v1::Drop& drop) {
  if (std::ranges::count(drops_, drop.serial(), &v1::Drop::serial) > 0) return;
  last_drop_ = world_.now();
  drops_.push_back(drop);
  for (const uint64_t id : drop.version_ids()) versions_.at(VersionId{id}).was_dropped = true;
}

void Oracle::OnDropped(VersionId version_id) {
  Version& version = versions_.at(version_id);
  if (!version.dropped_for_good) version.dropped_for_good = world_.now();
}

void Oracle::OnFetched(const Fetch& fetch, const absl::StatusOr<VersionId>& version_id) {
  const v1::VersionSelector& selector = fetch.selector;
  if (!version_id.ok()) {
    for (const VersionId id : selector.has_newer_than() ? std::set<VersionId>() : fetch.cached) {
      const Version& cached = versions_.at(id);
      if (MayBeDropped(cached) || !selector.tag().empty() ||
          (selector.id() != 0 && selector.id() != Raw(id)))
        continue;
      world_.Violate(5, "a fetch fails (%s), and its node has version %x",
                     version_id.status().message(), id);
    }
    return;
  }
  const Version& got = versions_.at(*version_id);
  if (got.dropped_for_good && *got.dropped_for_good < fetch.started) {
    world_.Violate(4, "version %x is served after its drop", *version_id);
  }
  if (fetch.coordinator_id == MemberId{} && server::WaitsForLabel(selector)) {
    world_.Violate(1, "a reader that waits for a step is given %x with no coordinator",
                   *version_id);
  }
  if (fetch.coordinator_id != MemberId{} && selector.tag().empty() && last_drop_ < got.committed)
    CheckOrder(fetch, got);
}

// Against what the coordinator that chose it has committed itself.
void Oracle::CheckOrder(const Fetch& fetch, const Version& got) {
  const VersionId got_id = IdOf(got.manifest);
  for (const auto& [id, later] : versions_) {
    if (later.order <= got.order || CoordinatorOf(later.manifest) != fetch.coordinator_id ||
        later.committed >= fetch.started) {
      continue;
    }
    if (id == fetch.last_id) {
      world_.Violate(2, "a reader that has version %x is given the older %x", id, got_id);
    }
    if (fetch.selector.has_version() && !later.is_rolled_back && later.launch != got.launch &&
        later.manifest.info().version() <= fetch.selector.version() &&
        std::ranges::count(later.manifest.follows(), Raw(got_id)) > 0) {
      world_.Violate(1, "a reader that waits for step %d is given %x, which launch %d left behind",
                     fetch.selector.version(), got_id, later.launch);
    }
  }
}

}  // namespace ferry::simulation
