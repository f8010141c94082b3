// Bytes that tiles are read from.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "core/limits.h"
#include "server/weights/common/read_request.h"

namespace ferry::server {

// A shard has a checksum for each stretch of this many bytes. It is short, so that a reader of a
// few columns does not pay for whole rows.
inline constexpr int64_t kCheckedBytes = 4 * kKiB;

struct Source {
  absl::Span<const std::byte> bytes;
  // As of the publish. Empty for a reader's copy, which no client can write to.
  absl::Span<const uint64_t> checksums;
  // The same rank's shard of the version that deltas are taken from, if it has the same layout.
  const std::byte* base = nullptr;
  std::array<std::shared_ptr<const void>, 2> owners;  // Of the two.
};

// By Tile::source.
using Sources = std::map<int, Source>;
// Gives them as they are now. Their bytes never change, but may move from one parcel to the next.
using CurrentSources = std::function<Sources()>;

// Fills in the checksums [first, end) of `bytes`.
void TakeChecksums(absl::Span<const std::byte> bytes, int64_t first, int64_t end,
                   uint64_t* checksums);

// Passes if every tile lies within its source.
absl::Status CheckWithin(const ReadRequest& read_request, const Sources& sources);

// DataLoss if a byte of these tiles is not as it was published.
absl::Status Verify(absl::Span<const Tile> tiles, const Sources& sources);

}  // namespace ferry::server
