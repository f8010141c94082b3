// Bytes that tiles are read from.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>

#include "kernels/checksum/checksum.h"
#include "plan/read_request.h"

namespace ferry::server {

struct Source {
  absl::Span<const std::byte> bytes;
  // One per stretch, taken at the publish, or as a cached copy arrived. A copy may have none.
  absl::Span<const uint64_t> checksums;
  // The same rank's shard of the version that deltas are taken from, if it has the same layout.
  const std::byte* base = nullptr;
  std::array<std::shared_ptr<const void>, 2> owners;  // Keep `bytes` and `base` alive.
  // Set if no client can write to the bytes. It keeps their addresses valid, and unlike an owner it
  // does not keep the trainer from reusing the memory.
  std::shared_ptr<const void> sealed_mapping;
};

// By Tile::source.
using Sources = std::map<int, Source>;
// Returns the current sources. Their bytes never change, but a spill may move them between parcels.
using CurrentSources = std::function<Sources()>;

// Passes if every tile lies within its source.
absl::Status CheckWithin(const ReadRequest& read_request, const Sources& sources);

// DataLoss if a byte of these tiles is not as it was published.
absl::Status Verify(absl::Span<const Tile> tiles, const Sources& sources);

// The checksum of a tile that is sent as it is stored, derived from the publisher's checksums.
// Reads only the stretches that the tile covers in part, and fails as Verify() does.
absl::StatusOr<uint64_t> PublishedChecksum(const Tile& tile, const Source& source);
// The same value, from the tile's bytes as they have arrived.
uint64_t ReceivedChecksum(const Tile& tile, const std::byte* bytes);

}  // namespace ferry::server
