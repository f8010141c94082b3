#include "server/weights/transfer/link.h"

#include <algorithm>

#include "server/runtime/descriptor_limit.h"

namespace ferry::server {
namespace {

// Gloo's threads wake every 10 ms while it has links. After a longer pause, a handshake is cheap.
constexpr absl::Duration kLongestIdle = absl::Seconds(30);
constexpr int kMostIdle = 256;

}  // namespace

absl::Status Link::Greet(int own_end, const std::string& address, uint64_t session_id,
                         absl::Duration timeout, const std::stop_token& stop) const {
  const std::stop_callback abort(stop, [&] { transport->Abort(); });
  const int other_end = 1 - own_end;
  if (!address.empty()) FERRY_RETURN_IF_ERROR(transport->Connect({address, address}));
  const uint64_t said = session_id + own_end;
  uint64_t heard = 0;
  FERRY_RETURN_IF_ERROR(transport->Transfer(
      kGreetingTag, {{other_end, reinterpret_cast<const std::byte*>(&said), sizeof(said)}},
      {{other_end, reinterpret_cast<std::byte*>(&heard), sizeof(heard)}}, timeout));
  if (heard == session_id + other_end) return absl::OkStatus();
  return absl::UnavailableError("the handshake failed: the peer did not send this session's id");
}

void IdleLinks::Put(uint64_t key, Link link) {
  const Key whole = {key, link.id};
  const MutexLock lock(mutex_);
  if (entries_.contains(whole)) return;
  if (std::ssize(entries_) >= std::min(kMostIdle, MostIdleArenas() / 2)) {
    return Close(std::move(link));
  }
  entries_[whole] = {std::move(link), loop_.After(kLongestIdle, [this, whole] { Expire(whole); })};
}

Link IdleLinks::Take(uint64_t key) {
  const MutexLock lock(mutex_);
  const auto found = entries_.lower_bound({key, LinkId{}});
  if (found == entries_.end() || found->first.first != key) return {};
  loop_.Cancel(found->second.expiry);
  return std::move(entries_.extract(found).mapped().link);
}

void IdleLinks::Close(Link link) {
  if (link.transport != nullptr) blocking_.Run([closed = std::move(link)] {});
}

void IdleLinks::Expire(const Key& key) {
  const MutexLock lock(mutex_);
  if (auto entry = entries_.extract(key)) Close(std::move(entry.mapped().link));
}

}  // namespace ferry::server
