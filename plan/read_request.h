// What a reader asks of its sources. A *tile* is a matrix of elements with any strides.
//
// A *read request* goes to another daemon. Its tiles travel dense and back to back, in *parcels* of
// a bounded size, so that a large tensor takes many and many small ones share one. A *read plan*
// goes to a client, which copies the tiles from its node's shards itself.
#pragma once

#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/limits.h"
#include "core/status.h"
#include "kernels/copy/tile.h"

namespace ferry {

struct Tile {
  int64_t sent_bytes() const { return shape.numel() * SizeOf(sent); }

  // Whether what is sent is one run of its source's bytes.
  bool IsSentAsStored() const {
    return block == 0 && sent == stored && from.IsDense(shape, SizeOf(stored));
  }

  // In blocks. Requires that it is quantized.
  TileShape blocks() const {
    return {(shape.rows - 1) / block + 1, (shape.columns - 1) / block + 1};
  }

  int source = 0;  // A rank, or one of this node's copies.
  TilePlace from;
  TileShape shape;
  DType stored = DType::kUInt8;
  DType sent = DType::kUInt8;  // Another one means a cast, unless there is a block.
  // If not 0, it is sent as FP8, with a scale for each square of this side from its first element.
  int64_t block = 0;
  // It has a parcel to itself, which the reader receives in its place. Deltas need an even size.
  bool is_in_place = false;

  // ReadRequest::Make() sets these.
  int64_t position = 0;     // In its parcel.
  int64_t first_scale = 0;  // Among the read request's.
};

struct ReadRequest {
  // Both check that each tile makes sense, and fits in a parcel in either of its dtypes.
  static absl::StatusOr<ReadRequest> Make(std::vector<Tile> tiles, int64_t parcel_bytes);
  static absl::StatusOr<ReadRequest> Parse(const std::string& serialized);

  std::string Serialize() const;

  struct Parcel {
    size_t first_tile = 0;
    size_t end_tile = 0;
    int64_t size = 0;  // Even, for deltas. What no tile covers is zero.
  };

  absl::Span<const Tile> TilesOf(const Parcel& parcel) const {
    return absl::MakeSpan(tiles).subspan(parcel.first_tile, parcel.end_tile - parcel.first_tile);
  }

  int64_t parcel_bytes = 0;
  std::vector<Tile> tiles;
  std::vector<Parcel> parcels;
  int64_t scale_count = 0;
};

struct ReadPlan {
  // Checks that each tile makes sense, but not that it lies within its source or its destination.
  static absl::StatusOr<ReadPlan> Parse(const std::string& serialized);
  std::string Serialize() const;

  struct Step {
    Tile tile;     // Its `sent` is the destination's dtype.
    TilePlace to;  // In the bytes that a cached copy would have.
  };

  std::vector<Step> steps;              // By their `to.offset`.
  std::vector<int64_t> padded_offsets;  // Of the buffers to zero first, ascending.
};

// Of a read request, so that its messages stay far below gRPC's limit.
inline constexpr int64_t kMaxRequestTiles = int64_t{1} << 17;
inline constexpr int64_t kMaxRequestScales = int64_t{1} << 21;

}  // namespace ferry
