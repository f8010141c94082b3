// The committed versions of one model: their order, which to save, and which to evict.
//
// Order. Versions that this coordinator committed are newer than all versions of earlier
// coordinators; within each kind the serial decides. Serials of two coordinators that never heard
// of each other may be out of order, so no version is evicted because of its serial alone.
//
// Saving. All holders save the same version, and then the newest unsaved one. Left to choose,
// holders whose disks are slower than the trainer would each skip different versions.
//
// Eviction. A version leaves memory once `keep` whole versions are known to be newer. If the disks
// may have it, it is only *shelved*: its files stay until `keep` versions that *follow* it (that
// committed while it was listed) have been written and read back.
//
// Marks. A *pinned* version, one with a tag or with a client that waits for its files, is saved
// first and never evicted, though it is shelved once a disk has it. A rollback moves a version to
// the place of a new commit. Its holders keep the first manifest, and the mark beside it.
#pragma once

#include <compare>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "server/weights/catalog/committed_version.h"
#include "server/weights/common/drop_log.h"

namespace ferry::server {

// Has no thread, clock or lock of its own. Sends updates to the holders through `tell`.
class CommittedVersions {
 public:
  using Tell = std::function<void(MemberId member_id, v1::CatalogUpdate)>;

  struct Position {
    auto operator<=>(const Position&) const = default;

    bool is_of_this_coordinator = false;
    uint64_t serial = 0;
    VersionId id = {};
  };
  using Versions = std::map<Position, CommittedVersion>;

  CommittedVersions(ModelName name, MemberId coordinator_id, Tell tell)
      : name_(std::move(name)), coordinator_id_(coordinator_id), tell_(std::move(tell)) {}

  // Oldest first.
  const Versions& versions() const { return versions_; }
  // The highest label ever listed, including evicted versions.
  int64_t highest_label() const { return highest_label_; }
  // Null if there is none.
  const CommittedVersion* newest() const;
  bool Has(VersionId version_id) const { return positions_.contains(version_id); }

  // Null if it is not listed.
  const CommittedVersion* Get(VersionId version_id) const;

  // `marks` are all of the model's that hold, by ascending serial. They may name unknown versions.
  void SetMarks(std::vector<v1::Mark> marks, Instant now);
  // The marks of the tag, latest first. A tag that is moving has two.
  std::vector<const v1::Mark*> MarksOfTag(const std::string& tag) const;
  // Fills in what a rollback takes from the model's present state. Requires a version.
  void DescribeRollback(v1::Mark& mark) const;
  // Pins the version, if it is listed.
  void AwaitDisk(VersionId version_id, Instant until, Instant now);

  // Fills in which versions the new one follows.
  void Commit(v1::Manifest manifest, std::shared_ptr<const void> layout, Instant now);
  // If the shard's version has committed, tells the holder, which missed that, and returns true.
  bool ConfirmIfCommitted(const v1::ShardOffer& offer, const v1::Member& holder, Instant now);
  // InvalidArgument if the report is malformed, or contradicts the known version with its id.
  absl::Status OnReport(const v1::CatalogRequest::Report& report, const v1::Member& holder,
                        Instant now);
  void OnCached(VersionId version_id, const v1::Member& member);
  void OnRunAdvanced(absl::string_view run_key, int64_t label);

  struct Loss {
    MemberId member_id = {};
    std::string reason;
    bool has_state_dir = false;
    bool may_be_alive = false;
  };
  void OnMemberLost(const Loss& loss, Instant now);

  // Retries a failed save, and ends the pins of AwaitDisk(). Returns when to call it again.
  Instant Tick(Instant now);

  // Removes and returns the versions that match. The caller tells the daemons.
  std::vector<CommittedVersion> Remove(absl::FunctionRef<bool(const v1::Manifest&)> is_meant,
                                       Instant now);

  struct Query {
    const v1::CatalogRequest::Find& request;
    const DropLog& drops;
    // If set, versions that a later run has abandoned do not match.
    std::optional<absl::string_view> current_run;
  };
  struct Match {
    std::optional<v1::Found> found;  // The newest match that the reader may be able to fetch.
    absl::Status unavailable;        // Why the newest match with lost shards was skipped.
    bool newer_may_return = false;   // A daemon yet to report may have a newer match.
  };
  Match Find(const Query& query) const;

 private:
  using Updates = std::map<MemberId, v1::CatalogUpdate>;

  Position PositionOf(MemberId coordinator_id, uint64_t serial, VersionId id) const {
    return {coordinator_id == coordinator_id_, serial, id};
  }
  Position PositionOf(const v1::Manifest& manifest) const {
    return PositionOf(CoordinatorOf(manifest), manifest.info().serial(), IdOf(manifest));
  }
  CommittedVersion& Insert(CommittedVersion version);
  Versions::iterator Erase(Versions::iterator version);
  std::optional<Position> NewestOnlyCached(const Query& query) const;

  void Review(Updates updates, Instant now);
  void StartSaving(Updates& updates, Instant now);
  bool Save(CommittedVersion& version, Updates& updates, Instant now);
  void LetGo(Updates& updates, Instant now);
  int keep() const;

  const ModelName name_;
  const MemberId coordinator_id_;
  const Tell tell_;

  Versions versions_;
  std::map<VersionId, Position> positions_;
  std::vector<v1::Mark> marks_;
  // Each run's lowest committed label, kept after that version is evicted: a holder may still
  // return with an older run's version, which this label marks as abandoned.
  std::map<std::string, std::pair<int64_t, Position>> lowest_labels_;
  int64_t highest_label_ = INT64_MIN;
  uint64_t first_own_serial_ = UINT64_MAX;
  bool is_saving_failing_ = false;
  Instant next_review_ = kNever;
};

}  // namespace ferry::server
