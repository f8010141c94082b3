// Cuts one box into tiles that each fit in a parcel.
#pragma once

#include "absl/functional/function_ref.h"
#include "plan/read_request.h"
#include "plan/transfer.h"
#include "server/weights/spec/resolved_spec.h"

namespace ferry::server {

// Where a tile goes in the reader's copy.
struct TileDestination {
  TilePlace to;
  DType dtype = DType::kUInt8;  // Wider than what is sent, if the cast is better done here.
  TilePlace scales;             // Of its blocks.
};

struct BoxSource {
  int source;
  int64_t buffer_offset;
  BufferPlace place;
  DType dtype;
};

struct BoxDestination {
  BufferPlace place;
  const ResolvedSpec::Buffer& buffer;
  const Shape& buffer_shape;
};

// A quantized tile follows the destination's axis order, and on each axis starts at a block
// boundary or stays within one block. Any other tile is read in its source's storage order.
absl::Status CutIntoTiles(
    const Index& shape, const BoxSource& source, const BoxDestination& destination,
    int64_t parcel_bytes,
    absl::FunctionRef<absl::Status(const Tile&, const TileDestination&)> visit);

}  // namespace ferry::server
