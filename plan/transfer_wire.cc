#include "plan/transfer_wire.h"

#include "core/text.h"
#include "core/wire.h"

namespace ferry {
namespace {

using ProtoSpecs = google::protobuf::RepeatedPtrField<v1::TensorSpec>;

void Encode(const Index& index, ProtoShape* proto) { proto->Add(index.begin(), index.end()); }
Index Decode(const ProtoShape& proto) { return {proto.begin(), proto.end()}; }

void Encode(const Box& box, v1::Box* proto) {
  Encode(box.offset, proto->mutable_offset());
  Encode(box.shape, proto->mutable_shape());
}

Box Decode(const v1::Box& proto) { return {Decode(proto.offset()), Decode(proto.shape())}; }

void Encode(const BufferPlace& place, v1::Transfer::Place* proto) {
  proto->set_rank(place.rank);
  proto->set_buffer(place.buffer);
  proto->set_offset(place.offset);
  Encode(place.strides, proto->mutable_strides());
}

BufferPlace Decode(const v1::Transfer::Place& proto) {
  return {proto.rank(), proto.buffer(), proto.offset(), Decode(proto.strides())};
}

void Encode(const Piece& piece, v1::Piece* proto) {
  proto->set_tensor(piece.tensor);
  Encode(piece.box, proto->mutable_box());
  proto->set_transposed(piece.transposed);
  if (piece.flat) {
    proto->mutable_flat()->set_start(piece.flat->start);
    proto->mutable_flat()->set_end(piece.flat->end);
  }
  proto->set_buffer(piece.buffer);
  Encode(piece.position, proto->mutable_position());
}

Piece Decode(const v1::Piece& proto) {
  Piece piece = {proto.tensor(), Decode(proto.box()), proto.transposed(),
                 std::nullopt,   proto.buffer(),      Decode(proto.position())};
  if (proto.has_flat()) piece.flat = {proto.flat().start(), proto.flat().end()};
  return piece;
}

void Encode(const std::vector<TensorSpec>& specs, ProtoSpecs* protos) {
  for (const TensorSpec& spec : specs) {
    v1::TensorSpec& proto = *protos->Add();
    proto.set_name(spec.name);
    proto.set_dtype(ToProto(spec.dtype));
    *proto.mutable_shape() = ToProto(spec.shape);
  }
}

absl::StatusOr<std::vector<TensorSpec>> Decode(const ProtoSpecs& protos) {
  std::vector<TensorSpec> specs;
  for (const v1::TensorSpec& proto : protos) {
    const absl::StatusOr<DType> dtype = FromProto(proto.dtype());
    if (!dtype.ok()) return Annotate(dtype.status(), Quote(proto.name()));
    specs.push_back({proto.name(), *dtype, {proto.shape().begin(), proto.shape().end()}});
  }
  return specs;
}

}  // namespace

v1::Layout ToProto(const Layout& layout) {
  v1::Layout proto;
  Encode(layout.tensors, proto.mutable_tensors());
  for (const RankLayout& rank : layout.ranks) {
    v1::Layout::Rank& entry = *proto.add_ranks();
    entry.set_node(rank.node);
    Encode(rank.buffers, entry.mutable_buffers());
    for (const Piece& piece : rank.pieces) Encode(piece, entry.add_pieces());
  }
  return proto;
}

absl::StatusOr<Layout> FromProto(const v1::Layout& proto) {
  // Count entries before decoding: an empty one takes two bytes on the wire, a hundred in memory.
  constexpr int64_t kMostEntries = int64_t{1} << 21;
  int64_t entries = proto.tensors_size() + proto.ranks_size();
  for (const auto& entry : proto.ranks()) entries += entry.buffers_size() + entry.pieces_size();
  if (entries > kMostEntries) {
    return InvalidArgument(
        "it has %d tensors, ranks, buffers and pieces, and a message's limit is %d; "
        "plan in this process",
        entries, kMostEntries);
  }
  Layout layout;
  FERRY_ASSIGN_OR_RETURN(layout.tensors, Decode(proto.tensors()));
  for (const v1::Layout::Rank& entry : proto.ranks()) {
    RankLayout& rank = layout.ranks.emplace_back(entry.node());
    FERRY_ASSIGN_OR_RETURN(rank.buffers, Decode(entry.buffers()));
    rank.pieces.reserve(entry.pieces_size());
    for (const v1::Piece& piece : entry.pieces()) rank.pieces.push_back(Decode(piece));
  }
  return layout;
}

v1::PlanTransferResponse ToProto(const TransferPlan& plan) {
  v1::PlanTransferResponse proto;
  for (const auto& [node, transfers] : plan) {
    v1::PlanTransferResponse::NodePlan& share = *proto.add_nodes();
    share.set_node(node);
    for (const Transfer& transfer : transfers) {
      v1::Transfer& entry = *share.add_transfers();
      entry.set_tensor(transfer.tensor);
      Encode(transfer.box, entry.mutable_box());
      Encode(transfer.from, entry.mutable_source());
      for (const BufferPlace& to : transfer.to) Encode(to, entry.add_destinations());
    }
  }
  return proto;
}

TransferPlan FromProto(const v1::PlanTransferResponse& proto) {
  TransferPlan plan;
  for (const v1::PlanTransferResponse::NodePlan& share : proto.nodes()) {
    NodePlan& node = plan.emplace_back(share.node());
    for (const v1::Transfer& entry : share.transfers()) {
      Transfer& transfer =
          node.transfers.emplace_back(entry.tensor(), Decode(entry.box()), Decode(entry.source()));
      for (const auto& to : entry.destinations()) transfer.to.push_back(Decode(to));
    }
  }
  return plan;
}

}  // namespace ferry
