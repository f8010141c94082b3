#include "server/weights/common/read_request.h"

#include "core/rounding.h"
#include "core/wire.h"
#include "proto/peer_weights.pb.h"

namespace ferry::server {
namespace {

absl::Status MalformedError() { return InvalidArgument("the list of tiles is malformed"); }

bool IsSound(const Tile& tile, int64_t parcel_bytes) {
  const int64_t width = SizeOf(tile.stored);
  const int64_t most = parcel_bytes / std::max(width, SizeOf(tile.sent));
  const auto [rows, columns] = tile.shape;
  if (rows < 1 || columns < 1 || rows > most / columns) return false;
  // Within these bounds, the place of its last element cannot overflow.
  const auto is_step = [&](int64_t bytes, int64_t count) {
    return bytes >= 0 && bytes <= kMaxElements / count && bytes % width == 0;
  };
  if (!is_step(tile.from.offset, 1) || !is_step(tile.from.row_stride, rows) ||
      !is_step(tile.from.column_stride, columns)) {
    return false;
  }
  if (tile.block == 0 && tile.sent == tile.stored) return true;
  return IsModelFloat(tile.stored) &&
         (tile.block == 0 ? IsModelFloat(tile.sent)
                          : tile.block > 1 && tile.sent == DType::kFloat8E4M3FN);
}

}  // namespace

absl::StatusOr<ReadRequest> ReadRequest::Make(std::vector<Tile> tiles, int64_t parcel_bytes) {
  if (parcel_bytes < kMinParcelBytes || parcel_bytes > kMaxParcelBytes) return MalformedError();
  ReadRequest read_request = {parcel_bytes, std::move(tiles)};
  for (size_t index = 0; Tile & tile : read_request.tiles) {
    if (!IsSound(tile, parcel_bytes)) return MalformedError();
    const int64_t size = RoundUp(tile.sent_bytes(), 2);
    tile.position =
        index == 0 ? parcel_bytes : RoundUp(read_request.parcels.back().size, SizeOf(tile.sent));
    if (tile.position + size > parcel_bytes) {
      read_request.parcels.push_back({.first_tile = index});
      tile.position = 0;
    }
    read_request.parcels.back().end_tile = ++index;
    read_request.parcels.back().size = tile.position + size;
    if (read_request.parcels.back().size > parcel_bytes) return MalformedError();
    tile.first_scale = read_request.scale_count;
    if (tile.block > 0) read_request.scale_count += tile.blocks().numel();
  }
  if (read_request.scale_count > kMaxRequestScales) return MalformedError();
  return read_request;
}

absl::StatusOr<ReadRequest> ReadRequest::Parse(const std::string& serialized) {
  v1::TileList proto;
  if (!proto.ParseFromString(serialized) || proto.tiles_size() > kMaxRequestTiles) {
    return MalformedError();
  }
  std::vector<Tile> tiles;
  for (const v1::TileList::Tile& entry : proto.tiles()) {
    FERRY_ASSIGN_OR_RETURN(const DType stored, FromProto(entry.stored()));
    FERRY_ASSIGN_OR_RETURN(const DType sent, FromProto(entry.sent()));
    tiles.push_back({entry.rank(),
                     {entry.offset(), entry.row_stride(), entry.column_stride()},
                     {entry.rows(), entry.columns()},
                     stored,
                     sent,
                     entry.block()});
  }
  return Make(std::move(tiles), proto.parcel_bytes());
}

std::string ReadRequest::Serialize() const {
  v1::TileList proto;
  proto.set_parcel_bytes(parcel_bytes);
  for (const Tile& tile : tiles) {
    v1::TileList::Tile& entry = *proto.add_tiles();
    entry.set_rank(tile.source);
    entry.set_offset(tile.from.offset);
    entry.set_row_stride(tile.from.row_stride);
    entry.set_column_stride(tile.from.column_stride);
    entry.set_rows(tile.shape.rows);
    entry.set_columns(tile.shape.columns);
    entry.set_stored(ToProto(tile.stored));
    entry.set_sent(ToProto(tile.sent));
    entry.set_block(tile.block);
  }
  return proto.SerializeAsString();
}

}  // namespace ferry::server
