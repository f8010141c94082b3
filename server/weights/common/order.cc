#include "server/weights/common/order.h"

#include "core/rounding.h"
#include "core/wire.h"
#include "proto/peer_weights.pb.h"

namespace ferry::server {
namespace {

absl::Status MalformedError() { return InvalidArgument("the order of tiles is malformed"); }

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

absl::StatusOr<Order> Order::Make(std::vector<Tile> tiles, int64_t parcel_bytes) {
  if (parcel_bytes < kMinParcelBytes || parcel_bytes > kMaxParcelBytes) return MalformedError();
  Order order = {parcel_bytes, std::move(tiles)};
  for (size_t index = 0; Tile & tile : order.tiles) {
    if (!IsSound(tile, parcel_bytes)) return MalformedError();
    const int64_t size = RoundUp(tile.sent_bytes(), 2);
    tile.position =
        index == 0 ? parcel_bytes : RoundUp(order.parcels.back().size, SizeOf(tile.sent));
    if (tile.position + size > parcel_bytes) {
      order.parcels.push_back({.first_tile = index});
      tile.position = 0;
    }
    order.parcels.back().end_tile = ++index;
    order.parcels.back().size = tile.position + size;
    if (order.parcels.back().size > parcel_bytes) return MalformedError();
    tile.first_scale = order.scale_count;
    if (tile.block > 0) order.scale_count += tile.blocks().numel();
  }
  if (order.scale_count > kMaxOrderScales) return MalformedError();
  return order;
}

absl::StatusOr<Order> Order::Parse(const std::string& serialized) {
  v1::TileOrder proto;
  if (!proto.ParseFromString(serialized) || proto.tiles_size() > kMaxOrderTiles) {
    return MalformedError();
  }
  std::vector<Tile> tiles;
  for (const v1::TileOrder::Tile& entry : proto.tiles()) {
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

std::string Order::Serialize() const {
  v1::TileOrder proto;
  proto.set_parcel_bytes(parcel_bytes);
  for (const Tile& tile : tiles) {
    v1::TileOrder::Tile& entry = *proto.add_tiles();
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
