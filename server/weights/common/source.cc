#include "server/weights/common/source.h"

#include <algorithm>

namespace ferry::server {
namespace {

absl::Status VerifyStretch(int rank, const Source& source, int64_t index) {
  const int64_t start = index * kStretchBytes;
  if (ChecksumOfValues(source.bytes.subspan(start, kStretchBytes)) == source.checksums[index]) {
    return absl::OkStatus();
  }
  return absl::DataLossError(absl::StrFormat(
      "the shard of rank %d has changed near byte %d since it was published; publish again, "
      "and check that node's memory",
      rank, start));
}

// The source's stretches cut a dense tile into pieces. This hashes the list of their checksums.
template <typename ChecksumOfPiece>
uint64_t ChecksumOfPieces(const Tile& tile, ChecksumOfPiece checksum_of) {
  std::vector<uint64_t> checksums;
  const int64_t end = tile.from.offset + tile.sent_bytes();
  for (int64_t at = tile.from.offset, size = 0; at < end; at += size) {
    size = std::min(end - at, kStretchBytes - at % kStretchBytes);
    checksums.push_back(checksum_of(at, size));
  }
  return ChecksumOfValues<uint64_t>(checksums);
}

}  // namespace

absl::StatusOr<uint64_t> PublishedChecksum(const Tile& tile, const Source& source) {
  absl::Status verified;
  const uint64_t checksum = ChecksumOfPieces(tile, [&](int64_t at, int64_t size) {
    if (source.checksums.empty()) return Checksum(&source.bytes[at], size);
    if (size == kStretchBytes) return source.checksums[at / kStretchBytes];
    const uint64_t of_part = Checksum(&source.bytes[at], size);
    verified.Update(VerifyStretch(tile.source, source, at / kStretchBytes));
    return of_part;
  });
  FERRY_RETURN_IF_ERROR(verified);
  return checksum;
}

uint64_t ReceivedChecksum(const Tile& tile, const std::byte* bytes) {
  return ChecksumOfPieces(tile, [&](int64_t at, int64_t size) {
    return Checksum(bytes + (at - tile.from.offset), size);
  });
}

absl::Status CheckWithin(const ReadRequest& read_request, const Sources& sources) {
  for (const Tile& tile : read_request.tiles) {
    const auto source = sources.find(tile.source);
    const int64_t end = tile.from.End(tile.shape, SizeOf(tile.stored));
    if (source == sources.end() || end > std::ssize(source->second.bytes)) {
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
    if (along.first > kStretchBytes && apart.second == 1) apart = std::exchange(along, {0, 1});
    for (int64_t run = 0; run < apart.second; ++run) {
      const int64_t start = tile.from.offset + run * apart.first;
      const int64_t last = start + (along.second - 1) * along.first;
      for (int64_t i = start / kStretchBytes; i <= last / kStretchBytes; ++i) {
        if (std::exchange(last_checked, {tile.source, i}) == std::pair(tile.source, i)) continue;
        FERRY_RETURN_IF_ERROR(VerifyStretch(tile.source, source, i));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace ferry::server
