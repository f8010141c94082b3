#include "server/weights/common/version_layout.h"

#include <algorithm>

#include "core/text.h"
#include "core/version_files.h"
#include "kernels/checksum/checksum.h"
#include "plan/overlay.h"
#include "plan/transfer_wire.h"
#include "proto/weights.pb.h"

namespace ferry::server {
namespace {

absl::Status AddRank(VersionLayout& version, std::vector<int>& first_ranks, int node) {
  const int rank = static_cast<int>(version.layout.ranks.size());
  const ShardLayout& shard = *version.shards[rank];
  std::vector<TensorSpec>& tensors = version.layout.tensors;
  std::vector<int> merged;
  for (const TensorSpec& own : shard.layout.tensors) {
    const auto [entry, is_new] = version.tensor_of_name.try_emplace(own.name, tensors.size());
    const int index = merged.emplace_back(entry->second);
    if (is_new) {
      tensors.push_back(own);
      first_ranks.push_back(rank);
    } else if (own != tensors[index]) {
      return MismatchError(
          absl::StrFormat("%s is %s on rank %d and %s on rank %d; publish one model, with each "
                          "part of a tensor as a DTensor or a Shard",
                          Quote(own.name), FormatTensor(tensors[index].dtype, tensors[index].shape),
                          first_ranks[index], FormatTensor(own.dtype, own.shape), rank),
          {rank});
    }
  }
  RankLayout& added = version.layout.ranks.emplace_back(shard.rank());
  added.node = node;
  for (const int tensor : shard.per_rank_tensors) version.per_rank_tensors.insert(merged[tensor]);
  for (Piece& piece : added.pieces) piece.tensor = merged[piece.tensor];
  return absl::OkStatus();
}

absl::Status CheckCovered(const Layout& layout) {
  Holdings holdings(layout);
  PlanBudget budget(kMaxCopies);
  for (int index = 0; const TensorSpec& tensor : layout.tensors) {
    const int own = index++;
    if (ElementCount(tensor.shape) == 0) continue;
    const std::vector<Fragment> whole = {{Box::Whole(tensor.shape)}};
    FERRY_ASSIGN_OR_RETURN(const auto near, holdings.Near(own, whole, budget));
    FERRY_RETURN_IF_ERROR(Overlay(
        tensor.shape, whole, near, /*node=*/-1, budget,
        [&](const Box& cell, absl::Span<const Fragment* const>, const Holding* holding) {
          if (holding != nullptr) return absl::OkStatus();
          return MismatchError(
              absl::StrFormat("no rank has %s of %s; check the shards' offsets and the size",
                              cell.ToString(), Quote(tensor.name)),
              {});
        }));
  }
  return absl::OkStatus();
}

// A tensor is tied to an earlier one if each of its pieces shares memory with the same piece of the
// earlier tensor. The pieces cover the tensor, so the two are then equal.
std::vector<int> FindTies(const VersionLayout& version) {
  constexpr int kUnseen = -1;
  const std::vector<TensorSpec>& tensors = version.layout.tensors;
  std::vector<int> tied_to(tensors.size(), kUnseen);
  for (size_t index = 0; const RankLayout& rank : version.layout.ranks) {
    const std::vector<int64_t>& offsets = version.shards[index++]->offsets;
    absl::flat_hash_map<int64_t, const Piece*> first_at(rank.pieces.size());
    for (const Piece& piece : rank.pieces) {
      if (piece.box.numel() == 0) continue;
      const Piece& first = *first_at.try_emplace(offsets[piece.buffer], &piece).first->second;
      Piece twin = first;
      twin.tensor = piece.tensor;
      twin.buffer = piece.buffer;
      const bool same = twin == piece && first.tensor < piece.tensor &&
                        rank.buffers[first.buffer].shape == rank.buffers[piece.buffer].shape &&
                        tensors[first.tensor].dtype == tensors[piece.tensor].dtype &&
                        tensors[first.tensor].shape == tensors[piece.tensor].shape;
      int& tie = tied_to[piece.tensor];
      tie = same && (tie == kUnseen || tie == first.tensor) ? first.tensor : piece.tensor;
    }
  }
  for (int i = 0; int& tie : tied_to) {
    tie = tie == kUnseen ? i : tied_to[tie];
    ++i;
  }
  return tied_to;
}

}  // namespace

absl::StatusOr<ShardLayout> ShardLayout::Parse(std::string serialized) {
  v1::PackedLayout proto;
  if (!proto.ParseFromString(serialized) || proto.layout().ranks_size() != 1 ||
      proto.layout().ranks(0).buffers_size() != proto.offsets_bytes_size()) {
    return InvalidArgument(
        "packed_layout is malformed; serialize one with one rank, and an offset for each buffer");
  }
  ShardLayout shard = {ChecksumOfText(serialized), std::move(serialized)};
  FERRY_ASSIGN_OR_RETURN(shard.layout, FromProto(proto.layout()));
  FERRY_RETURN_IF_ERROR(CheckLayout(shard.layout));
  shard.offsets.assign(proto.offsets_bytes().begin(), proto.offsets_bytes().end());
  for (size_t i = 0; const TensorSpec& buffer : shard.rank().buffers) {
    const int64_t offset = shard.offsets[i++];
    if (offset < 0 || offset > kMaxElements || offset % SizeOf(buffer.dtype) != 0) {
      return InvalidArgument("%s is at byte %d, where no %s can be; align it to its elements",
                             Quote(buffer.name), offset, NameOf(buffer.dtype));
    }
    shard.size_bytes = std::max(shard.size_bytes, offset + buffer.bytes());
  }
  for (const int tensor : proto.per_rank_tensors()) {
    if (tensor < 0 || tensor >= std::ssize(shard.layout.tensors)) {
      return InvalidArgument("per_rank_tensors has %d, which is no tensor of the layout", tensor);
    }
    shard.per_rank_tensors.insert(tensor);
  }
  return shard;
}

int64_t VersionLayout::footprint() const {
  int64_t bytes = 0;
  for (const auto& shard : shards) bytes += 2 * shard->footprint();
  return bytes;
}

absl::StatusOr<VersionLayout> VersionLayout::Merge(
    uint64_t id, std::vector<std::shared_ptr<const ShardLayout>> shards,
    const std::vector<int>& nodes) {
  int64_t piece_count = 0;
  for (const auto& shard : shards) piece_count += std::ssize(shard->rank().pieces);
  FERRY_RETURN_IF_ERROR(CheckLayoutSize(std::ssize(shards), piece_count));
  VersionLayout version = {id, std::move(shards)};
  std::vector<int> first_ranks;
  for (const int node : nodes) FERRY_RETURN_IF_ERROR(AddRank(version, first_ranks, node));
  if (const size_t count = version.layout.tensors.size(); count > kMaxTensors) {
    return InvalidArgument("the model has %d tensors, and the limit is %d", count, kMaxTensors);
  }
  FERRY_RETURN_IF_ERROR(CheckCovered(version.layout));
  version.tied_to = FindTies(version);
  for (int i = 0; const TensorSpec& tensor : version.layout.tensors) {
    // Buffers that overlap can make a model of any size.
    const bool is_weight = !FileInTensor(tensor.name);
    if (is_weight) ++version.weight_count;
    if (is_weight && version.tied_to[i] == i) version.size_bytes += tensor.bytes();
    if (version.size_bytes > kMaxElements)
      return InvalidArgument("the model is larger than any memory");
    ++i;
  }
  return version;
}

}  // namespace ferry::server
