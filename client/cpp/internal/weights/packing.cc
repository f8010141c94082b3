#include "client/cpp/internal/weights/packing.h"

#include <set>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/internal/weights/placeholders.h"
#include "client/cpp/internal/weights/state_dict.h"
#include "core/rounding.h"
#include "core/text.h"
#include "core/version_files.h"
#include "core/weight_names.h"
#include "plan/transfer_wire.h"

namespace ferry::internal {
namespace {

absl::StatusOr<Description> Describe(const StateDict& state, const std::vector<int>& ties,
                                     const PublishOptions& options) {
  std::vector<int> all;
  const RankLayout* const rank = options.layout ? &options.layout->ranks[options.rank] : nullptr;
  const auto is_buffer = [&](const std::string& name) {
    return std::ranges::count(rank->buffers, name, &TensorSpec::name) > 0;
  };
  for (int entry = 0; entry < std::ssize(state); ++entry) {
    const std::string& name = state[entry].name;
    if (rank == nullptr || !IsFrameworkState(name) || is_buffer(name)) all.push_back(entry);
  }
  FERRY_RETURN_IF_ERROR(CheckNoPlaceholders("the state dict", state, all, rank));
  if (options.layout == nullptr) return DescribeShards(state, all);
  FERRY_ASSIGN_OR_RETURN(Description description,
                         DescribeBuffers(state, all, ties, *options.layout, options.rank));
  const std::vector<TensorSpec>& needed = rank->buffers;
  const std::vector<TensorSpec>& given = description.layout.ranks[0].buffers;
  const auto lacking =
      std::ranges::mismatch(needed, given, {}, &TensorSpec::name, &TensorSpec::name);
  if (lacking.in1 == needed.end()) return description;
  return InvalidArgument("the state dict lacks %s, which rank %d of the layout has; check both",
                         Quote(lacking.in1->name), options.rank);
}

// Sets the dtypes that the options give the buffers, and so their tensors.
void ChooseDTypes(const StateDict& state, const PublishOptions& options, Description& description) {
  if (!options.dtype && options.dtypes.empty()) return;
  std::vector<TensorSpec>& tensors = description.layout.tensors;
  RankLayout& rank = description.layout.ranks[0];
  absl::flat_hash_set<absl::string_view> codes;
  for (const TensorSpec& tensor : tensors) {
    if (MayBeCodes(tensor.dtype)) codes.insert(tensor.name);
  }
  const auto is_codes = [&](absl::string_view name) { return codes.contains(name); };
  std::vector<bool> has_vector(rank.buffers.size());
  std::vector<bool> has_scales(rank.buffers.size());
  for (const Piece& piece : rank.pieces) {
    if (tensors[piece.tensor].shape.size() < 2) has_vector[piece.buffer] = true;
    if (IsScales(tensors[piece.tensor].name, is_codes)) has_scales[piece.buffer] = true;
  }
  for (size_t i = 0; i < rank.buffers.size(); ++i) {
    DType& dtype = rank.buffers[i].dtype;
    if (has_scales[i] || (!IsModelFloat(dtype) && dtype != DType::kFloat64)) continue;
    const std::string& name = state[description.entries[i]].name;
    dtype = ChooseCast(options.dtypes, options.dtype, name, !has_vector[i]).value_or(dtype);
  }
  for (const Piece& piece : rank.pieces) {
    tensors[piece.tensor].dtype = rank.buffers[piece.buffer].dtype;
  }
}

std::set<int> PerRankTensors(const StateDict& state, const PublishOptions& options,
                             const Description& description) {
  std::set<int> tensors;
  for (const Piece& piece : description.layout.ranks[0].pieces) {
    const std::string& name = state[description.entries[piece.buffer]].name;
    if (MatchesAny(options.per_rank, name)) tensors.insert(piece.tensor);
  }
  return tensors;
}

absl::Status CheckFiles(const SmallFiles& files) {
  int64_t total = 0;
  for (const auto& [name, bytes] : files) {
    FERRY_RETURN_IF_ERROR(CheckFileName(name));
    const auto within = files.lower_bound(name + "/");
    if (within != files.end() && within->first.starts_with(name + "/")) {
      return InvalidArgument("%s is both a file and a folder; rename one", Quote(name));
    }
    total += std::ssize(bytes);
  }
  return CheckFileSizes(std::ssize(files), total);
}

}  // namespace

absl::Status CheckPackingOptions(const PublishOptions& options) {
  FERRY_RETURN_IF_ERROR(CheckCasts(options.dtypes, options.dtype, "and have readers quantize"));
  FERRY_RETURN_IF_ERROR(CheckPatternCount("per_rank", std::ssize(options.per_rank)));
  FERRY_RETURN_IF_ERROR(CheckFiles(options.files));
  if (options.layout == nullptr) return absl::OkStatus();
  if (options.size != std::ssize(options.layout->ranks)) {
    return InvalidArgument("the size is %d, and the layout has %d ranks; give the same",
                           options.size, options.layout->ranks.size());
  }
  return CheckRankOf(*options.layout, options.rank);
}

absl::StatusOr<Packing> Packing::Of(const StateDict& state, const std::vector<int>& ties,
                                    const PublishOptions& options) {
  constexpr int64_t kAlignment = 64;
  FERRY_ASSIGN_OR_RETURN(Description description, Describe(state, ties, options));
  ChooseDTypes(state, options, description);
  Layout& layout = description.layout;
  FERRY_RETURN_IF_ERROR(CheckLayout(layout));
  for (const TensorSpec& tensor : layout.tensors) {
    if (!FileInTensor(tensor.name)) continue;
    return InvalidArgument("the name %s is reserved; give it in `files`", Quote(tensor.name));
  }

  Packing packing;
  v1::PackedLayout proto;
  absl::flat_hash_map<std::pair<int, DType>, int64_t> offsets;  // By first tied entry.
  for (size_t i = 0; const TensorSpec& buffer : layout.ranks[0].buffers) {
    const int entry = description.entries[i++];
    const auto [offset, is_new] =
        offsets.try_emplace({ties[entry], buffer.dtype}, packing.size_bytes);
    proto.add_offsets_bytes(offset->second);
    if (!is_new) continue;
    packing.slots.push_back({entry, packing.size_bytes, buffer.dtype});
    packing.size_bytes += RoundUp(buffer.bytes(), kAlignment);
    FERRY_RETURN_IF_ERROR(CheckShape({packing.size_bytes}));
  }
  // One rank of several may have nothing: a pipeline stage, or the end of an uneven cut.
  if (packing.size_bytes == 0 && options.size == 1) {
    return InvalidArgument(
        "the state dict is empty, or all its tensors are; give the model's weights, as from "
        "state_dict()");
  }
  for (const int tensor : PerRankTensors(state, options, description)) {
    proto.add_per_rank_tensors(tensor);
  }
  int next_entry = static_cast<int>(state.size());
  for (const auto& [name, bytes] : options.files) {
    const TensorSpec file = {TensorOfFile(name), DType::kUInt8, {std::ssize(bytes)}};
    RankLayout& rank = layout.ranks[0];
    rank.pieces.push_back({.tensor = static_cast<int>(layout.tensors.size()),
                           .box = Box::Whole(file.shape),
                           .buffer = static_cast<int>(rank.buffers.size()),
                           .position = {0}});
    layout.tensors.push_back(rank.buffers.emplace_back(file));
    proto.add_offsets_bytes(packing.size_bytes);
    packing.slots.push_back({next_entry++, packing.size_bytes, file.dtype});
    packing.size_bytes += RoundUp(file.bytes(), kAlignment);
  }
  *proto.mutable_layout() = ToProto(layout);
  packing.packed_layout = proto.SerializeAsString();
  FERRY_RETURN_IF_ERROR(CheckFitsInMessage(packing.packed_layout.size()));
  return packing;
}

std::string Packing::KeyOf(const StateDict& state, const std::vector<int>& ties,
                           const PublishOptions& options) {
  std::string key = internal::KeyOf(state, ties, options.layout, options.rank);
  AppendToKey(key, options.dtypes, options.dtype);
  AppendToKey(key, options.per_rank);
  key += options.size == 1 ? "alone" : "";
  for (const auto& [name, bytes] : options.files) {
    absl::StrAppend(&key, "/", name.size(), " ", name, bytes.size());
  }
  return key;
}

}  // namespace ferry::internal
