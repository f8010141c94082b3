#include "server/weights/layout_store.h"

#include "core/text.h"
#include "kernels/checksum/checksum.h"

namespace ferry::server {

absl::StatusOr<std::shared_ptr<const ShardLayout>> LayoutStore::Add(std::string serialized) {
  return shards_.Get(ChecksumOfText(serialized),
                     [&] { return ShardLayout::Parse(std::move(serialized)); });
}

absl::StatusOr<std::shared_ptr<const VersionLayout>> LayoutStore::Of(const v1::Manifest& manifest,
                                                                     const std::stop_token& stop) {
  std::vector<uint64_t> ids;
  std::vector<int> nodes;
  for (const v1::Manifest::Shard& shard : manifest.shards()) {
    if (shard.holder() < 0 || shard.holder() >= manifest.holders_size()) {
      return absl::DataLossError("its manifest is malformed");
    }
    ids.push_back(shard.layout_id());
    nodes.push_back(shard.holder());
  }
  const uint64_t id = ChecksumOfValues<uint64_t>(ids, ChecksumOfValues<int>(nodes));
  return versions_.Get(id, [&]() -> absl::StatusOr<VersionLayout> {
    std::vector<std::shared_ptr<const ShardLayout>> shards;
    for (const v1::Manifest::Shard& shard : manifest.shards()) {
      if (shards.emplace_back(shards_.Find(shard.layout_id())) != nullptr) continue;
      const v1::Member& holder = manifest.holders(shard.holder());
      v1::WeightsRequest request;
      request.set_layout_id(shard.layout_id());
      absl::StatusOr<v1::WeightsResponse> response = peers_.Ask(holder, request, stop);
      FERRY_RETURN_IF_ERROR(Annotate(response.status(), "node " + Quote(holder.name())));
      FERRY_ASSIGN_OR_RETURN(shards.back(), Add(std::move(*response->mutable_packed_layout())));
      if (shards.back()->id != shard.layout_id()) {
        return absl::DataLossError("a layout did not arrive as node " + Quote(holder.name()) +
                                   " has it; check the network");
      }
    }
    return VersionLayout::Merge(id, std::move(shards), nodes);
  });
}

absl::StatusOr<v1::WeightsResponse> LayoutStore::Serve(uint64_t id) {
  const std::shared_ptr<const ShardLayout> layout = shards_.Find(id);
  if (layout == nullptr) return absl::UnavailableError("it no longer has its shard");
  v1::WeightsResponse response;
  response.set_packed_layout(layout->serialized);
  return response;
}

}  // namespace ferry::server
