#pragma once

#include <list>
#include <map>
#include <optional>
#include <vector>

#include "server/weights/catalog/committed_versions.h"
#include "server/weights/catalog/fencing.h"

namespace ferry::server {

// The coordinator's record of one model: its runs, its committed versions, and the *pending* ones,
// which wait for ranks or for their check. It has no thread, clock or lock of its own.
class ModelVersions {
 public:
  ModelVersions(ModelName name, MemberId coordinator_id, CommittedVersions::Tell tell)
      : name_(std::move(name)),
        coordinator_id_(coordinator_id),
        tell_(std::move(tell)),
        committed_(name_, coordinator_id, tell_) {}

  // Whether this record holds nothing, and so can be deleted.
  bool is_blank() const {
    return committed_.versions().empty() && pending_.empty() && fencing_.current().empty() &&
           !fencing_.has_live_publisher();
  }
  bool has_pending() const { return !pending_.empty(); }
  const CommittedVersions& committed() const { return committed_; }
  // Changes whenever a Find() that has to wait may have its answer, and so not with most shards.
  uint64_t revision() const { return revision_; }

  struct Arrival {
    v1::ShardOffer offer;
    v1::Member holder;
    bool has_state_dir = false;
    bool was_dropped = false;  // A drop covered the shard while its holder was disconnected.
    Instant time;
    Instant ended = kNever;  // When the shard's publisher ended.
  };
  // Requires 0 <= rank < rank_count.
  void Offer(Arrival arrival, Instant now);
  // Returns the newly complete versions. The caller checks their shards, then calls Conclude().
  std::vector<v1::Manifest> TakeUnchecked() { return std::exchange(unchecked_, {}); }

  // What the check has found.
  struct Contents {
    int64_t tensor_count = 0;
    int64_t size_bytes = 0;
    std::shared_ptr<const void> layout;
  };
  void Conclude(VersionId version_id, const absl::StatusOr<Contents>& contents, uint64_t serial,
                Instant now);

  // Fails overdue versions and retries failed saves. Returns when to call it again.
  Instant Tick(Instant now);

  void Withdraw(ShardId shard_id);
  void Announce(ClientId publisher_id, MemberId holder_id) {
    fencing_.Announce(publisher_id, holder_id);
  }
  void OnPublisherEnded(const v1::CatalogRequest::PublisherEnded& ended, Instant now);
  void OnMemberLost(const CommittedVersions::Loss& loss, Instant now);
  absl::Status OnReport(const v1::CatalogRequest::Report& report, const v1::Member& holder,
                        Instant now);
  void OnCached(VersionId version_id, const v1::Member& member);

  void SetMarks(std::vector<v1::Mark> marks, Instant now) {
    ++revision_;
    committed_.SetMarks(std::move(marks), now);
  }
  void AwaitDisk(VersionId version_id, Instant until, Instant now) {
    committed_.AwaitDisk(version_id, until, now);
  }

  // Returns the committed versions that it removed. The caller tells the daemons.
  std::vector<CommittedVersion> Drop(std::optional<int64_t> label, Instant now);
  std::vector<CommittedVersion> Drop(VersionId version_id, Instant now);
  // For a drop that an earlier coordinator made.
  void Apply(const v1::Drop& drop, Instant now);

  struct Finding : CommittedVersions::Match {
    // A matching version has all its ranks, and is about to commit or fail.
    bool is_imminent = false;
    bool is_worth_waiting = false;
    // The error to return if no version is found. Call it before anything changes.
    std::function<absl::Status()> explain;
  };
  Finding Find(const v1::CatalogRequest::Find& request, const DropLog& drops) const;

 private:
  struct Pending {
    bool is_complete() const { return manifest.has_value(); }
    std::vector<int> MissingRanks() const;
    bool HasSeveralProcesses() const;
    Coming LastComing() const;
    uint64_t ProcessSet() const;
    void Add(Arrival arrival);

    std::string run_key;
    int64_t version = 0;
    int rank_count = 0;
    Instant deadline;
    bool must_agree = false;               // Its processes belong to no attempt yet.
    std::map<int, Arrival> shards;         // By rank.
    std::optional<v1::Manifest> manifest;  // Set once every rank has offered.
    // Bounds on `shards`, so that most offers need no pass over them.
    bool may_have_ended_publisher = false;
    Instant first_worker_start = kNever;
  };

  Finding FindTagged(v1::CatalogRequest::Find request, const DropLog& drops) const;
  absl::Status ExplainNoMatch(const v1::VersionSelector& selector, bool is_worth_waiting) const;
  absl::StatusOr<std::string> AdmitRun(const Arrival& arrival);
  absl::Status CheckMayAgree(const Arrival& arrival);
  absl::Status FailEarlier(const Arrival& arrival, const std::string& run_key);
  absl::Status Agree(Pending& pending);
  void RegroupAgreed(Instant now);
  void FailStale(const v1::ShardOffer& newcomer);
  void FailFenced();
  void ForgetRunsIfDropped();
  absl::Status CheckFits(const v1::ShardOffer& offer, const Pending& pending);
  v1::Manifest ManifestOf(const Pending& pending, VersionId id, Instant now) const;

  // In the versions that are suspect, fails the shards for which `judge` gives an error.
  void FailWhere(absl::FunctionRef<bool(const Pending&)> is_suspect,
                 absl::FunctionRef<absl::Status(const Pending&, const Arrival&)> judge);
  // Fails all the shards of the versions for which `judge` gives an error.
  void FailVersions(absl::FunctionRef<absl::Status(const Pending&)> judge);
  void Fail(const Arrival& arrival, const absl::Status& error, bool is_fenced = false);

  const ModelName name_;
  const MemberId coordinator_id_;
  const CommittedVersions::Tell tell_;
  Fencing fencing_;
  uint64_t revision_ = 0;
  bool is_dropped_ = false;     // The whole model was dropped, and no run has published since.
  std::list<Pending> pending_;  // Oldest first.
  std::vector<v1::Manifest> unchecked_;
  CommittedVersions committed_;
  // The launch of the last torchrun worker to offer, and the latest start among its workers.
  std::pair<std::string, Instant> last_worker_;
  // Errors by (publisher, rank, label), for ranks that published a pending label twice. Their
  // shards of that label could be from any step, so they are refused until the next commit.
  std::map<std::tuple<ClientId, int, int64_t>, absl::Status> out_of_step_;
  std::string last_failure_;  // Since the last commit. Appended to readers' errors.
};

}  // namespace ferry::server
