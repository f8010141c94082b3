#pragma once

#include <memory>
#include <set>
#include <stop_token>

#include "core/mutex.h"
#include "server/weights/common/layout_store.h"
#include "server/weights/fetch/assembly.h"
#include "server/weights/fetch/relay_fill.h"
#include "server/weights/spec/reachable.h"
#include "server/weights/store/copy_cache.h"

namespace ferry::server {

// Copies one version of a fetch spec into this node's cache: Prepare(), then TakeFromRelays(), and
// for what is still missing, Fill() when the model's turn comes. After an error it can resume
// without the source that failed. All steps block. For one thread at a time.
class CopyJob {
 public:
  // What the jobs of a daemon share. Any thread may use it.
  struct Context {
    Context(SourceServices services, LayoutStore& layouts, CopyCache& copies,
            RelayedCopies& relayed_copies, int64_t parcel_bytes);

    struct SourcePlans {
      int64_t footprint() const;

      std::vector<SourcePlan> source_plans;
    };

    const SourceServices services;
    LayoutStore& layouts;
    CopyCache& copies;
    RelayedCopies& relayed_copies;
    const int64_t parcel_bytes;
    LruCache<SlimSpec> specs;
    LruCache<CopyPlan> plans;
    LruCache<SourcePlans> routes;
    LruCache<DirectRead> direct_reads;
  };

  // What the reader gets: a cached copy, or else a read plan and the sealed shards that it indexes.
  // With `make_no_copy` it may be neither.
  struct Result {
    std::shared_ptr<const SlimSpec> resolved;
    CopyCache::Pointer copy;
    std::shared_ptr<const DirectRead> direct_read;
    std::vector<std::shared_ptr<HeldShard>> shards;
  };

  // `request` must outlive it. Pins on other nodes last no longer than `timeout`.
  CopyJob(Context& context, ModelName name, v1::Found found, const v1::FetchRequest& request,
          absl::Duration timeout, std::stop_token stop);

  const v1::Found& found() const { return found_; }
  // Over all attempts.
  int64_t received_bytes() const { return received_bytes_; }

  // Returns a result if no copy has to be made. Otherwise pins the sources, so that the version
  // cannot be retired before Fill().
  absl::StatusOr<std::optional<Result>> Prepare();
  // Requested if the fetch is stopped, or a shard that it has pinned on this node is lost.
  std::stop_token interruption() const { return interrupted_.get_token(); }
  // Whether the copy is worth passing on, and if so, its id.
  std::optional<ShardId> relayed_id() const;
  // Joins the chain of nodes that want the copy. Returns a result if relays have supplied it.
  absl::StatusOr<std::optional<Result>> TakeFromRelays();
  absl::StatusOr<Result> Fill();

  // Takes the error of any step, and unpins the sources. OK if another attempt may succeed.
  absl::Status Recover(const absl::Status& error);

 private:
  class TrackedSource;

  absl::Status Plan();
  absl::Status PlanWith(const std::set<int>& absent_nodes, const std::vector<CopySource>& copies);
  std::vector<CopySource> ListCopies();
  int NodeOf(const v1::Member& member);
  absl::StatusOr<std::optional<Result>> ReadDirectly();
  absl::Status ChooseBase();
  absl::StatusOr<const std::byte*> PrepareBase(std::byte* copy);
  void PinSources();
  std::vector<CopyCache::Pointer> CopiesOfVersion(VersionId version_id) const;
  std::vector<CopyCache::Pointer> Siblings() const;
  absl::StatusOr<std::shared_ptr<const Context::SourcePlans>> RouteWith(
      const std::vector<CopyCache::Pointer>& siblings) const;
  absl::StatusOr<v1::CatalogRequest::FindParent> WishesForParent();
  const CachedCopy* BaseOfSameSpec() const;
  std::vector<v1::Member> RemoteSources() const;
  std::optional<Result> FindCached() const;
  absl::Status EnsureStorage();
  absl::StatusOr<std::shared_ptr<Storage>> Allocate();
  Result Cache();

  Context& context_;
  const ModelName name_;
  const v1::Found found_;
  const v1::FetchRequest& request_;
  const absl::Duration timeout_;
  const std::stop_token stop_;

  std::shared_ptr<const VersionLayout> version_;
  std::shared_ptr<const SlimSpec> resolved_;
  uint64_t spec_key_ = 0;

  // The manifest's holders and shards, and after them the cached copies that stand in for some.
  std::vector<v1::Member> nodes_;
  std::vector<ShardId> source_ids_;
  std::set<int> absent_nodes_;  // Nodes whose shards cannot be read.
  Mutex mutex_;
  // Nodes that failed during this job, so their cached copies are not tried either.
  std::set<int> failed_nodes_ ABSL_GUARDED_BY(mutex_);
  std::set<int> known_failed_nodes_;  // `failed_nodes_` at the start of this attempt.
  bool has_met_damage_ ABSL_GUARDED_BY(mutex_) = false;  // In this attempt.
  absl::Status first_error_;

  uint64_t plan_key_ = 0;
  std::shared_ptr<const CopyPlan> plan_;  // Null if only a relay could supply the copy.
  // For deltas: another version's copy of the same spec, or else its copies of other specs.
  std::vector<CopyCache::Pointer> bases_;
  std::stop_source interrupted_;
  std::optional<std::stop_callback<std::function<void()>>> pass_on_stop_;
  NodeSources node_sources_;
  std::atomic<int64_t> received_bytes_ = 0;

  // These outlast an attempt, so that the next one resumes.
  std::shared_ptr<Storage> storage_;
  std::optional<RelayFill> relay_fill_;
};

}  // namespace ferry::server
