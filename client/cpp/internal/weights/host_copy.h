// Internal: the copies of weight sync within the host's memory. A few threads share each.
#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "core/array.h"
#include "kernels/copy/tile.h"

namespace ferry::internal {

// An array, and where it lies, dense, among the bytes of a shard or a cached copy.
struct PackedArray {
  int64_t end() const { return offset + size; }

  const Array* array = nullptr;
  int64_t offset = 0;
  int64_t size = 0;
  DType dtype = DType::kUInt8;  // In a shard, it may differ from the array's.
};

// Dense, and aligned to its elements.
bool IsPlain(const Array& array);

// Writes bytes [begin, end) of the packed arrays to `out`, with zeros between them. The arrays are
// in the order of their offsets, and the offsets and bounds are multiples of 64. If `checksums` is
// not null, `begin` is 0, and each stretch is hashed on its way through the cache.
void PackOnHost(absl::Span<const PackedArray> arrays, int64_t begin, int64_t end, std::byte* out,
                uint64_t* checksums);

void UnpackOnHost(const std::byte* packed, absl::Span<const PackedArray> arrays);

struct TileCopy {
  TileView from;
  TileView to;
  TileShape shape;
};
void CopyTilesOnHost(absl::Span<const TileCopy> tiles);

}  // namespace ferry::internal
