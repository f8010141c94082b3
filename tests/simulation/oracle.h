// What has really happened in a simulation, and whether it keeps the rules of docs/reliability.md:
//
//   1. A version is made by one launch.
//   2. Order does not come from a clock.
//   3. A stored version is erased last, and a tagged one never.
//   4. A drop, a tag and a rollback are durable.
//   5. A version is available while its bytes are.
//   6. A deposed leader changes nothing.
//
// It is told of every event as it happens, and uses none of the product's logic.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tests/simulation/world.h"

namespace ferry::simulation {

using server::ClientId, server::MemberId, server::ShardId, server::VersionId;
using server::CoordinatorOf, server::IdOf, server::PublisherOf;

struct Folder {
  server::ManifestPointer manifest;
  int holder = 0;
  bool is_damaged = false;
};

// What outlives a node's daemon.
struct Disk {
  bool exists = false;  // It has a --state_dir.
  bool is_full = false;
  bool was_ever_full = false;  // As drops were recorded.
  std::map<VersionId, Folder> folders;
  v1::StoredDrops drops;
  v1::StoredMarks marks;
};

class Oracle {
 public:
  struct Version {
    v1::Manifest manifest;
    int order = 0;       // Of its commit or its last rollback, among all.
    int sure_order = 0;  // Without a rollback that has not been acknowledged, and so may be lost.
    int first_order = 0;
    uint64_t first_serial = 0;
    bool is_rolled_back = false;
    bool was_restored = false;  // From a backup, which has no marks.
    int launch = 0;
    Instant committed;
    std::map<int, std::set<MemberId>> verified_by;  // Daemons, by holder.
    bool was_dropped = false;                       // By a drop that may have failed.
    std::optional<Instant> dropped_for_good;
  };
  struct Fetch {
    v1::VersionSelector selector;
    MemberId daemon_id = {};
    Instant started;
    VersionId last_id = {};        // The version whose serial is `newer_than`.
    MemberId coordinator_id = {};  // That which chose the result, or 0 if the reader did.
    std::set<VersionId> cached;    // All the while.
  };

  Oracle(World& world, const std::array<Disk, kNodeCount>& disks, int keep)
      : world_(world), disks_(disks), keep_(keep) {}

  const std::map<VersionId, Version>& versions() const { return versions_; }
  // Whether every byte is in the parts for which `has` holds.
  static bool Covers(const v1::Manifest& manifest, absl::FunctionRef<bool(int holder)> has);
  bool IsStored(VersionId version_id) const;
  // Whether some drop, for all that the daemons can tell, may have been meant for it.
  bool MayBeDropped(const Version& version) const;

  // The tags that must hold.
  std::map<std::string, VersionId> Tags() const;

  void OnDaemonStarted(MemberId id) { lives_[id] = {world_.now(), server::kNever}; }
  void OnDaemonEnded(MemberId id) { lives_.at(id).second = world_.now(); }
  // The id is the term's own. Its serials must exceed all those of the earlier terms.
  void OnElected(MemberId coordinator_id);
  void OnPublished(ShardId shard_id, int launch, int64_t label);
  // The coordinator has answered the Hello of a daemon that had seen this serial.
  void OnGreeted(MemberId coordinator_id, uint64_t serial);
  void OnCommitted(const v1::Manifest& manifest, bool is_rollback);
  void OnVerified(VersionId version_id, int holder, MemberId daemon_id);
  void OnFreed(VersionId version_id, const Disk& disk);
  // Just before the folder goes, on that coordinator's word.
  void OnErasing(VersionId version_id, MemberId coordinator_id);
  void OnDropping(const v1::Drop& drop);
  void OnDropped(VersionId version_id);
  void OnRestored(VersionId version_id);
  // The calls have succeeded. A tag is given only once.
  void OnTagged(const std::string& tag, VersionId version_id);
  void OnRolledBack(const v1::VersionInfo& info);
  // The requests have been made.
  void OnUntagging(const std::string& tag) { tags_.erase(tag); }
  void OnDroppingModel();
  void OnFetched(const Fetch& fetch, const absl::StatusOr<VersionId>& version_id);

 private:
  bool IsTagged(VersionId version_id) const;
  void CheckOrder(const Fetch& fetch, const Version& got);

  World& world_;
  const std::array<Disk, kNodeCount>& disks_;
  const int keep_;

  std::map<MemberId, std::pair<Instant, Instant>> lives_;  // Of daemons.
  std::map<ShardId, std::pair<int, int64_t>> shards_;      // Their launches and labels.
  std::map<MemberId, uint64_t> floors_;                    // The serials that coordinators know of.
  std::map<VersionId, Version> versions_;
  int commit_count_ = 0;
  std::vector<v1::Drop> drops_;
  Instant last_drop_;
  std::map<std::string, VersionId> tags_;
  Instant tags_void_until_;  // A drop of the whole model may be on its way.
};

}  // namespace ferry::simulation
