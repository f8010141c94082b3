#include "server/weights/common/replicas.h"

#include <algorithm>

#include "core/text.h"
#include "kernels/checksum/checksum.h"
#include "plan/holdings.h"

namespace ferry::server {
namespace {

using Region = v1::DigestRequest::Region;

// Hashes bytes in blocks of one size, however they are cut into runs.
class Digester {
 public:
  void Add(const std::byte* bytes, int64_t size) {
    while (size > 0) {
      const int64_t taken = std::min(size, kBlockBytes - std::ssize(block_));
      if (taken == kBlockBytes) {
        digest_ = Checksum(bytes, taken, digest_);
      } else {
        block_.insert(block_.end(), bytes, bytes + taken);
        if (std::ssize(block_) == kBlockBytes) Flush();
      }
      bytes += taken;
      size -= taken;
    }
  }

  uint64_t Finish() {
    Flush();
    return std::exchange(digest_, 0);
  }

 private:
  static constexpr int64_t kBlockBytes = 64 * kKiB;

  void Flush() {
    if (!block_.empty()) digest_ = Checksum(block_.data(), std::ssize(block_), digest_);
    block_.clear();
  }

  std::vector<std::byte> block_;
  uint64_t digest_ = 0;
};

Region RegionOf(const Box& box, const BufferPlace& place) {
  Region region;
  region.set_buffer(place.buffer);
  region.set_offset(place.offset);
  region.mutable_strides()->Add(place.strides.begin(), place.strides.end());
  region.mutable_shape()->Add(box.shape.begin(), box.shape.end());
  return region;
}

// In the order of the buffer's own elements, which is the same for twins.
void ForEachPiece(const ShardLayout& layout,
                  absl::FunctionRef<void(const Piece&, const Region&)> visit) {
  for (const Piece& piece : layout.rank().pieces) {
    const Box box = PlaceOf(piece);
    if (box.numel() == 0 || layout.per_rank_tensors.contains(piece.tensor)) continue;
    BufferPlace place = {0, piece.buffer, 0, StridesOf(layout.rank().buffers[piece.buffer].shape)};
    for (int axis = 0; axis < box.axis_count(); ++axis) {
      place.offset += box.offset[axis] * place.strides[axis];
    }
    visit(piece, RegionOf(box, place));
  }
}

bool IsWithin(const Region& region, const ShardLayout& layout) {
  const std::vector<TensorSpec>& buffers = layout.rank().buffers;
  if (region.buffer() < 0 || region.buffer() >= std::ssize(buffers) ||
      region.shape_size() != region.strides_size() || region.shape_size() > kMaxDimensions) {
    return false;
  }
  const int64_t size = ElementCount(buffers[region.buffer()].shape);
  if (region.offset() < 0 || region.offset() >= size) return false;
  int64_t room = size - 1 - region.offset();
  int64_t count = 1;
  for (int axis = 0; axis < region.shape_size(); ++axis) {
    const int64_t length = region.shape(axis);
    const int64_t stride = region.strides(axis);
    if (length < 1 || length > size / count || stride < 0) return false;
    if (length > 1 && stride > room / (length - 1)) return false;
    count *= length;
    room -= (length - 1) * stride;
  }
  return true;
}

void AddRegion(const Region& region, const ShardLayout& layout, const std::byte* shard,
               Digester& digester) {
  const int64_t width = SizeOf(layout.rank().buffers[region.buffer()].dtype);
  int outer = region.shape_size();
  int64_t run = 1;
  while (outer > 0 && (region.shape(outer - 1) == 1 || region.strides(outer - 1) == run)) {
    run *= region.shape(--outer);
  }
  Index index(outer);
  for (int64_t offset = region.offset();;) {
    digester.Add(shard + layout.offsets[region.buffer()] + offset * width, run * width);
    int axis = outer - 1;
    for (; axis >= 0 && index[axis] == region.shape(axis) - 1; --axis) {
      offset -= std::exchange(index[axis], 0) * region.strides(axis);
    }
    if (axis < 0) return;
    ++index[axis];
    offset += region.strides(axis);
  }
}

Box Intersection(Box box, const Box& other) {
  for (int axis = 0; axis < box.axis_count(); ++axis) {
    const int64_t start = std::max(box.offset[axis], other.offset[axis]);
    box.shape[axis] = std::min(box.end(axis), other.end(axis)) - start;
    box.offset[axis] = start;
  }
  return box;
}

absl::Status DiffersError(const TensorSpec& tensor, const Box& box, int first, int second) {
  if (first > second) std::swap(first, second);
  return MismatchError(
      absl::StrFormat("%s of %s is not the same on rank %d and on rank %d; give each part of a "
                      "tensor as a DTensor or a Shard, or if it is a buffer that may differ, such "
                      "as BatchNorm's statistics, name it in per_rank",
                      box == Box::Whole(tensor.shape) ? "the value" : box.ToString(),
                      Quote(tensor.name), first, second),
      first == second ? std::vector{first} : std::vector{first, second});
}

// Twins whose digests differ are asked again, piece by piece, to say where.
absl::Status Locate(
    const ShardLayout& layout, int first, int second,
    absl::FunctionRef<absl::StatusOr<ReplicaCheck::Digests>(const ReplicaCheck::Requests&)> ask) {
  v1::DigestRequest request;
  std::vector<const Piece*> pieces;
  ForEachPiece(layout, [&](const Piece& piece, const Region& region) {
    pieces.push_back(&piece);
    *request.add_regions() = region;
  });
  FERRY_ASSIGN_OR_RETURN(const auto digests, ask({{first, request}, {second, request}}));
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (digests.at(first)[i] == digests.at(second)[i]) continue;
    return DiffersError(layout.layout.tensors[pieces[i]->tensor], pieces[i]->box, first, second);
  }
  return absl::DataLossError(absl::StrFormat(
      "the shard of rank %d or %d has changed since it was published", first, second));
}

}  // namespace

