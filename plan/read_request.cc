#include "plan/read_request.h"

#include <algorithm>

#include "core/rounding.h"
#include "core/wire.h"
#include "proto/weights.pb.h"

namespace ferry {
namespace {

absl::Status MalformedError() { return InvalidArgument("the list of tiles is malformed"); }

// Within these bounds, the place of a tile's last element cannot overflow.
bool IsSound(const TilePlace& place, TileShape shape, DType dtype) {
  const auto is_step = [&](int64_t bytes, int64_t count) {
    return bytes >= 0 && bytes <= kMaxElements / count && bytes % SizeOf(dtype) == 0;
  };
  return is_step(place.offset, 1) && is_step(place.row_stride, shape.rows) &&
         is_step(place.column_stride, shape.columns);
}

bool IsSound(const Tile& tile, int64_t parcel_bytes) {
  const int64_t width = SizeOf(tile.stored);
  const int64_t most = parcel_bytes / std::max(width, SizeOf(tile.sent));
  const auto [rows, columns] = tile.shape;
  if (rows < 1 || columns < 1 || rows > most / columns) return false;
  if (!IsSound(tile.from, tile.shape, tile.stored)) return false;
  if (tile.is_in_place && tile.sent_bytes() % 2 != 0) return false;
  if (tile.block == 0 && tile.sent == tile.stored) return true;
  return IsModelFloat(tile.stored) &&
         (tile.block == 0 ? IsModelFloat(tile.sent)
                          : tile.block > 1 && tile.sent == DType::kFloat8E4M3FN);
}

absl::StatusOr<Tile> TileOf(const v1::TileList::Tile& entry) {
  FERRY_ASSIGN_OR_RETURN(const DType stored, FromProto(entry.stored()));
  FERRY_ASSIGN_OR_RETURN(const DType sent, FromProto(entry.sent()));
  return Tile{entry.source(),
              {entry.offset(), entry.row_stride(), entry.column_stride()},
              {entry.rows(), entry.columns()},
              stored,
              sent,
              entry.block(),
              entry.is_in_place()};
}

v1::TileList::Tile& AddTile(const Tile& tile, v1::TileList& list) {
  v1::TileList::Tile& entry = *list.add_tiles();
  entry.set_source(tile.source);
  entry.set_offset(tile.from.offset);
  entry.set_row_stride(tile.from.row_stride);
  entry.set_column_stride(tile.from.column_stride);
  entry.set_rows(tile.shape.rows);
  entry.set_columns(tile.shape.columns);
  entry.set_stored(ToProto(tile.stored));
  entry.set_sent(ToProto(tile.sent));
  entry.set_block(tile.block);
  entry.set_is_in_place(tile.is_in_place);
  return entry;
}

}  // namespace

absl::StatusOr<ReadRequest> ReadRequest::Make(std::vector<Tile> tiles, int64_t parcel_bytes) {
  if (parcel_bytes < kMinParcelBytes || parcel_bytes > kMaxParcelBytes) return MalformedError();
  ReadRequest read_request = {parcel_bytes, std::move(tiles)};
  for (size_t index = 0; Tile & tile : read_request.tiles) {
    if (!IsSound(tile, parcel_bytes)) return MalformedError();
    const int64_t size = RoundUp(tile.sent_bytes(), 2);
    const bool starts_parcel =
        index == 0 || tile.is_in_place || read_request.tiles[index - 1].is_in_place;
    tile.position =
        starts_parcel ? parcel_bytes : RoundUp(read_request.parcels.back().size, SizeOf(tile.sent));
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
    FERRY_ASSIGN_OR_RETURN(tiles.emplace_back(), TileOf(entry));
  }
  return Make(std::move(tiles), proto.parcel_bytes());
}

std::string ReadRequest::Serialize() const {
  v1::TileList proto;
  proto.set_parcel_bytes(parcel_bytes);
  for (const Tile& tile : tiles) AddTile(tile, proto);
  return proto.SerializeAsString();
}

absl::StatusOr<ReadPlan> ReadPlan::Parse(const std::string& serialized) {
  v1::TileList proto;
  if (!proto.ParseFromString(serialized)) return MalformedError();
  ReadPlan plan = {
      .padded_offsets = {proto.padded_offsets().begin(), proto.padded_offsets().end()}};
  for (const v1::TileList::Tile& entry : proto.tiles()) {
    FERRY_ASSIGN_OR_RETURN(const Tile tile, TileOf(entry));
    const TilePlace to = {entry.to_offset(), entry.to_row_stride(), entry.to_column_stride()};
    if (tile.block != 0 || !IsSound(tile, kMaxParcelBytes) || !IsSound(to, tile.shape, tile.sent) ||
        (!plan.steps.empty() && to.offset < plan.steps.back().to.offset)) {
      return MalformedError();
    }
    plan.steps.push_back({tile, to});
  }
  return plan;
}

std::string ReadPlan::Serialize() const {
  v1::TileList proto;
  for (const auto& [tile, to] : steps) {
    v1::TileList::Tile& entry = AddTile(tile, proto);
    entry.set_to_offset(to.offset);
    entry.set_to_row_stride(to.row_stride);
    entry.set_to_column_stride(to.column_stride);
  }
  proto.mutable_padded_offsets()->Add(padded_offsets.begin(), padded_offsets.end());
  return proto.SerializeAsString();
}

}  // namespace ferry
