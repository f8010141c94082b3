#pragma once

#include <deque>
#include <memory>

#include "server/cluster/mandate.h"
#include "server/weights/catalog/catalog.h"
#include "server/weights/catalog/ledger.h"
#include "server/weights/store/inventory.h"
#include "tests/simulation/oracle.h"

namespace ferry::simulation {

class Daemon;

// etcd as the election and the ledger use it. Its calls take no time.
struct Etcd {
  bool is_down = false;
  std::array<bool, kNodeCount> is_unreachable_from = {};
  uint64_t term = 0;
  int leader_node = 0;
  MemberId leader_id = {};
  Instant renewed_at = Instant::min();
  std::map<int, Instant> stranded_at;  // By node.
  std::vector<v1::LedgerEntry> ledger;
};

// All that the daemons of one simulation share.
struct Cluster {
  Cluster(uint64_t seed, bool is_verbose)
      : world(seed, is_verbose), keep(1 + world.Below(3)), oracle(world, disks, keep) {}

  bool ReachesEtcd(int node) const {
    return etcd && !etcd->is_down && !etcd->is_unreachable_from[node];
  }
  int coordinator_node() const { return etcd ? etcd->leader_node : 0; }

  World world;
  const int keep;
  std::optional<Etcd> etcd;  // Without it, the first node coordinates.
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
  // Its Catalog's, or 0 unless it coordinates.
  MemberId coordinator_id() const { return coordinator_id_; }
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

  // election.cc
  void Follow();
  void Observe();
  void Renew();
  void StepDown();
  bool HasMandate() const;

  void StartCatalog();
  void WatchMembers();
  // Like After(), but not once this term as coordinator has ended.
  void AfterInTerm(Period delay, absl::AnyInvocable<void()> event);
  void ServeAsCoordinator(const v1::CatalogRequest& request, uint64_t term,
                          server::WeightsReply reply);
  bool SaveLedger();
  void OnSent(const v1::Member& member, const v1::CatalogUpdate& update,
              const absl::StatusOr<v1::WeightsResponse>& answer);
  void CommitChecked();
  void UpdateCatalog(absl::FunctionRef<void(server::Catalog::Step)> change);
  void Send(const v1::Member& member, v1::CatalogUpdate update);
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
  uint64_t term_ = 0;  // The one that it follows or leads.
  int leader_node_ = 0;
  Instant heard_at_;
  bool has_term_ended_ = false;
  Instant abstains_until_;
  MemberId promised_to_ = {};

  std::map<ShardId, Done> pending_;
  std::set<ShardId> shards_;                   // In memory.
  std::set<VersionId> folders_;                // Those that it serves or is writing.
  std::deque<server::ManifestPointer> cache_;  // Whole copies.
  std::map<VersionId, Instant> cached_since_;
  int disk_job_count_ = 0;
  Instant disk_free_at_;

  MemberId coordinator_id_ = {};
  std::optional<server::Catalog> catalog_;
  std::optional<server::Ledger> ledger_;
  std::optional<server::Mandate> mandate_;
  bool is_ledger_saved_ = true;
  // A leader cannot know of a successor that was never its member.
  bool was_deposed_by_member_ = false;
  Instant elected_at_;
  std::map<MemberId, std::pair<int, Instant>>
      watched_;  // Each member's node, and when it was heard.
  Instant next_tick_ = server::kNever;
  uint64_t last_drop_serial_ = 0;
  uint64_t last_commit_serial_ = 0;
  int check_count_ = 0;
  std::deque<std::pair<VersionId, absl::StatusOr<server::ModelVersions::Contents>>> checked_;
  Instant checks_end_at_;
};

}  // namespace ferry::simulation
