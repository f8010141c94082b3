#include "server/weights/catalog/relay_table.h"

#include <algorithm>
#include <tuple>

#include "absl/container/flat_hash_map.h"

namespace ferry::server {
namespace {

// Past either limit, the copies that were asked for longest ago are forgotten.
constexpr size_t kMostRelayedCopies = 1024;
constexpr size_t kMostFills = 1 << 16;

// A hop adds the time of about 16 blocks, and a second child halves a parent's speed. So a chain
// that is deeper than this is slower than a fork.
int DeepestChain(int block_count) { return std::max(32, block_count / 16); }

}  // namespace

v1::Parent RelayTable::Assign(const v1::CatalogRequest::FindParent& request) {
  std::vector<Fill>& fills = FillsOf(request.copy_id());
  std::erase_if(fills, [&](const Fill& fill) {
    return IdOf(fill.relay.member()) == IdOf(request.asker().member()) ||
           std::ranges::count(request.failed_fill_ids(), fill.relay.fill_id()) > 0;
  });
  Fill own = {request.asker(), request.ticket() != 0 ? request.ticket() : next_ticket_++,
              request.base_id()};

  absl::flat_hash_map<uint64_t, int> child_counts;
  for (const Fill& fill : fills) ++child_counts[fill.parent_fill_id];
  const auto cost = [&](const Fill& fill) {
    return std::tuple(fill.depth >= DeepestChain(request.block_count()),
                      child_counts[fill.relay.fill_id()], fill.base_id != own.base_id, fill.depth);
  };
  const Fill* parent = nullptr;
  for (const Fill& fill : fills) {
    const bool fits = !request.wants_no_parent() && fill.ticket < own.ticket &&
                      (!request.needs_base() || fill.base_id == own.base_id);
    if (fits && (parent == nullptr || cost(fill) < cost(*parent))) parent = &fill;
  }

  v1::Parent answer;
  answer.set_ticket(own.ticket);
  if (parent != nullptr) {
    *answer.mutable_relay() = parent->relay;
    own.parent_fill_id = parent->relay.fill_id();
    own.depth = parent->depth + 1;
  }
  if (fills.size() < kMostFills) fills.push_back(std::move(own));
  return answer;
}

v1::Parent RelayTable::LookUp(const v1::CatalogRequest::LookUpParent& request) const {
  v1::Parent answer;
  const auto copy = std::ranges::find(copies_, request.copy_id(), &Copy::id);
  if (copy == copies_.end()) return answer;
  const auto id_of = [](const Fill& fill) { return fill.relay.fill_id(); };
  const auto own = std::ranges::find(copy->fills, request.fill_id(), id_of);
  if (own == copy->fills.end()) return answer;
  const auto parent = std::ranges::find(copy->fills, own->parent_fill_id, id_of);
  if (parent != copy->fills.end()) *answer.mutable_relay() = parent->relay;
  return answer;
}

std::vector<RelayTable::Fill>& RelayTable::FillsOf(uint64_t copy_id) {
  if (const auto known = std::ranges::find(copies_, copy_id, &Copy::id); known != copies_.end()) {
    std::rotate(known, known + 1, copies_.end());
    return copies_.back().fills;
  }
  size_t fill_count = 0;
  for (const Copy& copy : copies_) fill_count += copy.fills.size();
  while (copies_.size() >= kMostRelayedCopies || fill_count > kMostFills) {
    fill_count -= copies_.front().fills.size();
    copies_.erase(copies_.begin());
  }
  return copies_.emplace_back(copy_id).fills;
}

void RelayTable::OnMemberLost(MemberId member_id) {
  for (Copy& copy : copies_) {
    std::erase_if(copy.fills,
                  [&](const Fill& fill) { return IdOf(fill.relay.member()) == member_id; });
  }
}

}  // namespace ferry::server
