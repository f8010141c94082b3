#include "server/weights/spec/source_plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "plan/holdings.h"

namespace ferry::server {
namespace {

// A part of a tensor that another copy on this node has.
struct Offered {
  int sibling;
  Fragment fragment;
  const ResolvedSpec::Buffer* buffer;
};

std::map<int, std::vector<Offered>> OfferedByTensor(
    const std::vector<const ResolvedSpec*>& siblings) {
  std::map<int, std::vector<Offered>> offered;
  std::vector<Fragment> fragments;
  for (int index = 0; const ResolvedSpec* sibling : siblings) {
    const RankLayout& rank = sibling->layout.ranks[0];
    for (const Piece& piece : rank.pieces) {
      const ResolvedSpec::Buffer& buffer = sibling->buffers[piece.buffer];
      if (buffer.block > 0) continue;
      AddFragments(piece, rank, 0, fragments);
      for (Fragment& fragment : std::exchange(fragments, {})) {
        offered[piece.tensor].push_back({index, std::move(fragment), &buffer});
      }
    }
    ++index;
  }
  return offered;
}

// A resolved spec's quantized buffers, by their first tensors.
struct Quantized {
  bool IsLike(const Quantized& other) const {
    return buffer->IsEncodedLike(*other.buffer) && *shape == *other.shape && pieces == other.pieces;
  }

  int spec_index = 0;
  const ResolvedSpec::Buffer* buffer = nullptr;
  const Shape* shape = nullptr;
  std::vector<Piece> pieces;  // With no buffer.
};

void AddQuantized(const ResolvedSpec& resolved, int index, std::multimap<int, Quantized>& all) {
  const RankLayout& rank = resolved.layout.ranks[0];
  std::map<int, Quantized> own;
  for (Piece piece : rank.pieces) {
    const int buffer = std::exchange(piece.buffer, 0);
    if (resolved.buffers[buffer].block == 0) continue;
    own.try_emplace(buffer,
                    Quantized{index, &resolved.buffers[buffer], &rank.buffers[buffer].shape})
        .first->second.pieces.push_back(std::move(piece));
  }
  for (auto& [buffer, quantized] : own) {
    const int tensor = quantized.pieces[0].tensor;
    all.emplace(tensor, std::move(quantized));
  }
}

// Cuts `box` down to its overlap with `other`, and adds the parts that come off to `rest`.
void CutTo(const Box& other, Box& box, std::vector<Box>& rest) {
  for (int axis = 0; axis < box.axis_count(); ++axis) {
    const int64_t size = box.shape[axis];
    const int64_t start = std::max<int64_t>(other.offset[axis] - box.offset[axis], 0);
    const int64_t end = std::min(other.end(axis) - box.offset[axis], size);
    if (start > 0) rest.emplace_back(box).Narrow(axis, {0, start});
    if (end < size) rest.emplace_back(box).Narrow(axis, {end, size});
    box.Narrow(axis, {start, end});
  }
}

// Marks the large tiles that are dense at the reader, and moves them to the back, so that they do
// not keep the small ones from sharing parcels.
void ChooseInPlace(SourcePlan& source_plan) {
  constexpr int64_t kSmallestInPlace = 64 * kKiB;  // Below this, a message costs more than a copy.
  std::vector<Tile>& tiles = source_plan.read_request.tiles;
  std::vector<std::pair<Tile, TileDestination>> both;
  for (size_t i = 0; Tile & tile : tiles) {
    const TileDestination& destination = source_plan.destinations[i++];
    tile.is_in_place = tile.sent_bytes() >= kSmallestInPlace && tile.sent_bytes() % 2 == 0 &&
                       destination.dtype == tile.sent &&
                       destination.to.IsDense(tile.shape, SizeOf(tile.sent));
    both.emplace_back(tile, destination);
  }
  std::ranges::stable_partition(both, [](const auto& one) { return !one.first.is_in_place; });
  for (size_t i = 0; i < both.size(); ++i)
    std::tie(tiles[i], source_plan.destinations[i]) = both[i];
}

class Router {
 public:
  Router(const CopyPlan& plan, const std::vector<const ResolvedSpec*>& siblings,
         int64_t parcel_bytes)
      : plan_(plan), offered_(OfferedByTensor(siblings)), parcel_bytes_(parcel_bytes) {}