absl::StatusOr<std::vector<uint64_t>> TakeDigests(const v1::DigestRequest& request,
                                                  const ShardLayout& layout,
                                                  absl::Span<const std::byte> shard) {
  std::vector<uint64_t> digests;
  Digester digester;
  for (const Region& region : request.regions()) {
    if (!IsWithin(region, layout)) return InvalidArgument("a region is not within its buffer");
    AddRegion(region, layout, shard.data(), digester);
    digests.push_back(digester.Finish());
  }
  if (request.whole()) {
    ForEachPiece(layout, [&](const Piece&, const Region& region) {
      AddRegion(region, layout, shard.data(), digester);
    });
    digests.push_back(digester.Finish());
  }
  return digests;
}

absl::StatusOr<ReplicaCheck> ReplicaCheck::Plan(const VersionLayout& version) {
  ReplicaCheck check;
  Layout distinct = {version.layout.tensors};
  absl::flat_hash_map<uint64_t, int> first_with_layout;
  for (int rank = 0; rank < std::ssize(version.shards); ++rank) {
    const auto [first, is_new] = first_with_layout.try_emplace(version.shards[rank]->id, rank);
    distinct.ranks.push_back(is_new ? version.layout.ranks[rank] : RankLayout());
    if (is_new) continue;
    check.twins_.emplace_back(first->second, rank);
    check.requests_[first->second].set_whole(true);
    check.requests_[rank].set_whole(true);
  }
  FERRY_RETURN_IF_ERROR(check.AddOverlaps(version, distinct));
  return check;
}

absl::Status ReplicaCheck::AddOverlaps(const VersionLayout& version, const Layout& distinct) {
  // The pieces cover each tensor, so they overlap only if they have more elements than it has.
  std::vector<int64_t> counts(distinct.tensors.size());
  for (const RankLayout& rank : distinct.ranks) {
    for (const Piece& piece : rank.pieces) {
      int64_t& count = counts[piece.tensor];
      count = std::min(count + PlaceOf(piece).numel(), 2 * kMaxElements);
    }
  }
  Holdings holdings(distinct);
  PlanBudget budget(kMaxCopies);
  const auto side = [&](const Replica& replica, const Box& box) -> Side {
    v1::DigestRequest& request = requests_[replica.rank];
    *request.add_regions() = RegionOf(box, holdings.Locate(replica, box));
    return {replica.rank, request.regions_size() - 1};
  };
  for (int tensor = 0; tensor < std::ssize(counts); ++tensor) {
    const Shape& shape = distinct.tensors[tensor].shape;
    if (counts[tensor] <= ElementCount(shape) || version.tied_to[tensor] != tensor ||
        version.per_rank_tensors.contains(tensor)) {
      continue;
    }
    FERRY_ASSIGN_OR_RETURN(const auto all, holdings.Near(tensor, {{Box::Whole(shape)}}, budget));
    for (const Holding* const own : all) {
      const Replica& first = own->replicas[0];
      if (own->replicas.size() > 1) {
        FERRY_RETURN_IF_ERROR(budget.AddCopies(std::ssize(own->replicas)));
        const Side shared = side(first, own->box);
        for (const Replica& other : absl::MakeSpan(own->replicas).subspan(1)) {
          overlaps_.push_back({tensor, own->box, shared, side(other, own->box)});
        }
      }
      FERRY_ASSIGN_OR_RETURN(const auto near, holdings.Near(tensor, {{own->box}}, budget));
      for (const Holding* const other : near) {
        if (other <= own) continue;
        FERRY_RETURN_IF_ERROR(budget.AddCopies(1));
        const Box box = Intersection(own->box, other->box);
        overlaps_.push_back({tensor, box, side(first, box), side(other->replicas[0], box)});
      }
    }
  }
  return absl::OkStatus();
}

absl::Status ReplicaCheck::Run(
    const VersionLayout& version,
    absl::FunctionRef<absl::StatusOr<Digests>(const Requests&)> ask) const {
  if (requests_.empty()) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const Digests digests, ask(requests_));
  for (const auto& [first, second] : twins_) {
    if (digests.at(first).back() == digests.at(second).back()) continue;
    return Locate(*version.shards[first], first, second, ask);
  }
  for (const auto& [tensor, box, first, second] : overlaps_) {
    if (digests.at(first.rank)[first.region] == digests.at(second.rank)[second.region]) continue;
    return DiffersError(version.layout.tensors[tensor], box, first.rank, second.rank);
  }
  return absl::OkStatus();
}

int64_t ReplicaCheck::footprint() const {
  return 256 * std::ssize(requests_) + 512 * std::ssize(overlaps_);
}

}  // namespace ferry::server
