// A simulated daemon's part in elections: what CoordinatorLink and Election do, around the
// product's Mandate and Ledger.
#include <algorithm>

#include "tests/simulation/daemon.h"

namespace ferry::simulation {
namespace {

constexpr std::chrono::seconds kLease(1);

}  // namespace

void Daemon::Follow() {
  Daemon* const leader = cluster_.daemons[leader_node_].get();
  if (leader == nullptr || !world_.CanReach(node_, leader_node_)) return;
  has_term_ended_ = !leader->catalog_ || leader->term_ != term_;
  if (has_term_ended_) return;
  heard_at_ = world_.now();
  if (leader->mandate_ && leader != this) {
    leader->mandate_->OnPromise(self_.name(), world_.now());
    promised_to_ = leader->coordinator_id_;
  }
  if (std::exchange(admitted_by_, leader->coordinator_id_) == leader->coordinator_id_) return;
  inventory_.Rejoin();
  SendNews();
}

void Daemon::Observe() {
  const Instant now = world_.now();
  const bool has_lost_leader = term_ == 0 || has_term_ended_ || now >= heard_at_ + kPeerTimeout;
  if (!has_lost_leader || !cluster_.ReachesEtcd(node_)) return;
  Etcd& etcd = *cluster_.etcd;
  if (etcd.term != term_ && etcd.leader_id != id()) {
    term_ = etcd.term;
    leader_node_ = etcd.leader_node;
    heard_at_ = now;
    has_term_ended_ = false;
  } else if (now <= etcd.renewed_at + kLease) {
    etcd.stranded_at[node_] = now;
  } else if (now >= abstains_until_) {
    if (Daemon* const last = cluster_.daemons[etcd.leader_node].get();
        last != nullptr && last->catalog_) {
      last->was_deposed_by_member_ |= promised_to_ == last->coordinator_id_;
    }
    term_ = ++etcd.term;
    etcd.leader_node = leader_node_ = node_;
    etcd.leader_id = id();
    etcd.renewed_at = elected_at_ = now;
    etcd.stranded_at.clear();
    world_.Trace("node %d is elected for term %d", node_, term_);
    mandate_.emplace(kPeerTimeout).OnRenewed(now, now + kLease, /*has_stranded=*/false);
    StartCatalog();
  }
}

void Daemon::Renew() {
  const Instant now = world_.now();
  if (!cluster_.ReachesEtcd(node_)) return mandate_->OnRenewalFailed(now);
  Etcd& etcd = *cluster_.etcd;
  if (etcd.term != term_) return StepDown();
  std::erase_if(etcd.stranded_at,
                [&](const auto& entry) { return entry.second + 2 * kLease < now; });
  const auto follows = [&](const std::shared_ptr<Daemon>& other) {
    return other != nullptr && other->admitted_by_ == coordinator_id_ &&
           now < other->heard_at_ + kPeerTimeout;
  };
  if (std::ssize(etcd.stranded_at) > std::ranges::count_if(cluster_.daemons, follows) &&
      now > elected_at_ + kPeerTimeout) {
    etcd.renewed_at = Instant::min();
    abstains_until_ = now + 2 * kLease;
    return StepDown();
  }
  etcd.renewed_at = now;
  mandate_->OnRenewed(now, now + kLease, !etcd.stranded_at.empty());
  if (!is_ledger_saved_) SaveLedger();
}

void Daemon::StepDown() {
  world_.Trace("node %d stops coordinating", node_);
  const MemberId ended = std::exchange(coordinator_id_, MemberId{});
  {
    server::Deferred after;
    catalog_->Stop({world_.now(), after});
  }
  if (cluster_.etcd) cluster_.oracle.OnDaemonEnded(ended);
  catalog_.reset();
  mandate_.reset();
  watched_.clear();
  term_ = 0;
  check_count_ = 0;
  checked_.clear();
  next_tick_ = server::kNever;
  was_deposed_by_member_ = false;
}

bool Daemon::HasMandate() const {
  return coordinator_id_ != MemberId{} && (!mandate_ || mandate_->Holds(world_.now()));
}

bool Daemon::SaveLedger() {
  is_ledger_saved_ = cluster_.ReachesEtcd(node_) && cluster_.etcd->term == term_;
  if (is_ledger_saved_) cluster_.etcd->ledger = ledger_->Entries();
  return is_ledger_saved_;
}

}  // namespace ferry::simulation