  // Scales depend on the whole buffer, so FP8 is reused only from a buffer with the same contents.
  absl::Status AddQuantizedTwins(const std::vector<const ResolvedSpec*>& siblings) {
    std::multimap<int, Quantized> own;
    std::multimap<int, Quantized> theirs;
    AddQuantized(plan_.resolved, 0, own);
    for (int i = 0; const ResolvedSpec* sibling : siblings) AddQuantized(*sibling, i++, theirs);
    for (const auto& [tensor, wanted] : own) {
      const auto [first, last] = theirs.equal_range(tensor);
      const auto twin = std::find_if(first, last, [&wanted = wanted](const auto& entry) {
        return entry.second.IsLike(wanted);
      });
      if (twin == last) continue;
      const ResolvedSpec::Buffer& from = *twin->second.buffer;
      const ResolvedSpec::Buffer& to = *wanted.buffer;
      FERRY_RETURN_IF_ERROR(
          AddBytes(twin->second.spec_index, from.offset, to.offset, ElementCount(*wanted.shape)));
      FERRY_RETURN_IF_ERROR(AddBytes(twin->second.spec_index, from.scales_offset, to.scales_offset,
                                     to.scale_count * SizeOf(DType::kFloat32)));
      filled_.insert(&to);
    }
    return absl::OkStatus();
  }

