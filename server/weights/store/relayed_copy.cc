#include "server/weights/store/relayed_copy.h"

#include <algorithm>
#include <bit>

#include "core/limits.h"
#include "core/os/secret.h"
#include "kernels/checksum/checksum.h"
#include "server/runtime/waiting.h"

namespace ferry::server {
namespace {

// Each hop of a chain adds the time of several blocks, so a copy has about a thousand or more.
int64_t BlockBytesFor(int64_t size) {
  const auto even_share = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size / 1024)));
  return std::clamp(even_share, 64 * kKiB, kMiB);
}

}  // namespace

RelayedCopy::RelayedCopy(Identity identity, std::atomic<int64_t>& filled_bytes)
    : identity_(std::move(identity)),
      fill_id_(RandomId()),
      block_bytes_(BlockBytesFor(identity_.size)),
      filled_bytes_(filled_bytes),
      has_(block_count()),
      missing_bytes_(identity_.size) {}

Interval RelayedCopy::BytesOf(int block) const {
  return {block * block_bytes_, std::min((block + 1) * block_bytes_, identity_.size)};
}

std::shared_ptr<Storage> RelayedCopy::storage() const {
  const MutexLock lock(mutex_);
  return storage_.lock();
}

bool RelayedCopy::Has(int block) const {
  const MutexLock lock(mutex_);
  return has_[block];
}

int64_t RelayedCopy::missing_bytes() const {
  const MutexLock lock(mutex_);
  return missing_bytes_;
}

bool RelayedCopy::IsFilling() const {
  const MutexLock lock(mutex_);
  return missing_bytes_ > 0 && !is_abandoned_;
}

uint64_t RelayedCopy::ChecksumOf(int block) const {
  const Interval bytes = BytesOf(block);
  return ChecksumOfValues(absl::MakeConstSpan(checksums_)
                              .subspan(bytes.start / kStretchBytes, block_bytes_ / kStretchBytes),
                          Raw(identity_.copy_id) + block);
}

void RelayedCopy::Attach(const std::shared_ptr<Storage>& storage) {
  checksums_.resize(StretchCount(identity_.size));
  const MutexLock lock(mutex_);
  storage_ = storage;
}

bool RelayedCopy::Add(int block, std::optional<uint64_t> expected) {
  const auto [start, end] = BytesOf(block);
  ChecksumStretches({storage()->data + start, static_cast<size_t>(end - start)},
                    &checksums_[start / kStretchBytes]);
  if (expected && ChecksumOf(block) != *expected) return false;
  filled_bytes_ += end - start;
  const MutexLock lock(mutex_);
  has_[block] = true;
  missing_bytes_ -= end - start;
  arrivals_.push_back({block, std::chrono::steady_clock::now()});
  changed_.notify_all();
  return true;
}

void RelayedCopy::Abandon() {
  const MutexLock lock(mutex_);
  if (missing_bytes_ == 0) return;
  is_abandoned_ = true;
  storage_.reset();
  changed_.notify_all();
}

void RelayedCopy::NoteFeed(std::vector<std::string> nodes, bool is_from_relay) {
  hops_from_backlog = 0;
  const MutexLock lock(mutex_);
  feed_nodes_ = std::move(nodes);
  is_from_relay_ = is_from_relay;
}

absl::StatusOr<std::optional<RelayedCopy::Arrival>> RelayedCopy::AwaitArrival(
    size_t position, Instant deadline, const std::stop_token& stop) {
  MutexLock lock(mutex_);
  changed_.wait_until(lock, stop, deadline, [&] {
    mutex_.AssertHeld();
    return is_abandoned_ || position < arrivals_.size();
  });
  if (stop.stop_requested()) return StoppedWaitingError();
  if (is_abandoned_) return CopyGoneError();
  return position < arrivals_.size() ? std::optional(arrivals_[position]) : std::nullopt;
}

v1::NodeStatus::Weights::Feed RelayedCopy::Describe() const {
  v1::NodeStatus::Weights::Feed feed;
  identity_.name.WriteTo(feed).set_version(identity_.version);
  feed.set_size_bytes(identity_.size);
  const MutexLock lock(mutex_);
  if (!is_abandoned_) feed.mutable_nodes()->Add(feed_nodes_.begin(), feed_nodes_.end());
  feed.set_is_from_relay(is_from_relay_);
  feed.set_missing_bytes(missing_bytes_);
  return feed;
}

std::shared_ptr<RelayedCopy> RelayedCopies::Start(RelayedCopy::Identity identity) {
  const MutexLock lock(mutex_);
  std::erase_if(copies_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<RelayedCopy>& entry = copies_[identity.copy_id];
  if (const auto earlier = entry.lock(); earlier != nullptr && earlier->IsFilling()) return nullptr;
  auto started = std::make_shared<RelayedCopy>(std::move(identity), filled_bytes_);
  entry = started;
  return started;
}

std::shared_ptr<RelayedCopy> RelayedCopies::Find(ShardId copy_id) {
  const MutexLock lock(mutex_);
  const auto found = copies_.find(copy_id);
  return found == copies_.end() ? nullptr : found->second.lock();
}

void RelayedCopies::Describe(v1::NodeStatus::Weights& status) {
  using Rank = std::pair<uint64_t, int64_t>;  // The serial, and the bytes to go.
  std::map<ModelName, std::pair<Rank, v1::NodeStatus::Weights::Feed>> newest;
  const MutexLock lock(mutex_);
  for (const auto& [id, entry] : copies_) {
    const std::shared_ptr<RelayedCopy> copy = entry.lock();
    if (copy == nullptr) continue;
    v1::NodeStatus::Weights::Feed feed = copy->Describe();
    if (feed.nodes().empty()) continue;
    const Rank rank = {copy->identity().serial, feed.missing_bytes()};
    auto& shown = newest[copy->identity().name];
    if (rank >= shown.first) shown = {rank, std::move(feed)};
  }
  for (auto& [name, shown] : newest) *status.add_feeds() = std::move(shown.second);
}

absl::Status CopyGoneError() { return absl::UnavailableError("the relay no longer has the copy"); }

}  // namespace ferry::server
