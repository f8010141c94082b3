#include "server/weights/common/layout_store.h"

#include "core/text.h"
#include "kernels/checksum/checksum.h"

namespace ferry::server {

absl::StatusOr<std::shared_ptr<const ShardLayout>> LayoutStore::Add(std::string serialized) {
  return shards_.Get(ChecksumOfText(serialized),
                     [&] { return ShardLayout::Parse(std::move(serialized)); });
}

absl::StatusOr<std::shared_ptr<const VersionLayout>> LayoutStore::Of(const v1::Found& found,
                                                                     const std::stop_token& stop) {
  const v1::Manifest& manifest = found.manifest();
  std::vector<uint64_t> ids;
  std::vector<int> nodes;
  for (const v1::Manifest::Shard& shard : manifest.shards()) {
    if (shard.holder() < 0 || shard.holder() >= manifest.holders_size()) {
      return absl::DataLossError("the version's manifest is malformed");
    }
    ids.push_back(shard.layout_id());
    nodes.push_back(shard.holder());
  }
  const uint64_t id = ChecksumOfValues<uint64_t>(ids, ChecksumOfValues<int>(nodes));
  return versions_.Get(id, [&]() -> absl::StatusOr<VersionLayout> {
    const std::set<int> absent(found.absent_holders().begin(), found.absent_holders().end());
    std::map<uint64_t, std::set<int>> holders_by_layout;
    for (const v1::Manifest::Shard& shard : manifest.shards()) {
      if (!absent.contains(shard.holder()))
        holders_by_layout[shard.layout_id()].insert(shard.holder());
    }
    std::vector<std::shared_ptr<const ShardLayout>> shards;
    for (const v1::Manifest::Shard& shard : manifest.shards()) {
      if (shards.emplace_back(shards_.Find(shard.layout_id())) != nullptr) continue;
      FERRY_ASSIGN_OR_RETURN(
          shards.back(),
          Obtain(shard.layout_id(), holders_by_layout[shard.layout_id()], found, stop));
    }
    return VersionLayout::Merge(id, std::move(shards), nodes);
  });
}

// If a shard's holders have died, the coordinator and daemons with cached copies have its layout.
absl::StatusOr<std::shared_ptr<const ShardLayout>> LayoutStore::Obtain(
    uint64_t id, const std::set<int>& holders, const v1::Found& found,
    const std::stop_token& stop) {
  std::vector<const v1::Member*> daemons;
  daemons.reserve(holders.size() + 1 + found.caches_size());
  for (const int holder : holders) daemons.push_back(&found.manifest().holders(holder));
  daemons.push_back(nullptr);
  for (const v1::Member& cache : found.caches()) daemons.push_back(&cache);

  v1::WeightsRequest request;
  request.set_layout_id(id);
  absl::Status first_error;
  for (const v1::Member* const daemon : daemons) {
    absl::StatusOr<v1::WeightsResponse> response = daemon == nullptr
                                                       ? peers_.AskCoordinator(request, stop)
                                                       : peers_.Ask(*daemon, request, stop);
    const std::string who = daemon == nullptr ? "the coordinator" : "node " + Quote(daemon->name());
    first_error.Update(Annotate(response.status(), who));
    if (stop.stop_requested()) return StoppedWaitingError();
    if (!response.ok()) continue;
    FERRY_ASSIGN_OR_RETURN(auto layout, Add(std::move(*response->mutable_packed_layout())));
    if (layout->id == id) return layout;
    return absl::DataLossError("a layout did not arrive as " + who + " has it; check the network");
  }
  return first_error;
}

absl::StatusOr<v1::WeightsResponse> LayoutStore::Serve(uint64_t id) {
  const std::shared_ptr<const ShardLayout> layout = shards_.Find(id);
  if (layout == nullptr) return absl::UnavailableError("the daemon no longer has that layout");
  v1::WeightsResponse response;
  response.set_packed_layout(layout->serialized);
  return response;
}

}  // namespace ferry::server
