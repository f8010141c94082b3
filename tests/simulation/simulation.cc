#include "tests/simulation/simulation.h"

#include <algorithm>

#include "server/runtime/log.h"
#include "tests/simulation/job.h"

namespace ferry::simulation {
namespace {

class Simulation {
 public:
  Simulation(uint64_t seed, bool is_verbose) : cluster_(seed, is_verbose) {
    if (seed % 2 == 0) cluster_.etcd.emplace();
    for (int node = 0; node < kNodeCount; ++node) {
      cluster_.disks[node].exists = world_.Chance(node == 0 ? 60 : 90);
      Start(node);
    }
    Launch();
    Read();
  }

  Report Run() && {
    for (int i = 1; i <= kFaultsPerSeed && world_.violation().empty(); ++i) {
      const int kind_count =
          static_cast<int>(kFaults.size()) - (cluster_.etcd ? 0 : kEtcdFaultCount);
      const Fault& fault = kFaults[world_.Below(kind_count)];
      world_.Trace("FAULT: %s", fault.name);
      ++counts_[fault.name];
      (this->*fault.inject)();
      world_.RunFor(world_.UpTo(world_.Chance(30) ? 2500 : 300));
      for (const Disk& disk : cluster_.disks) BackUp(disk);
      if (!jobs_.back()->is_whole() && world_.Chance(70)) Relaunch();
      if (i % 10 == 0) CheckAtRest();
    }
    if (cluster_.etcd) counts_["elections"] = static_cast<int64_t>(cluster_.etcd->term);
    counts_["marks"] = cluster_.mark_count;
    counts_["commits"] = std::ssize(oracle_.versions());
    Report report = {world_.violation(), world_.fingerprint(), counts_};
    for (int node = 0; node < kNodeCount; ++node) Kill(node);
    return report;
  }

 private:
  struct Fault {
    const char* name;
    void (Simulation::*inject)();
  };
  static const std::array<Fault, 18> kFaults;
  static constexpr int kEtcdFaultCount = 3;  // The last ones.

  // Requires a cluster at rest.
  Daemon& coordinator() const { return *cluster_.daemons[cluster_.coordinator_node()]; }
  int AnyNode() { return world_.Below(kNodeCount); }

  void Start(int node) {
    if (cluster_.daemons[node] != nullptr) return;
    (cluster_.daemons[node] = std::make_shared<Daemon>(cluster_, node))->Start();
  }
  void Kill(int node) {
    if (const std::shared_ptr<Daemon> daemon = cluster_.daemons[node]) daemon->Kill();
  }
  void Restart(int node) {
    Kill(node);
    Later(world_.Chance(30) ? 5000 : 500, [this, node] { Start(node); });
  }
  // The end of a fault. It does not happen once the cluster has been brought to rest.
  void Later(int most_ms, absl::AnyInvocable<void()> event) {
    world_.After(world_.UpTo(most_ms), [this, era = era_, event = std::move(event)]() mutable {
      if (era == era_) event();
    });
  }

  void Launch() {
    jobs_.push_back(Job::Launch(cluster_, jobs_.empty() ? nullptr : jobs_.back().get()));
  }
  void Relaunch() {
    const bool has_died = world_.Chance(70);
    for (const std::shared_ptr<Job>& job : jobs_) job->End(has_died);
    jobs_.erase(jobs_.begin(), jobs_.end() - 1);
    Launch();
  }

  // Readers follow the newest, wait for a step, or take whatever there is.
  void Read() {
    world_.After(world_.UpTo(300), [this] { Read(); });
    const int node = AnyNode();
    if (cluster_.daemons[node] == nullptr || is_at_rest_) return;
    v1::VersionSelector selector;
    *selector.mutable_wait() = server::ToDurationProto(world_.UpTo(1500));
    const int kind = world_.Below(3);
    if (kind == 0) selector.set_newer_than(last_read_[node].serial());
    if (kind == 1) selector.set_newer_than(0);
    if (kind == 1) selector.set_version(jobs_.back()->step() + world_.Below(2));
    cluster_.daemons[node]->Fetch(selector, kind == 0 ? IdOf(last_read_[node]) : VersionId{},
                                  [this, node](const absl::StatusOr<v1::VersionInfo>& got) {
                                    if (got.ok()) last_read_[node] = *got;
                                    if (got.ok()) ++counts_["fetches"];
                                  });
  }

