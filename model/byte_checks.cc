#include "model/byte_checks.h"

#include <algorithm>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "core/limits.h"
#include "core/text.h"

namespace ferry {
namespace {

using Location = StoredModel::Location;

Location After(Location location, int64_t bytes) {
  return {location.file, location.offset + bytes};
}

// A piece in a file, as slabs along its first axis that has more than one element.
struct Slabs {
  Slabs(const StoredModel& stored, size_t rank, const Piece& piece) {
    const TensorSpec& buffer = stored.layout.ranks[rank].buffers[piece.buffer];
    const Box place = PlaceOf(piece);
    const Index strides = StridesOf(buffer.shape);
    const int64_t width = SizeOf(buffer.dtype);
    first =
        After(stored.buffers[rank][piece.buffer],
              width * std::inner_product(strides.begin(), strides.end(), place.offset.begin(), 0L));
    size = stride = place.numel() * width;
    const auto* axis = std::ranges::find_if(place.shape, [](int64_t length) { return length > 1; });
    if (size == 0 || axis == place.shape.end()) return;
    count = *axis;
    size /= count;
    const auto along = axis - place.shape.begin();
    stride = strides[along] * width;
    int64_t extent = 1;
    for (auto i = along + 1; i < std::ssize(strides); ++i)
      extent += (place.shape[i] - 1) * strides[i];
    is_dense = extent * width == size;
  }

  Slabs Part(int64_t start, int64_t end) const {
    Slabs part = *this;
    part.first = After(first, start * stride);
    part.count = end - start;
    return part;
  }

