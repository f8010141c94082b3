#include "client/cpp/internal/weights/state_dict.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "core/limits.h"
#include "core/text.h"
#include "core/weight_names.h"
#include "plan/transfer_wire.h"

namespace ferry::internal {
namespace {

bool IsSameMemory(const Operand& a, const Operand& b) {
  const auto* first = std::get_if<Array>(&a);
  const auto* second = std::get_if<Array>(&b);
  if (first == nullptr || second == nullptr) return a.index() == b.index();
  return first->strides == second->strides && first->gpu == second->gpu;
}

template <typename T>
void AppendBytes(std::string& key, absl::Span<const T> values) {
  const size_t count = values.size();
  key.append(reinterpret_cast<const char*>(&count), sizeof(count));
  key.append(reinterpret_cast<const char*>(values.data()), count * sizeof(T));
}

void AppendRank(std::string& key, const Layout& layout, const RankLayout& rank) {
  AppendBytes<size_t>(key, {layout.tensors.size(), rank.buffers.size(), rank.pieces.size()});
  for (const std::vector<TensorSpec>* specs : {&layout.tensors, &rank.buffers}) {
    for (const TensorSpec& spec : *specs) {
      AppendBytes<char>(key, spec.name);
      AppendBytes<int64_t>(key, spec.shape);
      key.push_back(static_cast<char>(spec.dtype));
    }
  }
  for (const Piece& piece : rank.pieces) {
    const Interval flat = piece.flat.value_or(Interval{-1, -1});
    AppendBytes<int64_t>(
        key, {piece.tensor, piece.buffer, piece.transposed ? 1 : 0, flat.start, flat.end});
    for (const Index* index : {&piece.box.offset, &piece.box.shape, &piece.position}) {
      AppendBytes<int64_t>(key, *index);
    }
  }
}

// Adds one piece for each combination of the weight's stripes.
absl::Status AddPieces(const Weight& weight, Piece whole, std::vector<Piece>& pieces) {
  std::vector<Piece> made = {std::move(whole)};
  for (const auto& [axis, stripes] : weight.stripes) {
    if (axis < 0 || axis >= made[0].box.axis_count()) {
      return InvalidArgument("it has stripes on axis %d, which it lacks", axis);
    }
    const int64_t size = made[0].box.shape[axis];
    const std::vector<Piece> unstriped = std::exchange(made, {});
    int64_t position = 0;
    for (const auto [start, end] : stripes) {
      if (start < 0 || end < start || end - start > size - position) break;
      for (Piece piece : unstriped) {
        piece.box.offset[axis] = start;
        piece.box.shape[axis] = end - start;
        piece.position[axis] = position;
        made.push_back(std::move(piece));
      }
      position += end - start;
    }
    if (position != size || made.size() != unstriped.size() * stripes.size() || made.empty()) {
      return InvalidArgument("its stripes on axis %d do not add up to its size of %d", axis, size);
    }
  }
  pieces.insert(pieces.end(), made.begin(), made.end());
  return absl::OkStatus();
}

// `shard_tensors` has the global tensors of the earlier entries that are shards.
absl::Status AddShard(const Weight& weight, Layout& layout,
                      absl::flat_hash_map<absl::string_view, int>& shard_tensors) {
  TensorSpec own = {weight.name, DTypeOf(weight.tensor), ShapeOf(weight.tensor)};
  FERRY_RETURN_IF_ERROR(CheckShape(own.shape));
  const std::optional<Shard> given = ShardOf(weight);
  const Shard shard = given.value_or(Shard{own.shape, Shape(own.shape.size())});
  FERRY_RETURN_IF_ERROR(CheckShard(shard, own.shape));
  RankLayout& rank = layout.ranks[0];
  Piece piece = {.tensor = static_cast<int>(layout.tensors.size()),
                 .box = Box::Whole(own.shape),
                 .buffer = static_cast<int>(rank.buffers.size())};
  piece.position = std::exchange(piece.box.offset, {shard.offset.begin(), shard.offset.end()});
  if (given) piece.tensor = shard_tensors.try_emplace(weight.name, piece.tensor).first->second;
  TensorSpec tensor = {own.name, own.dtype, shard.global_shape};
  if (piece.tensor == std::ssize(layout.tensors)) {
    layout.tensors.push_back(std::move(tensor));
  } else if (const TensorSpec& first = layout.tensors[piece.tensor]; first != tensor) {
    return InvalidArgument("its shards are of both %s and %s; give shards of one tensor",
                           FormatTensor(first.dtype, first.shape),
                           FormatTensor(tensor.dtype, tensor.shape));
  } else {
    absl::StrAppend(&own.name, "#", piece.buffer);
  }
  rank.buffers.push_back(std::move(own));
  return AddPieces(weight, std::move(piece), rank.pieces);
}

absl::Status NoBufferError(const StateDict& state, int entry, const RankLayout& all, int rank) {
  const std::string& name = state[entry].name;
  const bool is_scales = IsScales(name, [&](absl::string_view weight) {
    const auto found = std::ranges::find(state, weight, &Weight::name);
    return found != state.end() && MayBeCodes(DTypeOf(found->tensor));
  });
  return InvalidArgument("rank %d of the layout has no buffer %s%s", rank, Quote(name),
                         is_scales
                             ? "; give quantized weights and their scales as Shards, with no layout"
                             : MentionNearest(name, all.buffers) + "; check both, or leave it out");
}

}  // namespace

DType DTypeOf(const Operand& operand) {
  const auto* array = std::get_if<Array>(&operand);
  return array != nullptr ? array->dtype : std::get<Tensor>(operand).dtype();
}

Shape ShapeOf(const Operand& operand) {
  const auto* array = std::get_if<Array>(&operand);
  return array != nullptr ? array->shape : std::get<Tensor>(operand).shape();
}

int64_t CountOf(const Operand& operand) {
  return std::visit([](const auto& tensor) { return tensor.numel(); }, operand);
}

std::optional<Shard> ShardOf(const Weight& weight) {
  const auto* tensor = std::get_if<Tensor>(&weight.tensor);
  return weight.shard || tensor == nullptr ? weight.shard : tensor->shard();
}

absl::Status CheckRankOf(const Layout& layout, int rank) {
  if (rank >= 0 && rank < std::ssize(layout.ranks)) return absl::OkStatus();
  return InvalidArgument("the rank is %d, and the layout has %d; count them from 0", rank,
                         layout.ranks.size());
}

absl::Status CheckFitsInMessage(size_t bytes) {
  constexpr int64_t kMost = kMaxMessageBytes - kMiB;
  if (bytes <= kMost) return absl::OkStatus();
  return InvalidArgument(
      "the names and shapes take %s, and the limit is %s; stack small tensors, or split the model",
      FormatSize(static_cast<int64_t>(bytes)), FormatSize(kMost));
}

std::vector<int> FindTies(const StateDict& state) {
  std::vector<int> ties;
  absl::flat_hash_map<std::pair<const void*, int64_t>, int> first_at(state.size());
  for (const Weight& weight : state) {
    const int own = static_cast<int>(ties.size());
    const auto* array = std::get_if<Array>(&weight.tensor);
    const auto start = array != nullptr ? std::pair<const void*, int64_t>(array->data, 0)
                                        : std::get<Tensor>(weight.tensor).identity();
    const int first = first_at.try_emplace(start, own).first->second;
    const Weight& other = state[first];
    const bool is_tied = first != own && IsSameMemory(other.tensor, weight.tensor) &&
                         DTypeOf(other.tensor) == DTypeOf(weight.tensor) &&
                         ShapeOf(other.tensor) == ShapeOf(weight.tensor) &&
                         CountOf(weight.tensor) > 0;
    ties.push_back(is_tied ? first : own);
  }
  return ties;
}

std::string KeyOf(const StateDict& state, const std::vector<int>& ties, const Layout* layout,
                  int rank) {
  std::string key;
  AppendBytes<int>(key, {layout == nullptr ? -1 : rank, static_cast<int>(state.size())});
  if (layout != nullptr) AppendRank(key, *layout, layout->ranks[rank]);
  AppendBytes<int>(key, ties);
  for (const Weight& weight : state) {
    AppendBytes<char>(key, weight.name);
    const auto* array = std::get_if<Array>(&weight.tensor);
    const std::optional<Shard> own = array != nullptr ? std::nullopt : ShardOf(weight);
    const std::optional<Shard>& shard = array != nullptr ? weight.shard : own;
    AppendBytes<int>(key, {static_cast<int>(DTypeOf(weight.tensor)), shard ? 1 : 0,
                           static_cast<int>(weight.stripes.size())});
    array != nullptr ? AppendBytes<int64_t>(key, array->shape)
                     : AppendBytes<int64_t>(key, ShapeOf(weight.tensor));
    if (shard) AppendBytes<int64_t>(key, shard->global_shape);
    if (shard) AppendBytes<int64_t>(key, shard->offset);
    for (const auto& [axis, stripes] : weight.stripes) {
      AppendBytes<int>(key, {axis});
      AppendBytes<Interval>(key, stripes);
    }
  }
  return key;
}

void AppendToKey(std::string& key, const std::vector<std::string>& names) {
  AppendBytes<size_t>(key, {names.size()});
  for (const std::string& name : names) AppendBytes<char>(key, name);
}

void AppendToKey(std::string& key, const std::vector<DTypeChoice>& choices,
                 std::optional<DType> fallback) {
  AppendBytes<size_t>(key, {choices.size()});
  AppendBytes<char>(key, fallback ? NameOf(*fallback) : "");
  for (const auto& [pattern, dtype] : choices) {
    AppendBytes<char>(key, pattern);
    AppendBytes<char>(key, dtype ? NameOf(*dtype) : "");
  }
}

absl::StatusOr<Description> DescribeShards(const StateDict& state, const std::vector<int>& entries,
                                           Description description) {
  absl::flat_hash_map<absl::string_view, int> shard_tensors;
  for (const int entry : entries) {
    const absl::Status added = AddShard(state[entry], description.layout, shard_tensors);
    if (!added.ok()) return Annotate(added, Quote(state[entry].name));
    description.entries.push_back(entry);
  }
  FERRY_RETURN_IF_ERROR(CheckLayout(description.layout));
  return description;
}

absl::StatusOr<Description> DescribeBuffers(const StateDict& state, const std::vector<int>& entries,
                                            const std::vector<int>& ties, const Layout& preset,
                                            int rank) {
  const RankLayout& all = preset.ranks[rank];
  absl::flat_hash_map<absl::string_view, int> unmatched;
  for (const int entry : entries) {
    if (unmatched.emplace(state[entry].name, entry).second) continue;
    return InvalidArgument("two tensors are called %s; rename one", Quote(state[entry].name));
  }
  Description description = {{.ranks = {{}}}};
  RankLayout& own = description.layout.ranks[0];
  absl::flat_hash_map<int, int> buffers;  // From the preset's numbers to ours.
  std::set<int> matched_ties;
  for (int index = 0; index < std::ssize(all.buffers); ++index) {
    const TensorSpec& buffer = all.buffers[index];
    const auto match = unmatched.extract(buffer.name);
    if (!match) continue;
    const Operand& tensor = state[match.mapped()].tensor;
    // PyTorch gives an empty shard any shape.
    const bool are_empty = CountOf(tensor) == 0 && std::ranges::count(buffer.shape, 0) > 0;
    if (ShapeOf(tensor) != buffer.shape && !are_empty) {
      return InvalidArgument("%s has the shape %s, where rank %d of the layout has %s; check both",
                             Quote(buffer.name), FormatShape(ShapeOf(tensor)), rank,
                             FormatShape(buffer.shape));
    }
    buffers[index] = static_cast<int>(own.buffers.size());
    own.buffers.push_back({buffer.name, DTypeOf(tensor), buffer.shape});
    description.entries.push_back(match.mapped());
    matched_ties.insert(ties[match.mapped()]);
  }
  for (const int entry : entries) {
    if (!unmatched.contains(state[entry].name) || matched_ties.contains(ties[entry])) continue;
    if (CountOf(state[entry].tensor) > 0) return NoBufferError(state, entry, all, rank);
  }

  absl::flat_hash_map<int, int> tensors;
  for (Piece piece : all.pieces) {
    if (!buffers.contains(piece.buffer)) continue;
    if (piece.tensor < 0 || piece.tensor >= std::ssize(preset.tensors)) return CheckLayout(preset);
    piece.buffer = buffers[piece.buffer];
    const auto [tensor, is_new] = tensors.try_emplace(piece.tensor, tensors.size());
    if (is_new) {
      description.layout.tensors.emplace_back(preset.tensors[piece.tensor]).dtype =
          own.buffers[piece.buffer].dtype;
    }
    piece.tensor = tensor->second;
    own.pieces.push_back(std::move(piece));
  }
  return description;
}

absl::StatusOr<Contents> Contents::Parse(const std::string& packed_layout, int64_t size_bytes) {
  const absl::Status malformed = absl::DataLossError("the daemon sent a malformed layout");
  v1::PackedLayout proto;
  if (!proto.ParseFromString(packed_layout) || proto.layout().ranks_size() != 1) return malformed;
  FERRY_ASSIGN_OR_RETURN(Layout layout, FromProto(proto.layout()));
  Contents contents = {std::move(layout.ranks[0].buffers),
                       {proto.offsets_bytes().begin(), proto.offsets_bytes().end()}};
  if (contents.offsets.size() != contents.buffers.size()) return malformed;
  for (int i = 0; const TensorSpec& buffer : contents.buffers) {
    const int64_t offset = contents.offsets[i];
    if (!CheckShape(buffer.shape).ok() || offset < 0 || offset > size_bytes - buffer.bytes()) {
      return malformed;
    }
    contents.index_of_name[buffer.name] = i++;
  }
  return contents;
}

}  // namespace ferry::internal
