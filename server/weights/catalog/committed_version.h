#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include <optional>
#include <set>
#include "absl/functional/function_ref.h"
#include "server/weights/common/instant.h"
#include "server/weights/common/versions.h"

namespace ferry::server {

// The coordinator's record of one version: which daemons have which part, and where.
//
// A *part* is all the shards of one of the manifest's holders. Shards with the same layout are
// replicas, so a version may be whole with some parts absent.
class CommittedVersion {
 public:
  // A daemon that has a part now. Two daemons may have the same part, if a --state_dir was copied.
  struct Holding {
    int part = 0;
    v1::Member member;
    v1::DiskState disk = v1::DISK_STATE_NONE;
    bool is_shelved = false;  // The daemon has been told to free the part's memory.
  };

  // All parts start absent. Requires shards whose holders are in range.
  explicit CommittedVersion(ManifestPointer manifest);

  // Under its latest rollback, if it has had one.
  const v1::Manifest& manifest() const { return *manifest_; }
  // As it first committed, and as its holders keep it.
  const v1::Manifest& first_manifest() const { return *first_manifest_; }
  const ManifestPointer& shared_first_manifest() const { return first_manifest_; }
  // As in a manifest, at its commit or its latest rollback.
  using Runs = google::protobuf::RepeatedPtrField<std::string>;
  const Runs& runs() const { return runs_; }
  const v1::VersionInfo& info() const { return manifest_->info(); }
  bool Follows(const CommittedVersion& other) const;

  // `marks` are all those of its model. A rollback among them changes its serial.
  void ApplyMarks(const std::vector<v1::Mark>& marks);
  // Whether it is exempt from `keep`, and is saved before the others.
  bool IsPinned(Instant now) const { return !tags_.empty() || now < awaited_until; }

  std::map<MemberId, Holding>& holdings() { return holdings_; }
  const std::map<MemberId, Holding>& holdings() const { return holdings_; }

  void Hold(int part, const v1::Member& member, v1::DiskState disk);
  // Records that a daemon no longer serves its part. `disk` is what remains on its disk, and
  // `may_return` is whether it can come back with the part.
  void Release(MemberId member_id, const std::string& reason, v1::DiskState disk, bool may_return);
  void NoteCache(const v1::Member& member);
  void ForgetCache(MemberId member_id);

  // Whether the connected daemons together have every byte.
  bool IsWhole() const;
  // Whether IsWhole() would hold with the holders that have yet to report to this coordinator.
  bool MayBecomeWhole() const;
  bool HasAnySource() const { return !holdings_.empty() || !caches_.empty(); }
  bool IsBeingWritten() const;
  // Whether every byte is on the disk of a connected daemon, and has been read back.
  bool IsVerified() const;
  // Whether the disks, including those of absent daemons, may have every byte.
  bool MayBeStored() const;
  // Whether the disks will have every byte once the connected daemons have saved their parts.
  bool CanBeStored() const;
  // OK once the disks have every byte, an error if they will not, and nullopt while it is saved.
  std::optional<absl::Status> OutcomeOfSaving() const;

  // The names of the absent daemons that can come back with a part.
  std::vector<std::string> AwaitedNodes() const;

  // Empty while IsWhole().
  std::string UnavailableReason() const;
  v1::VersionInfo Describe() const;
  // The answer to readers. It is kept until the next change.
  const v1::Found& ToFound() const;
  // Whether ToFound() names this daemon as a holder, present or absent.
  bool NamesHolder(MemberId member_id) const;

  // A later run has resumed from a label at or before this version's.
  bool is_abandoned = false;
  Instant next_save = Instant::min();      // The earliest retry of a failed save.
  absl::Status save_error;                 // Of the last try.
  Instant awaited_until = Instant::min();  // A client waits for it to reach the disks.
  // Keeps the layouts in the coordinator's memory, for readers whose holders have died.
  std::shared_ptr<const void> layout;

 private:
  struct Part {
    std::vector<MemberId> member_ids;  // In `holdings_`.
    // The fields below apply while `member_ids` is empty.
    std::string absence;
    v1::DiskState disk = v1::DISK_STATE_NONE;
    bool is_unheard = true;
    bool may_return = true;
  };

  uint64_t AttemptId() const;
  v1::Found MakeFound() const;
  v1::DiskState DiskOf(const Part& part) const;
  bool IsCoveredBy(absl::FunctionRef<bool(const Part&)> counts) const;

  ManifestPointer manifest_;
  ManifestPointer first_manifest_;
  Runs runs_;
  std::set<std::string> tags_;
  std::vector<std::vector<int>> replica_sets_;  // For each layout, the parts that have it.
  std::vector<Part> parts_;
  std::map<MemberId, Holding> holdings_;
  std::map<MemberId, v1::Member> caches_;
  std::string packed_shards_;
  mutable std::optional<v1::Found> found_;
};

}  // namespace ferry::server
