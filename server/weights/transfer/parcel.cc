#include "server/weights/transfer/parcel.h"

#include <algorithm>
#include <cstring>

#include "kernels/checksum/checksum.h"
#include "kernels/delta/delta.h"
#include "kernels/fp8/scaled_fp8.h"

namespace ferry::server {
namespace {

// A message starts with this.
struct Header {
  uint64_t checksum;  // Of the parcel, even if a delta follows.
  uint32_t size;      // Of the rest of the message.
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

bool GoesInPlace(const ReadRequest& read_request, const ReadRequest::Parcel& parcel,
                 const Encoding& encoding) {
  return encoding.may_go_in_place && read_request.tiles[parcel.first_tile].is_in_place;
}

// With the parcel's position, so that one which arrives in another's place is noticed.
uint64_t Stamp(uint64_t checksum, const ReadRequest::Parcel& parcel, const Encoding& encoding) {
  return ChecksumOfValues<uint64_t>({checksum, parcel.first_tile}, encoding.seed);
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

Encoding Encoding::Of(const v1::SessionRequest::Pull& pull) {
  return {.seed = ChecksumOfValues<float>(pull.scales(), ChecksumOfText(pull.read_request())),
          .may_be_delta = pull.has_base(),
          .may_go_in_place = pull.only_parcels().empty()};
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
  CopyTile({source, tile.from, tile.stored},
           TileView::Dense(scratch_.get(), tile.shape, tile.stored), tile.shape,
           StoreHint::kCached);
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

void Packer::PackOne(const Tile& tile, const std::byte* source, absl::Span<const float> scales,
                     std::byte* out) {
  if (tile.block > 0) {
    return RunFp8Step(ScaledFp8Step::Kind::kEncode, tile, Dense(tile, source), out, scales.data());
  }
  CopyTile({source, tile.from, tile.stored}, TileView::Dense(out, tile.shape, tile.sent),
           tile.shape, StoreHint::kCached);
}

const std::byte* Packer::Gather(const ReadRequest::Parcel& parcel, const Sources& sources,
                                bool of_base, std::byte* out) {
  ZeroGaps(read_request_.TilesOf(parcel), parcel.size, out);
  for (const Tile& tile : read_request_.TilesOf(parcel)) {
    const Source& source = sources.at(tile.source);
    PackOne(tile, of_base ? source.base : source.bytes.data(), of_base ? scales_.base : scales_.own,
            out + tile.position);
  }
  return out;
}

absl::Status Packer::CopyTo(const ReadRequest::Parcel& parcel,
                            absl::Span<const TileDestination> destinations, std::byte* copy,
                            StoreHint hint, bool may_leave_node) {
  const Sources sources = sources_();
  bool is_sealed = true;
  for (size_t i = parcel.first_tile; i < parcel.end_tile; ++i) {
    const Tile& tile = read_request_.tiles[i];
    const Source& source = sources.at(tile.source);
    is_sealed &= source.sealed_mapping != nullptr;
    TileView from = {source.bytes.data(), tile.from, tile.stored};
    if (tile.block > 0) {
      PackOne(tile, source.bytes.data(), scales_.own, message_.get());
      from = TileView::Dense(message_.get(), tile.shape, tile.sent);
    }
    CopyTile(from, {copy, destinations[i].to, destinations[i].dtype}, tile.shape, hint);
  }
  // After the copy, so that no change can slip in between.
  return is_sealed && !may_leave_node ? absl::OkStatus()
                                      : Verify(read_request_.TilesOf(parcel), sources);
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

absl::StatusOr<Packer::Encoded> Packer::Encode(const ReadRequest::Parcel& parcel,
                                               const Encoding& encoding) {
  const Sources sources = sources_();
  const Tile& first = read_request_.tiles[parcel.first_tile];
  const Source& source = sources.at(first.source);
  const bool is_in_place = GoesInPlace(read_request_, parcel, encoding);
  const bool is_as_stored = is_in_place && first.IsSentAsStored();
  Encoded encoded = {.mapping = is_as_stored ? source.sealed_mapping : nullptr};
  if (is_in_place) encoded.body.emplace();
  const std::byte* const bytes =
      encoded.mapping ? &source.bytes[first.from.offset]
                      : Gather(parcel, sources, /*of_base=*/false, message_.get() + kHeaderBytes);
  uint64_t checksum = 0;
  if (is_as_stored) {
    FERRY_ASSIGN_OR_RETURN(checksum, PublishedChecksum(first, source));
  } else {
    // After the gather, so that no change can slip in between.
    FERRY_RETURN_IF_ERROR(Verify(read_request_.TilesOf(parcel), sources));
    checksum = Checksum(bytes, parcel.size);
  }
  checksum = Stamp(checksum, parcel, encoding);

  if (encoding.may_be_delta && MayBeSparse(parcel, sources)) {
    const std::byte* const base = is_as_stored
                                      ? source.base + first.from.offset
                                      : Gather(parcel, sources, /*of_base=*/true, base_.get());
    const absl::Span<std::byte> room(scratch_.get() + kHeaderBytes, parcel.size * 3 / 4);
    if (const auto size = EncodeDelta(base, bytes, parcel.size, room)) {
      encoded.message = Seal(scratch_.get(), {checksum, static_cast<uint32_t>(*size), 1});
      return encoded;
    }
  }
  if (is_in_place) encoded.body.emplace(bytes, parcel.size);
  encoded.message =
      Seal(message_.get(), {checksum, static_cast<uint32_t>(is_in_place ? 0 : parcel.size), 0});
  return encoded;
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
      base_(NewBuffer(source_plan.read_request)) {}

absl::Span<std::byte> Unpacker::inbox() const {
  return {message_.get(),
          static_cast<size_t>(kHeaderBytes + source_plan_.read_request.parcel_bytes)};
}

std::optional<absl::Span<std::byte>> Unpacker::BodyOf(const ReadRequest::Parcel& parcel,
                                                      const Encoding& encoding) const {
  if (!GoesInPlace(source_plan_.read_request, parcel, encoding)) return std::nullopt;
  return absl::MakeSpan(copy_ + source_plan_.destinations[parcel.first_tile].to.offset,
                        parcel.size);
}

absl::StatusOr<Unpacker::Decoded> Unpacker::Decode(const ReadRequest::Parcel& parcel,
                                                   const Encoding& encoding) {
  const std::vector<Tile>& tiles = source_plan_.read_request.tiles;
  const std::optional<absl::Span<std::byte>> body = BodyOf(parcel, encoding);
  Header header;
  std::memcpy(&header, message_.get(), kHeaderBytes);
  const bool is_delta = header.is_delta != 0 && header.size <= parcel.size &&
                        encoding.may_be_delta && base_copy_ != nullptr;
  const std::byte* bytes = body ? body->data() : message_.get() + kHeaderBytes;
  bool is_sound = header.is_delta == 0 && header.size == (body ? 0 : parcel.size);
  if (is_delta) {
    GatherBase(parcel);
    is_sound = ApplyDelta({message_.get() + kHeaderBytes, header.size},
                          absl::MakeSpan(base_.get(), parcel.size));
    bytes = base_.get();
  }
  const Tile& first = tiles[parcel.first_tile];
  const uint64_t checksum = body && first.IsSentAsStored() ? ReceivedChecksum(first, bytes)
                                                           : Checksum(bytes, parcel.size);
  Decoded decoded = {kHeaderBytes + (is_delta ? header.size : parcel.size)};
  if (!is_sound || Stamp(checksum, parcel, encoding) != header.checksum) {
    decoded.must_resend = is_delta || body;
    if (decoded.must_resend) return decoded;
    return absl::DataLossError(
        "some bytes did not arrive as they were sent; fetch again, and check the network");
  }
  for (size_t i = parcel.first_tile; i < parcel.end_tile && (is_delta || !body); ++i) {
    const TileDestination& destination = source_plan_.destinations[i];
    CopyTile(TileView::Dense(bytes + tiles[i].position, tiles[i].shape, tiles[i].sent),
             {copy_, destination.to, destination.dtype}, tiles[i].shape, hint_);
  }
  return decoded;
}

void Unpacker::GatherBase(const ReadRequest::Parcel& parcel) {
  ZeroGaps(source_plan_.read_request.TilesOf(parcel), parcel.size, base_.get());
  for (size_t i = parcel.first_tile; i < parcel.end_tile; ++i) {
    const Tile& tile = source_plan_.read_request.tiles[i];
    const TileDestination& destination = source_plan_.destinations[i];
    CopyTile({base_copy_, destination.to, destination.dtype},
             TileView::Dense(base_.get() + tile.position, tile.shape, tile.sent), tile.shape,
             StoreHint::kCached);
  }
}

}  // namespace ferry::server
