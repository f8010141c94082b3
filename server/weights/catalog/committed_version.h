#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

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

  const v1::Manifest& manifest() const { return *manifest_; }
  const v1::VersionInfo& info() const { return manifest_->info(); }
  bool Follows(const CommittedVersion& other) const;

  std::map<MemberId, Holding>& holdings() { return holdings_; }
  const std::map<MemberId, Holding>& holdings() const { return holdings_; }

  void Hold(int part, const v1::Member& member, v1::DiskState disk);
  // Records that a daemon no longer serves its part. `disk` is what remains on its disk, and
  // `may_return` is whether it can come back with the part.
  void Release(MemberId member_id, const std::string& reason, v1::DiskState disk, bool may_return);
  void NoteCache(const v1::Member& member);
  void ForgetCache(MemberId member_id) { caches_.erase(member_id); }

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
  // The names of the absent daemons that can come back with a part.
  std::vector<std::string> AwaitedNodes() const;

  // Empty while IsWhole().
  std::string UnavailableReason() const;
  v1::VersionInfo Describe() const;
  uint64_t AttemptId() const;
  v1::Found ToFound() const;

  // A later run has resumed from a label at or before this version's.
  bool is_abandoned = false;
  Instant next_save = Instant::min();  // The earliest retry of a failed save.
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

  v1::DiskState DiskOf(const Part& part) const;
  bool IsCoveredBy(absl::FunctionRef<bool(const Part&)> counts) const;

  ManifestPointer manifest_;
  std::vector<std::vector<int>> replica_sets_;  // For each layout, the parts that have it.
  std::vector<Part> parts_;
  std::map<MemberId, Holding> holdings_;
  std::map<MemberId, v1::Member> caches_;
};

}  // namespace ferry::server
