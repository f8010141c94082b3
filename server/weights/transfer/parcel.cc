#include "server/weights/transfer/parcel.h"

#include <algorithm>
#include <cstring>

#include "kernels/cast/cast.h"
#include "kernels/checksum/checksum.h"
#include "kernels/delta/delta.h"
#include "kernels/fp8/scaled_fp8.h"

namespace ferry::server {
namespace {

// A message is this, and then the parcel or a delta.
struct Header {
  uint64_t checksum;  // Of the parcel, even if a delta follows.
  uint32_t size;      // Of what follows.
  uint32_t is_delta;
};
constexpr int64_t kHeaderBytes = sizeof(Header);

// Untouched, so that a small parcel takes few pages.
std::unique_ptr<std::byte[]> NewBuffer(const ReadRequest& read_request) {
  return std::make_unique_for_overwrite<std::byte[]>(kHeaderBytes + read_request.parcel_bytes);
}

absl::Span<const std::byte> Seal(std::byte* message, const Header& header) {
  std::memcpy(message, &header, kHeaderBytes);
  return {message, static_cast<size_t>(kHeaderBytes + header.size)};
}

void ZeroGaps(absl::Span<const Tile> tiles, int64_t size, std::byte* parcel) {
  int64_t covered = 0;
  for (const Tile& tile : tiles) {
    std::fill(parcel + covered, parcel + tile.position, std::byte{0});
    covered = tile.position + tile.sent_bytes();
  }
  std::fill(parcel + covered, parcel + size, std::byte{0});
}

void RunFp8Step(ScaledFp8Step::Kind kind, const Tile& tile, std::byte* wide, std::byte* codes,
                const float* scales) {
  const auto [rows, columns] = tile.shape;
  const ScaleGrid grid = {.rows = rows,
                          .columns = columns,
                          .block_rows = std::min(tile.block, rows),
                          .block_columns = std::min(tile.block, columns),
                          .row_stride = tile.blocks().columns};
  auto* const own = reinterpret_cast<std::byte*>(const_cast<float*>(scales + tile.first_scale));
  RunScaledFp8({kind, tile.stored, grid, wide, codes, own, rows * columns}, 0, rows * columns);
}

}  // namespace

uint64_t Scales::SeedWith(absl::string_view serialized_request) const {
  return ChecksumOfValues(own, ChecksumOfText(serialized_request));
}

Packer::Packer(const ReadRequest& read_request, CurrentSources sources, Scales scales)
    : read_request_(read_request),
      sources_(std::move(sources)),
      scales_(scales),
      message_(NewBuffer(read_request)),
      base_(NewBuffer(read_request)),
      scratch_(NewBuffer(read_request)) {}

std::byte* Packer::Dense(const Tile& tile, const std::byte* source) {
  const int64_t width = SizeOf(tile.stored);
  if (tile.from.IsDense(tile.shape, width))
    return const_cast<std::byte*>(source) + tile.from.offset;
  PackTile(source, tile.from, tile.shape, width, scratch_.get());
  return scratch_.get();
}

void Packer::Measure(const ReadRequest::Parcel& parcel, float* magnitudes) {
  const Sources sources = sources_();
  for (const Tile& tile : read_request_.TilesOf(parcel)) {
    if (tile.block == 0) continue;
    RunFp8Step(ScaledFp8Step::Kind::kMeasure, tile,
               Dense(tile, sources.at(tile.source).bytes.data()), nullptr, magnitudes);
  }
}

void Packer::Gather(const ReadRequest::Parcel& parcel, const Sources& sources, bool of_base,
                    std::byte* out) {
  ZeroGaps(read_request_.TilesOf(parcel), parcel.size, out);
  for (const Tile& tile : read_request_.TilesOf(parcel)) {
    const Source& source = sources.at(tile.source);
    const std::byte* const from = of_base ? source.base : source.bytes.data();
    std::byte* const to = out + tile.position;
    if (tile.block > 0) {
      RunFp8Step(ScaledFp8Step::Kind::kEncode, tile, Dense(tile, from), to,
                 (of_base ? scales_.base : scales_.own).data());
    } else if (tile.sent != tile.stored) {
      CastRun(tile.stored, Dense(tile, from), tile.sent, to, tile.shape.numel(),
              StoreHint::kCached);
    } else {
      PackTile(from, tile.from, tile.shape, SizeOf(tile.stored), to);
    }
  }
}

absl::StatusOr<absl::Span<const std::byte>> Packer::Pack(const ReadRequest::Parcel& parcel) {
  return Pack(parcel, sources_());
}

absl::StatusOr<absl::Span<const std::byte>> Packer::Pack(const ReadRequest::Parcel& parcel,
                                                         const Sources& sources) {
  std::byte* const bytes = message_.get() + kHeaderBytes;
  Gather(parcel, sources, /*of_base=*/false, bytes);
  // Afterwards, so that no change can slip in between.
  FERRY_RETURN_IF_ERROR(Verify(read_request_.TilesOf(parcel), sources));
  return absl::Span<const std::byte>(bytes, parcel.size);
}

// A few elements say whether it is worth reading all of the base. Where they are converted, they
// say nothing: masters that have all changed can round to what they were.
bool Packer::MayBeSparse(const ReadRequest::Parcel& parcel, const Sources& sources) const {
  constexpr int64_t kSamples = 23;
  const int64_t step = parcel.size / kSamples + 1;
  int64_t at = 0;
  bool found_same = false;
  for (const Tile& tile : read_request_.TilesOf(parcel)) {
    const Source& source = sources.at(tile.source);
    if (source.base == nullptr) return false;
    found_same |= tile.sent != tile.stored;
    for (; at < tile.position + tile.sent_bytes() && !found_same; at += step) {
      const int64_t index = std::max<int64_t>(at - tile.position, 0) / SizeOf(tile.sent);
      const int64_t offset =
          tile.from.At(index / tile.shape.columns, index % tile.shape.columns).offset;
      found_same =
          std::memcmp(&source.bytes[offset], source.base + offset, SizeOf(tile.stored)) == 0;
    }
  }
  return found_same;
}

absl::StatusOr<absl::Span<const std::byte>> Packer::Encode(const ReadRequest::Parcel& parcel,
                                                           uint64_t seed, bool may_be_delta) {
  const Sources sources = sources_();
  FERRY_ASSIGN_OR_RETURN(const absl::Span<const std::byte> bytes, Pack(parcel, sources));
  const uint64_t checksum = ChecksumOfValues(bytes) ^ seed;
  if (may_be_delta && MayBeSparse(parcel, sources)) {
    Gather(parcel, sources, /*of_base=*/true, base_.get());
    const absl::Span<std::byte> room(scratch_.get() + kHeaderBytes, parcel.size * 3 / 4);
    if (const auto size = EncodeDelta(base_.get(), bytes.data(), parcel.size, room)) {
      return Seal(scratch_.get(), {checksum, static_cast<uint32_t>(*size), 1});
    }
  }
  return Seal(message_.get(), {checksum, static_cast<uint32_t>(parcel.size), 0});
}

absl::StatusOr<std::vector<float>> MeasureBlocks(const ReadRequest& read_request,
                                                 const CurrentSources& sources,
                                                 BlockingPool& threads, int thread_count,
                                                 const std::stop_token& stop) {
  std::vector<float> magnitudes(read_request.scale_count);
  FERRY_RETURN_IF_ERROR(RunTogether(threads, thread_count, stop, [&](int lane, const auto& ended) {
    Packer packer(read_request, sources, {});
    for (size_t i = lane; i < read_request.parcels.size(); i += thread_count) {
      if (ended.stop_requested()) return StoppedWaitingError();
      packer.Measure(read_request.parcels[i], magnitudes.data());
    }
    return absl::OkStatus();
  }));
  return magnitudes;
}

Unpacker::Unpacker(const SourcePlan& source_plan, std::byte* copy, const std::byte* base,
                   StoreHint hint)
    : source_plan_(source_plan),
      copy_(copy),
      base_copy_(base),
      hint_(hint),
      message_(NewBuffer(source_plan.read_request)),
      base_(NewBuffer(source_plan.read_request)),
      scratch_(NewBuffer(source_plan.read_request)) {}

absl::Span<std::byte> Unpacker::inbox() const {
  return {message_.get(),
          static_cast<size_t>(kHeaderBytes + source_plan_.read_request.parcel_bytes)};
}

absl::StatusOr<int64_t> Unpacker::Decode(const ReadRequest::Parcel& parcel, uint64_t seed) {
  Header header;
  std::memcpy(&header, message_.get(), kHeaderBytes);
  const std::byte* bytes = message_.get() + kHeaderBytes;
  bool is_sound = header.is_delta == 0 && header.size == parcel.size;
  if (header.is_delta != 0 && header.size <= parcel.size && base_copy_ != nullptr) {
    GatherBase(parcel);
    is_sound = ApplyDelta({bytes, header.size}, absl::MakeSpan(base_.get(), parcel.size));
    bytes = base_.get();
  }
  if (!is_sound || (Checksum(bytes, parcel.size) ^ seed) != header.checksum) {
    return absl::DataLossError(
        "some bytes did not arrive as they were sent; fetch again, and check the network");
  }
  Unpack(parcel, bytes);
  return kHeaderBytes + header.size;
}

void Unpacker::GatherBase(const ReadRequest::Parcel& parcel) {
  ZeroGaps(source_plan_.read_request.TilesOf(parcel), parcel.size, base_.get());
  for (size_t i = parcel.first_tile; i < parcel.end_tile; ++i) {
    const Tile& tile = source_plan_.read_request.tiles[i];
    const TileDestination& destination = source_plan_.destinations[i];
    std::byte* const to = base_.get() + tile.position;
    const bool was_widened = destination.dtype != tile.sent;
    PackTile(base_copy_, destination.to, tile.shape, SizeOf(destination.dtype),
             was_widened ? scratch_.get() : to);
    if (!was_widened) continue;
    CastRun(destination.dtype, scratch_.get(), tile.sent, to, tile.shape.numel(),
            StoreHint::kCached);
  }
}

void Unpacker::Unpack(const ReadRequest::Parcel& parcel, const std::byte* bytes) {
  for (size_t i = parcel.first_tile; i < parcel.end_tile; ++i) {
    const Tile& tile = source_plan_.read_request.tiles[i];
    const TileDestination& destination = source_plan_.destinations[i];
    const std::byte* from = bytes + tile.position;
    if (destination.dtype != tile.sent) {
      CastRun(tile.sent, from, destination.dtype, scratch_.get(), tile.shape.numel(),
              StoreHint::kCached);
      from = scratch_.get();
    }
    UnpackTile(from, copy_, destination.to, tile.shape, SizeOf(destination.dtype), hint_);
  }
}

}  // namespace ferry::server
