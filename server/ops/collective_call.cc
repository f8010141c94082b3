#include "server/ops/collective_call.h"

#include <map>

#include "absl/strings/str_cat.h"
#include "core/text.h"
#include "core/wire.h"
#include "server/ops/operands.h"

namespace ferry::server {
namespace {

// The number of elements in each rank's part.
absl::StatusOr<std::vector<int64_t>> Split(const Tensor& tensor, const Shape& splits, int size,
                                           absl::string_view side) {
  if (splits.empty()) {
    if (tensor.numel() % size == 0) return std::vector(size, tensor.numel() / size);
    return InvalidArgument("the %s is %s; its elements must divide equally among the %d ranks",
                           side, tensor.ToString(), size);
  }
  const int64_t rows = tensor.shape.empty() ? -1 : tensor.shape[0];
  int64_t rows_left = rows;
  std::vector<int64_t> counts;
  for (const int64_t split : splits) {
    if (split < 0 || split > rows_left) break;
    rows_left -= split;
    counts.push_back(rows == 0 ? 0 : tensor.numel() / rows * split);
  }
  if (std::ssize(splits) == size && std::ssize(counts) == size && rows_left == 0) return counts;
  return InvalidArgument(
      "the %s's splits are %s; give %d, none negative, that add up to the first size of %s", side,
      Printable(FormatShape(splits), 100), size, tensor.ToString());
}

std::string NameBlock(absl::string_view side, const std::vector<Block>& blocks, size_t index) {
  return blocks.size() == 1 ? absl::StrCat("the ", side)
                            : absl::StrCat("rank ", index, "'s ", side);
}

absl::Status CheckOverlap(const RankBuffers& buffers, size_t own_rank) {
  const std::vector<Block>& inputs = buffers.inputs;
  const std::vector<Block>& outputs = buffers.outputs;
  std::map<const std::byte*, size_t> outputs_by_end;
  const auto find_clash = [&](Block block) -> std::optional<size_t> {
    const auto next = outputs_by_end.upper_bound(block.begin());
    if (block.empty() || next == outputs_by_end.end()) return std::nullopt;
    if (std::greater_equal()(outputs[next->second].data(), block.end())) return std::nullopt;
    return next->second;
  };
  const auto refuse = [](const std::string& first, const std::string& second) {
    return InvalidArgument("%s overlaps %s; only this rank's own part may be both input and output",
                           first, second);
  };
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (const auto clash = find_clash(outputs[i])) {
      return refuse(NameBlock("output", outputs, *clash), NameBlock("output", outputs, i));
    }
    if (!outputs[i].empty()) outputs_by_end[outputs[i].end()] = i;
  }
  const auto is_own = [&](const auto& blocks, size_t i) {
    return blocks.size() == 1 || i == own_rank;
  };
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto clash = find_clash(inputs[i]);
    if (clash && !(is_own(inputs, i) && is_own(outputs, *clash) &&
                   inputs[i].data() == outputs[*clash].data() &&
                   inputs[i].size() == outputs[*clash].size())) {
      return refuse(NameBlock("input", inputs, i), NameBlock("output", outputs, *clash));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckRank(absl::string_view role, int rank, const RankSlot& slot) {
  const int size = slot.group->placement().size;
  if (rank >= 0 && rank < size) return absl::OkStatus();
  return InvalidArgument("%s is %d; give a rank from 0 to %d", role, rank, size - 1);
}

Operand Operand::Whole(const Tensor& tensor) { return {{tensor}, {BlockOf(tensor)}}; }

std::vector<int64_t> Operand::Counts() const {
  std::vector<int64_t> counts;
  for (const Block block : blocks) counts.push_back(std::ssize(block) / SizeOf(tensors[0].dtype));
  return counts;
}

absl::StatusOr<Tensor> CollectiveCall::Take(const v1::TensorRef& ref, absl::string_view role) {
  FERRY_ASSIGN_OR_RETURN(Tensor tensor, Resolve(*client, ref, role));
  if (device == nullptr) device = &tensor.device();
  if (device == &tensor.device()) return tensor;
  return InvalidArgument("%s is on %s, and another operand on %s; put all on one device", role,
                         tensor.device().id().ToString(), device->id().ToString());
}

absl::StatusOr<Tensor> CollectiveCall::TakeMain(const v1::TensorRef& ref, absl::string_view role) {
  FERRY_ASSIGN_OR_RETURN(Tensor tensor, Take(ref, role));
  collective.dtype = tensor.dtype;
  collective.shape = tensor.shape;
  return tensor;
}

absl::Status CollectiveCall::TakeRoot(int root) {
  collective.root = root;
  return CheckRank("the root", root, slot);
}

absl::Status CollectiveCall::TakeReduction(v1::Reduction reduction) {
  FERRY_ASSIGN_OR_RETURN(collective.reduction, FromProto(reduction));
  return CheckReduction(collective.reduction, collective.dtype);
}

absl::StatusOr<Operand> CollectiveCall::ResolveParts(const v1::Parts& parts,
                                                     absl::string_view side) {
  Operand operand;
  if (parts.list().empty()) {
    FERRY_ASSIGN_OR_RETURN(const Tensor tensor, Take(parts.tensor(), absl::StrCat("the ", side)));
    FERRY_ASSIGN_OR_RETURN(
        const std::vector<int64_t> counts,
        Split(tensor, {parts.splits().begin(), parts.splits().end()}, size(), side));
    operand.tensors = {tensor};
    for (std::byte* next = tensor.data(); const int64_t count : counts) {
      next = operand.blocks.emplace_back(next, count * SizeOf(tensor.dtype)).end();
    }
    return operand;
  }
  if (parts.has_tensor() || !parts.splits().empty()) {
    return InvalidArgument("the %s is a list; give no tensor or splits beside it", side);
  }
  if (parts.list_size() != size()) {
    return InvalidArgument("the %s list has %d tensors; give one for each of the %d ranks", side,
                           parts.list_size(), size());
  }
  for (const v1::TensorRef& ref : parts.list()) {
    const std::string role = absl::StrCat(side, " ", operand.tensors.size());
    FERRY_ASSIGN_OR_RETURN(const Tensor tensor, Take(ref, role));
    operand.tensors.push_back(tensor);
    operand.blocks.push_back(BlockOf(tensor));
    if (tensor.dtype != operand.tensors[0].dtype) {
      return InvalidArgument("%s is %s; it must be %s, like %s 0", role, tensor.ToString(),
                             NameOf(operand.tensors[0].dtype), side);
    }
  }
  return operand;
}

absl::StatusOr<Operand> CollectiveCall::TakeParts(const v1::Parts& parts, absl::string_view side) {
  FERRY_ASSIGN_OR_RETURN(Operand operand, ResolveParts(parts, side));
  const bool is_list = !parts.list().empty();
  const std::vector<int64_t> counts = operand.Counts();
  const int64_t count = ElementCount(collective.shape);
  bool uneven = false;
  for (int part = 0; part < size(); ++part) {
    const Tensor& tensor = operand.tensors[is_list ? part : 0];
    const bool same_shape = is_list ? tensor.shape == collective.shape : counts[part] == count;
    const bool may_differ = part != rank() && !collective.has_root();
    uneven |= !same_shape;
    if (tensor.dtype == collective.dtype && (same_shape || may_differ)) continue;
    const std::string main = FormatTensor(collective.dtype, collective.shape);
    const absl::string_view other_side = side == "input" ? "output" : "input";
    if (is_list) {
      return InvalidArgument("%s %d is %s; it must be %s, like the %s", side, part,
                             tensor.ToString(), main, other_side);
    }
    return InvalidArgument(
        "the %s is %s; rank %d's part of it must have the dtype and as many elements as the %s, %s",
        side, tensor.ToString(), rank(), other_side, main);
  }
  if (uneven) {
    collective.shape = {0};
    collective.send_counts = counts;
    collective.receive_counts.assign(size(), count);
    if (side == "output") std::swap(collective.send_counts, collective.receive_counts);
  }
  return operand;
}

absl::StatusOr<Operand> CollectiveCall::MakeList(
    google::protobuf::RepeatedPtrField<v1::TensorInfo>& infos) {
  Operand list;
  for (int part = 0; part < size(); ++part) {
    FERRY_ASSIGN_OR_RETURN(
        const Tensor tensor,
        client->tensors().Allocate(device->id(), collective.dtype, collective.shape));
    FERRY_ASSIGN_OR_RETURN(*infos.Add(), Hand(tensor));
    list.tensors.push_back(tensor);
    list.blocks.push_back(BlockOf(tensor));
  }
  return list;
}

absl::StatusOr<v1::TensorInfo> CollectiveCall::Hand(const Tensor& made) {
  FERRY_ASSIGN_OR_RETURN(v1::TensorInfo info, Register(*client, made));
  handed.emplace_back(info.id(), made.storage);
  return info;
}

absl::Status CollectiveCall::SetOperands(Operand input, Operand output) {
  reads = std::move(input.tensors);
  writes = std::move(output.tensors);
  buffers = {std::move(input.blocks), std::move(output.blocks)};
  return CheckOverlap(buffers, rank());
}

}  // namespace ferry::server