  void KillOne() { Restart(AnyNode()); }
  void KillCoordinator() { Restart(cluster_.coordinator_node()); }
  void KillAll() {
    for (int node = 0; node < kNodeCount; ++node) Restart(node);
  }
  void JumpClock() {
    cluster_.clock_error = std::chrono::hours(world_.Below(49) - 24);
    KillCoordinator();
    if (world_.Chance(50)) Restart(AnyNode());
  }
  // From the other daemons, and mostly from etcd too.
  void Isolate(int node, int most_ms) {
    world_.is_cut_off[node] = true;
    if (cluster_.etcd && world_.Chance(70)) cluster_.etcd->is_unreachable_from[node] = true;
    Later(most_ms, [this, node] {
      world_.is_cut_off[node] = false;
      if (cluster_.etcd) cluster_.etcd->is_unreachable_from[node] = false;
    });
  }
  void CutOff() { Isolate(AnyNode(), 4000); }
  void CutOffLeader() { Isolate(cluster_.coordinator_node(), 8000); }
  void StopEtcd() {
    cluster_.etcd->is_down = true;
    Later(5000, [this] { cluster_.etcd->is_down = false; });
  }
  void HideEtcd() {
    const int node = world_.Chance(60) ? cluster_.coordinator_node() : AnyNode();
    cluster_.etcd->is_unreachable_from[node] = true;
    Later(5000, [this, node] { cluster_.etcd->is_unreachable_from[node] = false; });
  }
  void LoseMessages() {
    world_.is_flaky = true;
    Later(5000, [this] { world_.is_flaky = false; });
  }
  void FillDisk() {
    Disk& disk = cluster_.disks[AnyNode()];
    disk.is_full = true;
    Later(5000, [&disk] { disk.is_full = false; });
  }
  void DamageFolder() {
    const int node = AnyNode();
    std::map<VersionId, Folder>& folders = cluster_.disks[node].folders;
    if (folders.empty()) return;
    std::next(folders.begin(), world_.Below(static_cast<int>(folders.size())))->second.is_damaged =
        true;
    world_.Chance(50) ? KillAll() : Restart(node);
  }
  void BackUp(const Disk& disk) {
    for (const auto& [id, folder] : disk.folders) backups_.try_emplace({id, folder.holder}, folder);
  }
  // Perhaps on another node than the one that wrote it.
  void RestoreFolder() {
    const int node = AnyNode();
    if (backups_.empty() || !cluster_.disks[node].exists) return;
    const auto& [key, folder] =
        *std::next(backups_.begin(), world_.Below(static_cast<int>(backups_.size())));
    // A dropped version that is put back is kept out by the coordinator's own record of the drop.
    const auto lists_it = [&](const v1::Drop& drop) {
      return std::ranges::count(drop.version_ids(), Raw(key.first)) > 0;
    };
    const bool is_recorded =
        cluster_.etcd ? std::ranges::any_of(cluster_.etcd->ledger, lists_it, &v1::LedgerEntry::drop)
                      : std::ranges::any_of(cluster_.disks[0].drops.drops(), lists_it);
    if (oracle_.MayBeDropped(oracle_.versions().at(key.first)) && !is_recorded) return;
    Restart(node);
    cluster_.oracle.OnRestored(key.first);
    world_.Trace("%x is restored on node %d", key.first, node);
    cluster_.disks[node].folders.try_emplace(key.first, folder);
  }
  void Drop() {
    const std::shared_ptr<Daemon> daemon = cluster_.daemons[AnyNode()];
    if (daemon == nullptr) return;
    daemon->Drop(world_.Chance(20) ? std::nullopt
                                   : std::optional(jobs_.back()->step() - world_.Below(3)));
  }
  // Of a tagged version, or of one of the last few commits.
  void Mark(const std::string& tag) {
    std::map<int, VersionId, std::greater<>> by_order;
    for (const auto& [id, version] : oracle_.versions()) by_order[version.order] = id;
    std::vector<VersionId> ids;
    for (const auto& [order, id] : by_order) {
      if (std::ssize(ids) <= cluster_.keep) ids.push_back(id);
    }
    for (const auto& [name, id] : oracle_.Tags()) ids.push_back(id);
    const std::shared_ptr<Daemon> daemon = cluster_.daemons[AnyNode()];
    if (daemon == nullptr || ids.empty()) return;
    daemon->Mark(ids[world_.Below(static_cast<int>(ids.size()))], tag);
    if (world_.Chance(30)) Later(20, [this] { KillOne(); });
  }

