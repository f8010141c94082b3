#include "server/comm/leave_relay.h"

#include <vector>

#include "server/cluster/fan_out.h"

namespace ferry::server {
namespace {

std::vector<int> NeighborsOf(int node, int node_count) {
  // Node 0 stands where fan_out.h has the coordinator, so node n is that tree's receiver n - 1.
  std::vector<int> neighbors;
  if (node > 0) neighbors.push_back((node - 1) / kFanOut);
  for (const int child : ChildrenOf(node - 1, node_count - 1)) neighbors.push_back(child + 1);
  return neighbors;
}

}  // namespace

bool LeaveRelay::PassOn(const Leaves& leaves) {
  PassOnFor(own_node_, leaves);
  return !IsStopped();
}

bool LeaveRelay::IsStopped() {
  const MutexLock lock(mutex_);
  return is_stopped_;
}

void LeaveRelay::Stop() {
  const MutexLock lock(mutex_);
  is_stopped_ = true;
}

void LeaveRelay::PassOnFor(int node, const Leaves& leaves) {
  for (const int neighbor : NeighborsOf(node, node_count_)) {
    if (neighbor == leaves.from_node()) continue;
    MutexLock lock(mutex_);
    const auto [entry, is_idle] = waiting_.try_emplace({node, neighbor});
    entry->second.mutable_leaves()->MergeFrom(leaves.leaves());
    lock.unlock();
    if (is_idle) SendNext({node, neighbor});
  }
}

void LeaveRelay::SendNext(Edge edge) {
  MutexLock lock(mutex_);
  Leaves batch = std::exchange(waiting_[edge], {});
  if (is_stopped_ || batch.leaves().empty()) {
    waiting_.erase(edge);
    return;
  }
  lock.unlock();
  batch.set_from_node(edge.first);
  send_(edge.second, batch, [self = shared_from_this(), edge, batch](bool has_arrived) {
    if (has_arrived || self->IsStopped()) return self->SendNext(edge);
    self->PassOnFor(edge.second, batch);
    self->send_(edge.second, batch, [self, edge](bool) { self->SendNext(edge); });
  });
}

}  // namespace ferry::server
