#pragma once

#include <deque>
#include <memory>

#include "server/weights/catalog/catalog.h"
#include "server/weights/store/inventory.h"
#include "tests/simulation/oracle.h"

namespace ferry::simulation {

class Daemon;

// All that the daemons of one simulation share.
struct Cluster {
  Cluster(uint64_t seed, bool is_verbose)
      : world(seed, is_verbose), keep(1 + world.Below(3)), oracle(world, disks, keep) {}

  World world;
  const int keep;
  std::array<Disk, kNodeCount> disks;
  Oracle oracle;
  std::array<std::shared_ptr<Daemon>, kNodeCount> daemons;  // Null while a node is down.
  int64_t mark_count = 0;   // The tags and rollbacks that have succeeded.
  Period clock_error = {};  // The coordinator's.
};

inline const server::ModelName kModel = {"", "policy"};

// One life of a node's daemon: the product's Inventory, VersionSearch and perhaps Catalog, in place
// of what ShardStore, Fetcher and CatalogService put around them. A shard is only its id here.
class Daemon : public std::enable_shared_from_this<Daemon> {
 public:
  Daemon(Cluster& cluster, int node);

  void Start();
  // Whatever it was doing never happens.
  void Kill();
  // It exits once it has nothing more to do.
  void Drain();

  MemberId id() const { return IdOf(self_); }
  bool Has(VersionId version_id, int holder) const;

  void Publish(v1::ShardOffer offer, Done on_outcome);
  void EndPublisher(ClientId publisher_id, bool has_died);
  using FetchReply = absl::AnyInvocable<void(const absl::StatusOr<v1::VersionInfo>&)>;
  void Fetch(v1::VersionSelector selector, VersionId last_id, FetchReply reply);
  void Drop(std::optional<int64_t> label);
  // With an empty tag, a rollback.
  void Mark(VersionId version_id, const std::string& tag);
  void Untag(const std::string& tag);

 private:
  struct Fetching;

  void After(Period delay, absl::AnyInvocable<void()> event);
  void Heartbeat();
  void AskCoordinator(v1::CatalogRequest request, server::WeightsReply reply);
  void SendNews();
  void Hear(const v1::CatalogUpdate& update, MemberId coordinator_id, server::WeightsReply reply);
  void Apply(const server::Inventory::Actions& actions, MemberId coordinator_id = {});
  void UseDisk(absl::AnyInvocable<void()> job);
  void Verify(VersionId version_id);
  uint64_t HighestSerialSeen() const;

  server::VersionSearch::Local Local() const;
  void Search(const std::shared_ptr<Fetching>& fetching);
  absl::Status CachedCopy(const v1::Found& found);
  void Conclude(Fetching& fetching, const absl::StatusOr<v1::VersionInfo>& result);

  void StartCatalog();
  void UpdateCatalog(absl::FunctionRef<void(server::Catalog::Step)> change);
  void Send(const v1::Member& member, const v1::CatalogUpdate& update);
  void Check(const v1::Manifest& manifest);
  absl::Status CallRoll(const v1::Manifest& manifest, Instant completed) const;
  void TellOracle();

  Cluster& cluster_;
  World& world_;
  const int node_;
  Disk& disk_;
  const v1::Member self_;
  server::Inventory inventory_;
  bool is_alive_ = true;
  bool is_draining_ = false;
  bool has_recorded_drops_ = false;
  bool has_recorded_marks_ = false;
  bool is_sending_ = false;
  MemberId admitted_by_ = {};

  std::map<ShardId, Done> pending_;
  std::set<ShardId> shards_;                   // In memory.
  std::set<VersionId> folders_;                // Those that it serves or is writing.
  std::deque<server::ManifestPointer> cache_;  // Whole copies.
  std::map<VersionId, Instant> cached_since_;
  int disk_job_count_ = 0;
  Instant disk_free_at_;

  std::optional<server::Catalog> catalog_;
  std::map<MemberId, std::pair<int, Instant>>
      watched_;  // Each member's node, and when it was heard.
  Instant next_tick_ = server::kNever;
  uint64_t last_drop_serial_ = 0;
  uint64_t last_commit_serial_ = 0;
  int check_count_ = 0;
  Instant checks_end_at_;
};

}  // namespace ferry::simulation
