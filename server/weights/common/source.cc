#include "server/weights/common/source.h"

#include <algorithm>

#include "kernels/checksum/checksum.h"
#include "kernels/prefetch.h"

namespace ferry::server {
namespace {

uint64_t ChecksumOfStretch(absl::Span<const std::byte> bytes, int64_t index) {
  return ChecksumOfValues(bytes.subspan(index * kCheckedBytes, kCheckedBytes));
}

}  // namespace

void TakeChecksums(absl::Span<const std::byte> bytes, int64_t first, int64_t end,
                   uint64_t* checksums) {
  for (int64_t i = first; i < end; ++i) {
    PrefetchAhead(&bytes[i * kCheckedBytes], kCheckedBytes);
    checksums[i] = ChecksumOfStretch(bytes, i);
  }
}

absl::Status CheckWithin(const ReadRequest& read_request, const Sources& sources) {
  for (const Tile& tile : read_request.tiles) {
    const auto source = sources.find(tile.source);
    const int64_t last = tile.from.At(tile.shape.rows - 1, tile.shape.columns - 1).offset;
    if (source == sources.end() || last + SizeOf(tile.stored) > std::ssize(source->second.bytes)) {
      return InvalidArgument("a tile is not within a shard of rank %d on this node", tile.source);
    }
  }
  return absl::OkStatus();
}

absl::Status Verify(absl::Span<const Tile> tiles, const Sources& sources) {
  std::pair<int, int64_t> last_checked = {-1, 0};  // Neighbours share stretches.
  for (const Tile& tile : tiles) {
    const Source& source = sources.at(tile.source);
    if (source.checksums.empty()) continue;
    std::pair along(tile.from.column_stride, tile.shape.columns);
    std::pair apart(tile.from.row_stride, tile.shape.rows);
    if (apart.second > 1 && along.first > apart.first) std::swap(along, apart);
    if (along.first > kCheckedBytes && apart.second == 1) apart = std::exchange(along, {0, 1});
    for (int64_t run = 0; run < apart.second; ++run) {
      const int64_t start = tile.from.offset + run * apart.first;
      const int64_t last = start + (along.second - 1) * along.first;
      for (int64_t i = start / kCheckedBytes; i <= last / kCheckedBytes; ++i) {
        if (std::exchange(last_checked, {tile.source, i}) == std::pair(tile.source, i)) continue;
        if (ChecksumOfStretch(source.bytes, i) == source.checksums[i]) continue;
        return absl::DataLossError(absl::StrFormat(
            "the shard of rank %d has changed near byte %d since it was published; publish again, "
            "and check that node's memory",
            tile.source, i * kCheckedBytes));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace ferry::server
