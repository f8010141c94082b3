#include "server/cluster/mandate.h"

#include <algorithm>

namespace ferry::server {
namespace {

// For a member that has lost the leader to say so in etcd.
constexpr std::chrono::seconds kTimeToReport(1);
// After this a silent member counts as removed, or nodes that have gone for good would pile up.
constexpr std::chrono::hours kLongestAbsence(1);
// Longer than two renewals that time out.
constexpr std::chrono::seconds kShortestAwakePeriod(3);

}  // namespace

void Mandate::OnPromise(const std::string& address, Instant asked) {
  Instant until = asked + peer_timeout_;
  if (const auto earlier = promised_until_.find(address); earlier != promised_until_.end()) {
    until = std::max(until, earlier->second);
  }
  Forget(address);
  promised_until_[address] = until;
  by_end_.emplace(until, address);
  exited_.erase(address);
}

void Mandate::OnExited(const std::string& address) {
  Forget(address);
  exited_.insert(address);
}

void Mandate::Forget(const std::string& address) {
  silent_since_.erase(address);
  if (const auto promise = promised_until_.extract(address)) {
    by_end_.erase({promise.mapped(), address});
  }
}

void Mandate::OnRenewed(Instant began, Instant until, bool has_stranded) {
  renewed_until_ = until;
  has_stranded_ = has_stranded;
  NoteAwake(began);
  exited_.clear();
  // The member may have heard one more heartbeat, a quarter of the timeout after the last that it
  // answered. Once its wait for the next is over too, `has_stranded` speaks for it.
  while (!by_end_.empty() && by_end_.begin()->first + peer_timeout_ / 4 + kTimeToReport < began) {
    const auto [end, address] = *by_end_.begin();
    Forget(address);
    silent_since_[address] = end;
  }
  std::erase_if(silent_since_,
                [&](const auto& entry) { return entry.second + kLongestAbsence < began; });
}

void Mandate::OnRenewalFailed(Instant began) { NoteAwake(began); }

// A leader with no members has no promise to run out while it is frozen. This makes it try etcd
// when it wakes, since a new daemon may have taken over.
void Mandate::NoteAwake(Instant now) {
  awake_until_ = now + std::max<Period>(peer_timeout_, kShortestAwakePeriod);
}

bool Mandate::Holds(Instant now) const {
  size_t silent_count = 0;
  for (auto next = by_end_.begin(); next != by_end_.end() && next->first <= now; ++next) {
    ++silent_count;
  }
  const size_t own_side = 1 + by_end_.size() - silent_count;
  // A leader that is cut off from most members will resign. Until then it must not shrink a group
  // that the other side shrinks too.
  if (now < renewed_until_) return silent_count <= own_side;
  // A firewall that refuses connections looks like the death of all the daemons behind it, and a
  // member that was cut off from etcd too could not report itself. So they must be the minority.
  return silent_count == 0 && !has_stranded_ && exited_.size() + silent_since_.size() < own_side &&
         now < awake_until_;
}

}  // namespace ferry::server