  void Tag() {
    const std::shared_ptr<Daemon> daemon = cluster_.daemons[AnyNode()];
    if (const auto tags = oracle_.Tags(); daemon != nullptr && tags.size() > 1) {
      daemon->Untag(tags.begin()->first);
    }
    Mark(absl::StrCat(world_.NewId()));
  }

  void RollBack() { Mark(""); }

  // The old launch goes on beside the new one, whole or in part.
  void LaunchRival() {
    if (world_.Chance(50)) jobs_.back()->EndAnyRank();
    Launch();
  }
  void KillRank() { jobs_.back()->EndAnyRank(); }

  // SIGTERM to all, on a healthy cluster. The last commit must then be on the disks.
  void DrainAll() {
    Heal();
    for (int node = 0; node < kNodeCount; ++node) Start(node);
    world_.RunFor((cluster_.etcd ? 6 : 3) * kPeerTimeout);
    if (!world_.violation().empty()) return;
    Relaunch();
    world_.RunFor(world_.UpTo(1500));
    std::vector<VersionId> due;
    for (const VersionId id : Newest(1)) {
      if (IsInMemoryOfDaemonsWithDisks(id)) due.push_back(id);
    }
    const auto commit_count = oracle_.versions().size();
    for (const std::shared_ptr<Daemon>& daemon : std::array(cluster_.daemons)) daemon->Drain();
    world_.RunFor(10 * kPeerTimeout);
    if (oracle_.versions().size() > commit_count) due.clear();
    for (const VersionId id : due) {
      if (!oracle_.IsStored(id)) world_.Violate(3, "the last commit, %x, was lost in a drain", id);
    }
    KillAll();
  }

  void Heal() {
    ++era_;
    world_.is_flaky = false;
    world_.is_cut_off = {};
    if (cluster_.etcd) {
      cluster_.etcd->is_down = false;
      cluster_.etcd->is_unreachable_from = {};
    }
    for (Disk& disk : cluster_.disks) disk.is_full = false;
  }

  bool IsHeld(VersionId id) const {
    return Oracle::Covers(oracle_.versions().at(id).manifest, [&](int holder) {
      return std::ranges::any_of(cluster_.daemons, [&](const std::shared_ptr<Daemon>& daemon) {
        return daemon != nullptr && daemon->Has(id, holder);
      });
    });
  }

  bool IsInMemoryOfDaemonsWithDisks(VersionId id) const {
    return std::ranges::all_of(
        oracle_.versions().at(id).manifest.holders(), [&](const auto& holder) {
          const int node = std::stoi(holder.name());
          return cluster_.daemons[node] != nullptr &&
                 cluster_.daemons[node]->id() == IdOf(holder) && cluster_.disks[node].exists;
        });
  }

  // Of those that this coordinator has committed and that can be had, newest first.
  std::vector<VersionId> Newest(size_t count) const {
    std::map<int, VersionId, std::greater<>> by_order;
    for (const auto& [id, version] : oracle_.versions()) {
      if (CoordinatorOf(version.manifest) == coordinator().coordinator_id() &&
          !oracle_.MayBeDropped(version) && IsHeld(id)) {
        by_order[version.order] = id;
      }
    }
    std::vector<VersionId> ids;
    for (const auto& [order, id] : by_order) ids.push_back(id);
    ids.resize(std::min(ids.size(), count));
    return ids;
  }

  // With the faults over, though some nodes may stay down, all that is left must be served.
  void CheckAtRest() {
    world_.Trace("AT REST");
    Heal();
    for (int node = 0; node < kNodeCount; ++node) {
      if (node == 0 || world_.Chance(70)) Start(node);
    }
    world_.RunFor(world_.UpTo(3000));
    for (const std::shared_ptr<Job>& job : jobs_) job->End(/*has_died=*/false);
    is_at_rest_ = true;
    world_.RunFor(15 * kPeerTimeout);
    if (!world_.violation().empty()) return;

    for (const auto& [id, version] : oracle_.versions()) {
      if (oracle_.MayBeDropped(version) || !IsHeld(id)) continue;
      v1::VersionSelector selector;
      selector.set_id(Raw(id));
      ExpectToFetch(selector, id);
    }
    for (const VersionId id : Newest(cluster_.keep)) {
      if (IsInMemoryOfDaemonsWithDisks(id) && !oracle_.IsStored(id) && !WasDamaged(id) &&
          oracle_.IsStored(Newest(1)[0])) {
        world_.Violate(3, "version %x is one of the newest %d, and not on disk", id, cluster_.keep);
      }
    }
    for (const VersionId id : Newest(1)) ExpectToFetch({}, id);
    CheckMarks();
    world_.RunFor(kPeerTimeout);
    is_at_rest_ = false;
    for (int node = 0; node < kNodeCount; ++node) Start(node);
    Relaunch();
  }