  absl::Status Add(const Transfer& transfer, const BufferPlace& place) {
    if (filled_.contains(&plan_.resolved.buffers[place.buffer])) return absl::OkStatus();
    const Layout& layout = plan_.version->layout;
    const int rank = transfer.from.rank;
    const int node = layout.ranks[rank].node;
    const DType stored = layout.tensors[transfer.tensor].dtype;
    const ResolvedSpec::Buffer& buffer = plan_.resolved.buffers[place.buffer];
    const Fragment from = {transfer.box, transfer.from};
    const Fragment to = {transfer.box, place};
    const auto add = [&](int source_node, const Box& box, const BoxSource& source) {
      const Shape& shape = plan_.resolved.layout.ranks[0].buffers[place.buffer].shape;
      return CutIntoTiles(box.shape, source, {to.At(box), buffer, shape}, parcel_bytes_,
                          [&](const Tile& tile, const TileDestination& destination) {
                            return Append(source_node, tile, destination);
                          });
    };

    for (std::vector<Box> boxes = {transfer.box}; !boxes.empty();) {
      Box box = std::move(boxes.back());
      boxes.pop_back();
      const Offered* near =
          node == plan_.node ? nullptr : FindNear(transfer.tensor, box, stored, buffer.dtype);
      if (near == nullptr) {
        const int64_t offset = plan_.version->shards[rank]->offsets[transfer.from.buffer];
        FERRY_RETURN_IF_ERROR(add(node, box, {rank, offset, from.At(box), stored}));
        continue;
      }
      CutTo(near->fragment.box, box, boxes);
      FERRY_RETURN_IF_ERROR(
          add(SourcePlan::kSiblings, box,
              {near->sibling, near->buffer->offset, near->fragment.At(box), near->buffer->dtype}));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<SourcePlan>> Finish() && {
    for (SourcePlan& source_plan : source_plans_) {
      const bool is_remote =
          source_plan.node != SourcePlan::kSiblings && source_plan.node != plan_.node;
      if (is_remote) ChooseInPlace(source_plan);
      FERRY_ASSIGN_OR_RETURN(
          source_plan.read_request,
          ReadRequest::Make(std::move(source_plan.read_request.tiles), parcel_bytes_));
      if (is_remote) source_plan.serialized_request = source_plan.read_request.Serialize();
    }
    return std::move(source_plans_);
  }

 private:
  absl::Status AddBytes(int sibling, int64_t from, int64_t to, int64_t size) {
    for (int64_t done = 0; done < size; done += parcel_bytes_) {
      const Tile tile = {sibling, {from + done, 0, 1}, {1, std::min(parcel_bytes_, size - done)}};
      FERRY_RETURN_IF_ERROR(Append(SourcePlan::kSiblings, tile, {{to + done, 0, 1}}));
    }
    return absl::OkStatus();
  }

  // A copy that has been cast serves only those who want the same cast.
  const Offered* FindNear(int tensor, const Box& box, DType stored, DType wanted) const {
    const auto found = offered_.find(tensor);
    if (found == offered_.end()) return nullptr;
    for (const Offered& offered : found->second) {
      const DType dtype = offered.buffer->dtype;
      if ((dtype == stored || dtype == wanted) && offered.fragment.box.Overlaps(box)) {
        return &offered;
      }
    }
    return nullptr;
  }

  absl::Status Append(int node, const Tile& tile, const TileDestination& destination) {
    FERRY_RETURN_IF_ERROR(budget_.AddCopies(1));
    const int64_t scale_count = tile.block > 0 ? tile.blocks().numel() : 0;
    size_t& open = open_plans_.try_emplace(node, source_plans_.size()).first->second;
    if (open == source_plans_.size() ||
        std::ssize(source_plans_[open].destinations) == kMaxRequestTiles ||
        source_plans_[open].read_request.scale_count + scale_count > kMaxRequestScales) {
      open = source_plans_.size();
      source_plans_.push_back({node});
    }
    source_plans_[open].read_request.tiles.push_back(tile);
    source_plans_[open].read_request.scale_count += scale_count;
    source_plans_[open].destinations.push_back(destination);
    return absl::OkStatus();
  }

  const CopyPlan& plan_;
  const std::map<int, std::vector<Offered>> offered_;
  const int64_t parcel_bytes_;
  PlanBudget budget_{kMaxCopies};
  std::set<const ResolvedSpec::Buffer*> filled_;
  std::vector<SourcePlan> source_plans_;
  std::map<int, size_t> open_plans_;  // By node.
};

}  // namespace

int64_t CopyPlan::footprint() const {
  return 2 * std::ssize(transfers) * int64_t{sizeof(Transfer)};
}

absl::StatusOr<CopyPlan> CopyPlan::Make(std::shared_ptr<const VersionLayout> version,
                                        ResolvedSpec resolved, int node) {
  CopyPlan plan = {std::move(version), node, std::move(resolved)};
  Layout wanted = {plan.version->layout.tensors, plan.resolved.layout.ranks};
  wanted.ranks[0].node = node;
  FERRY_ASSIGN_OR_RETURN(TransferPlan planned, PlanTransfer(plan.version->layout, wanted));
  plan.transfers = std::move(planned[0].transfers);
  std::set<int> nodes;
  for (const Transfer& transfer : plan.transfers) {
    nodes.insert(plan.version->layout.ranks[transfer.from.rank].node);
  }
  plan.source_nodes.assign(nodes.begin(), nodes.end());
  return plan;
}

absl::StatusOr<std::vector<SourcePlan>> PlanSources(
    const CopyPlan& plan, const std::vector<const ResolvedSpec*>& siblings, int64_t parcel_bytes) {
  Router router(plan, siblings, parcel_bytes);
  FERRY_RETURN_IF_ERROR(router.AddQuantizedTwins(siblings));
  for (const Transfer& transfer : plan.transfers) {
    for (const BufferPlace& place : transfer.to) FERRY_RETURN_IF_ERROR(router.Add(transfer, place));
  }
  return std::move(router).Finish();
}

absl::StatusOr<DirectRead> PlanDirectRead(const CopyPlan& plan) {
  const std::vector<ResolvedSpec::Buffer>& buffers = plan.resolved.buffers;
  if (plan.source_nodes != std::vector{plan.node} ||
      std::ranges::any_of(buffers, &ResolvedSpec::Buffer::block)) {
    return DirectRead();
  }
  FERRY_ASSIGN_OR_RETURN(const auto source_plans, PlanSources(plan, {}, kMaxParcelBytes));
  DirectRead read;
  ReadPlan read_plan;
  std::map<int, int> index_of_rank;
  for (const SourcePlan& source_plan : source_plans) {
    for (size_t i = 0; Tile tile : source_plan.read_request.tiles) {
      const auto [index, is_new] = index_of_rank.try_emplace(tile.source, read.ranks.size());
      if (is_new) read.ranks.push_back(tile.source);
      tile.source = index->second;
      tile.sent = source_plan.destinations[i].dtype;
      read_plan.steps.push_back({tile, source_plan.destinations[i++].to});
    }
  }
  std::ranges::sort(read_plan.steps, {}, [](const ReadPlan::Step& step) { return step.to.offset; });
  for (const ResolvedSpec::Buffer& buffer : buffers) {
    if (buffer.has_padding) read_plan.padded_offsets.push_back(buffer.offset);
  }
  read.serialized_plan = read_plan.Serialize();
  // The plan must fit in one response together with the list of buffers.
  const size_t message_bytes = read.serialized_plan.size() + plan.resolved.contents.size();
  return message_bytes < kMaxMessageBytes / 2 ? std::move(read) : DirectRead();
}

}  // namespace ferry::server
