// The committed versions of one model: their order, which to save, and which to let go.
//
// Order. What this coordinator has committed is newer than all that it has only been told of, and
// within either kind the serial decides. Serials of two coordinators that never heard of each other
// may be the wrong way round, so nothing is let go for its serial alone.
//
// Saving. All holders save the same version, and then the newest one that is not yet saved. On
// their own, holders whose disks are slower than the trainer would each skip different versions.
//
// Letting go. A version leaves memory once `keep` whole versions are known to be newer. If the
// disks may have it, it is only *shelved*: its files stay until `keep` versions that *follow* it
// (that committed while it was listed) have been written and read back.
#pragma once

#include <compare>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "server/weights/catalog/committed_version.h"
#include "server/weights/common/drop_log.h"

namespace ferry::server {

// It has no thread, clock or lock of its own. What the holders must hear of goes to `tell`.
class CommittedVersions {
 public:
  using Tell = std::function<void(uint64_t member_id, v1::CatalogUpdate)>;

  struct Position {
    auto operator<=>(const Position&) const = default;

    bool is_of_this_coordinator = false;
    uint64_t serial = 0;
    uint64_t id = 0;
  };
  using Versions = std::map<Position, CommittedVersion>;

  CommittedVersions(ModelName name, uint64_t coordinator_id, Tell tell)
      : name_(std::move(name)), coordinator_id_(coordinator_id), tell_(std::move(tell)) {}

  // Oldest first.
  const Versions& versions() const { return versions_; }
  // Of all that it has listed, also those that have been let go.
  int64_t highest_label() const { return highest_label_; }
  // Null if there is none.
  const CommittedVersion* newest() const;
  bool Has(uint64_t version_id) const { return positions_.contains(version_id); }

  // Fills in which versions the new one follows.
  void Commit(v1::Manifest manifest, std::shared_ptr<const void> layout, Instant now);
  // A holder that has missed the commit offers its shard again.
  bool ConfirmIfCommitted(const v1::ShardOffer& offer, const v1::Member& holder, Instant now);
  // InvalidArgument if it is malformed, or is of another version than the one that has its id.
  absl::Status OnReport(const v1::CatalogRequest::Report& report, const v1::Member& holder,
                        Instant now);
  void OnCached(uint64_t version_id, const v1::Member& member);
  void OnRunAdvanced(absl::string_view run_key, int64_t label);

  struct Loss {
    uint64_t member_id = 0;
    std::string reason;
    bool has_state_dir = false;
    bool may_be_alive = false;
  };
  void OnMemberLost(const Loss& loss, Instant now);

  // Repeats a save that has failed, if that is due, and returns when it next will be.
  Instant Tick(Instant now);

  // Telling the daemons is left to the caller.
  std::vector<CommittedVersion> Remove(absl::FunctionRef<bool(const v1::Manifest&)> is_meant,
                                       Instant now);

  struct Query {
    const v1::CatalogRequest::Find& request;
    const DropLog& drops;
    // Set if versions that an earlier run left behind do not count.
    std::optional<absl::string_view> current_run;
  };
  struct Match {
    std::optional<v1::Found> found;  // The newest that is worth a try.
    absl::Status unavailable;        // Of the newest that was passed over for its lost bytes.
    bool newer_may_return = false;   // With a daemon that has yet to be heard from.
  };
  Match Find(const Query& query) const;

 private:
  using Updates = std::map<uint64_t, v1::CatalogUpdate>;  // By member.

  Position PositionOf(uint64_t coordinator_id, uint64_t serial, uint64_t id) const {
    return {coordinator_id == coordinator_id_, serial, id};
  }
  CommittedVersion& Insert(v1::Manifest manifest);
  Versions::iterator Erase(Versions::iterator version);
  std::optional<Position> NewestOnlyCached(const Query& query) const;

  void Review(Updates updates, Instant now);
  void StartSaving(Updates& updates, Instant now);
  void LetGo(Updates& updates);
  int keep() const;

  const ModelName name_;
  const uint64_t coordinator_id_;
  const Tell tell_;

  Versions versions_;
  std::map<uint64_t, Position> positions_;  // By id.
  // By run, the lowest label that it has committed, which may have been let go long ago. A holder
  // can still come back with a version that the run has left behind.
  std::map<std::string, std::pair<int64_t, Position>> lowest_labels_;
  int64_t highest_label_ = INT64_MIN;
  uint64_t first_own_serial_ = UINT64_MAX;
  bool is_saving_failing_ = false;
  Instant next_save_ = kNever;
};

}  // namespace ferry::server
