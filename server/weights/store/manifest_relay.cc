#include "server/weights/store/manifest_relay.h"

#include <algorithm>

#include "server/cluster/fan_out.h"

namespace ferry::server {

ManifestRelay::Slot& ManifestRelay::SlotOf(const v1::Manifest& manifest) {
  const Key key = {IdOf(manifest), manifest.info().serial()};
  const auto [slot, is_new] = slots_.try_emplace(key);
  if (is_new) {
    loop_.After(peers_.cluster().peer_timeout(), [this, key] {
      const MutexLock lock(mutex_);
      slots_.erase(key);
    });
  }
  return slot->second;
}

void ManifestRelay::PassOn(const v1::Manifest& manifest) {
  const auto& holders = manifest.holders();
  const auto own = std::ranges::find(holders, peers_.cluster().self().id(), &v1::Member::id);
  if (holders.size() <= kFanOut || own == holders.end()) return;
  const auto index = static_cast<int>(own - holders.begin());
  {
    const MutexLock lock(mutex_);
    Slot& slot = SlotOf(manifest);
    if (std::exchange(slot.has_come, true)) return;
    if (!HearsFromCoordinator(index))
      slot.manifest.Set(std::make_shared<const v1::Manifest>(manifest));
  }
  for (const int child : ChildrenOf(index, holders.size())) {
    v1::WeightsRequest request;
    *request.mutable_manifest() = manifest;
    peers_.Call(holders[child], std::move(request), peers_.cluster().peer_timeout(),
                [](const auto&) {});
  }
}

ManifestPointer ManifestRelay::Await(const v1::Manifest& brief) {
  MutexLock lock(mutex_);
  const Future<absl::StatusOr<ManifestPointer>> coming = SlotOf(brief).manifest;
  lock.unlock();
  const ManifestPointer whole =
      coming.AwaitFor(peers_.cluster().peer_timeout() / 4).value_or(nullptr);
  // A manifest is large, and the trainer may commit many within the peer timeout.
  lock.lock();
  SlotOf(brief).manifest = {};
  return whole;
}

}  // namespace ferry::server