  Location first;
  int64_t count = 1;
  int64_t size = 0;  // In bytes, as is the stride.
  int64_t stride = 0;
  bool is_dense = true;  // Whether each slab is dense: true for presets, not all layout files.
};

// Requires pieces of one shape.
absl::StatusOr<bool> AreEqual(const StoredModel& stored, const Slabs& a, const Slabs& b) {
  if (a.stride == a.size && b.stride == b.size) {
    return HaveEqualBytes(stored, a.first, b.first, a.count * a.size);
  }
  for (int64_t i = 0; i < a.count; ++i) {
    FERRY_ASSIGN_OR_RETURN(const bool equal, HaveEqualBytes(stored, After(a.first, i * a.stride),
                                                            After(b.first, i * b.stride), a.size));
    if (!equal) return false;
  }
  return true;
}

std::string NameOfBuffer(const StoredModel& stored, size_t rank, int buffer) {
  return Quote(stored.layout.ranks[rank].buffers[buffer].name) + " in " +
         Quote(stored.files[stored.buffers[rank][buffer].file].path);
}

// Hashes the start of each buffer, so that only ranks with equal hashes need a full comparison.
absl::StatusOr<size_t> Fingerprint(const StoredModel& stored, size_t rank) {
  FERRY_ASSIGN_OR_RETURN(const File file, stored.files[rank].Reopen());
  size_t hash = 0;
  for (size_t i = 0; const TensorSpec& buffer : stored.layout.ranks[rank].buffers) {
    std::string start(std::min(buffer.bytes(), kKiB), '\0');
    FERRY_RETURN_IF_ERROR(
        file.Read(stored.buffers[rank][i++].offset, start.data(), std::ssize(start)));
    hash = absl::HashOf(hash, buffer.name, start);
  }
  return hash;
}

// Whether the piece's rows or experts are all equal, or equal another expert's on this rank.
absl::StatusOr<bool> RepeatsItself(const StoredModel& stored, size_t rank, const Piece& piece) {
  const Slabs own(stored, rank, piece);
  for (const Piece& other : stored.layout.ranks[rank].pieces) {
    if (other.tensor != piece.tensor || other.buffer == piece.buffer ||
        other.box.shape != piece.box.shape) {
      continue;
    }
    FERRY_ASSIGN_OR_RETURN(const bool equal, AreEqual(stored, own, Slabs(stored, rank, other)));
    if (equal) return true;
  }
  return AreEqual(stored, own.Part(0, own.count - 1), own.Part(1, own.count));
}

absl::Status CheckPairDiffers(const StoredModel& stored, size_t first, size_t second) {
  const RankLayout& ours = stored.layout.ranks[first];
  const RankLayout& theirs = stored.layout.ranks[second];
  if (ours.buffers != theirs.buffers || ours.pieces == theirs.pieces) return absl::OkStatus();
  for (size_t i = 0; i < ours.buffers.size(); ++i) {
    FERRY_ASSIGN_OR_RETURN(const bool equal,
                           HaveEqualBytes(stored, stored.buffers[first][i],
                                          stored.buffers[second][i], ours.buffers[i].bytes()));
    if (!equal) return absl::OkStatus();
  }
  for (const Piece& piece : ours.pieces) {
    if (std::ranges::find(theirs.pieces, piece) != theirs.pieces.end()) continue;
    FERRY_ASSIGN_OR_RETURN(const bool repeats, RepeatsItself(stored, first, piece));
    if (repeats) continue;
    return InvalidArgument(
        "%s and %s have the same bytes, though ranks %d and %d of the layout %s have different "
        "weights in %s; one rank's shard was saved twice, so save each rank's own",
        Quote(stored.files[first].path), Quote(stored.files[second].path), first, second,
        stored.spec.ToString(), Quote(ours.buffers[piece.buffer].name));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<bool> HaveEqualBytes(const StoredModel& stored, Location a, Location b,
                                    int64_t size) {
  FERRY_ASSIGN_OR_RETURN(const File first, stored.files[a.file].Reopen());
  FERRY_ASSIGN_OR_RETURN(const File second, stored.files[b.file].Reopen());
  constexpr int64_t kStep = 64 * kKiB;
  std::string ours;
  std::string theirs;
  for (int64_t done = 0; done < size && ours == theirs; done += kStep) {
    ours.resize(std::min(kStep, size - done));
    theirs.resize(ours.size());
    FERRY_RETURN_IF_ERROR(first.Read(a.offset + done, ours.data(), std::ssize(ours)));
    FERRY_RETURN_IF_ERROR(second.Read(b.offset + done, theirs.data(), std::ssize(theirs)));
  }
  return ours == theirs;
}

absl::Status CheckReplicasAgree(const StoredModel& stored) {
  absl::flat_hash_map<std::pair<int, Box>, std::pair<size_t, const Piece*>> firsts;
  for (size_t rank = 0; rank < stored.layout.ranks.size(); ++rank) {
    for (const Piece& piece : stored.layout.ranks[rank].pieces) {
      if (piece.flat) continue;
      const auto [entry, is_new] = firsts.try_emplace({piece.tensor, piece.box}, rank, &piece);
      if (is_new) continue;
      const auto [first_rank, first] = entry->second;
      const Slabs ours(stored, first_rank, *first);
      const Slabs theirs(stored, rank, piece);
      if (!ours.is_dense || !theirs.is_dense || first->transposed != piece.transposed) continue;
      FERRY_ASSIGN_OR_RETURN(const bool equal, AreEqual(stored, ours, theirs));
      if (equal) continue;
      return InvalidArgument(
          "%s differs from its copy, %s; check that the files are of one checkpoint and in rank "
          "order, and that config.json ties only what was tied",
          NameOfBuffer(stored, rank, piece.buffer),
          NameOfBuffer(stored, first_rank, first->buffer));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckRanksDiffer(const StoredModel& stored) {
  if (stored.layout.ranks.size() == 1) return absl::OkStatus();
  absl::flat_hash_map<size_t, size_t> firsts;  // The first rank with each fingerprint.
  for (size_t rank = 0; rank < stored.layout.ranks.size(); ++rank) {
    FERRY_ASSIGN_OR_RETURN(const size_t fingerprint, Fingerprint(stored, rank));
    const auto [first, is_new] = firsts.try_emplace(fingerprint, rank);
    if (!is_new) FERRY_RETURN_IF_ERROR(CheckPairDiffers(stored, first->second, rank));
  }
  return absl::OkStatus();
}

}  // namespace ferry