  void CheckMarks() {
    for (const auto& [tag, id] : oracle_.Tags()) {
      if (!IsHeld(id)) continue;
      v1::VersionSelector selector;
      selector.set_tag(tag);
      coordinator().Fetch(
          selector, {}, [this, id = id](const absl::StatusOr<v1::VersionInfo>& got) {
            if (got.ok() && IdOf(*got) == id) return;
            world_.Violate(4, "version %x has lost its tag: %s", id, got.status().ToString());
          });
    }
    coordinator().Fetch({}, {}, [this](const absl::StatusOr<v1::VersionInfo>& got) {
      for (const auto& [id, version] : oracle_.versions()) {
        if (got.ok() && version.is_rolled_back && IsHeld(id) && !oracle_.MayBeDropped(version) &&
            version.sure_order == version.order &&
            version.order > oracle_.versions().at(IdOf(*got)).order &&
            std::ranges::count(version.manifest.follows(), got->id()) > 0) {
          world_.Violate(4, "the rollback to %x is forgotten, and %x is served", id, got->id());
        }
      }
    });
  }

  bool WasDamaged(VersionId id) const {
    return std::ranges::any_of(cluster_.disks, [&](const Disk& disk) {
      return disk.folders.contains(id) && disk.folders.at(id).is_damaged;
    });
  }

  // That version, or a later one that is only in some cache.
  void ExpectToFetch(const v1::VersionSelector& selector, VersionId id) {
    const int node = AnyNode();
    (cluster_.daemons[node] != nullptr ? *cluster_.daemons[node] : coordinator())
        .Fetch(selector, {}, [this, id](const absl::StatusOr<v1::VersionInfo>& got) {
          const auto& versions = oracle_.versions();
          if (got.ok() && versions.at(IdOf(*got)).order >= versions.at(id).order) return;
          world_.Violate(5, "the bytes of version %x are there, and a fetch gives %s", id,
                         got.ok() ? absl::StrFormat("%x", got->id()) : got.status().ToString());
        });
  }

  Cluster cluster_;
  World& world_ = cluster_.world;
  const Oracle& oracle_ = cluster_.oracle;
  std::vector<std::shared_ptr<Job>> jobs_;
  std::array<v1::VersionInfo, kNodeCount> last_read_;
  std::map<std::pair<VersionId, int>, Folder> backups_;  // By version and holder.
  int era_ = 0;
  bool is_at_rest_ = false;
  std::map<std::string, int64_t> counts_;
};

const std::array<Simulation::Fault, 18> Simulation::kFaults = {{
    {"daemon killed", &Simulation::KillOne},
    {"coordinator killed", &Simulation::KillCoordinator},
    {"all killed", &Simulation::KillAll},
    {"all drained", &Simulation::DrainAll},
    {"clock jump", &Simulation::JumpClock},
    {"node cut off", &Simulation::CutOff},
    {"messages lost and reordered", &Simulation::LoseMessages},
    {"disk full", &Simulation::FillDisk},
    {"folder damaged", &Simulation::DamageFolder},
    {"folder restored", &Simulation::RestoreFolder},
    {"drop", &Simulation::Drop},
    {"tag", &Simulation::Tag},
    {"rollback", &Simulation::RollBack},
    {"rival run", &Simulation::LaunchRival},
    {"rank killed", &Simulation::KillRank},
    {"leader cut off", &Simulation::CutOffLeader},
    {"etcd down", &Simulation::StopEtcd},
    {"node without etcd", &Simulation::HideEtcd},
}};

}  // namespace

Report Simulate(uint64_t seed, bool is_verbose) {
  server::ConfigureLog(server::Severity::kError, server::LogFormat::kText, "simulation");
  return Simulation(seed, is_verbose).Run();
}

}  // namespace ferry::simulation
