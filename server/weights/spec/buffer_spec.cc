#include "server/weights/spec/buffer_spec.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "core/name_patterns.h"
#include "core/text.h"
#include "core/version_files.h"
#include "core/weight_names.h"
#include "plan/transfer_wire.h"
#include "server/weights/spec/expert_names.h"
#include "server/weights/spec/whole_model.h"

namespace ferry::server {
namespace {

using Names = absl::flat_hash_set<absl::string_view>;

bool IsScalesOfOne(absl::string_view name, const Names& names) {
  return !NameScaledBy(name).empty() && names.contains(NameScaledBy(name));
}

absl::StatusOr<std::vector<BufferSpec>> WholeTensors(const v1::Want& want,
                                                     const VersionLayout& version) {
  std::vector<int> tensors;
  const Names names(want.names().begin(), want.names().end());
  for (const std::string& name : want.names()) {
    if (const std::optional<int> tensor = FindTensor(name, version)) {
      tensors.push_back(*tensor);
    } else if (!IsScalesOfOne(name, names)) {
      return LacksError(name, version);
    }
  }
  std::ranges::sort(tensors);
  tensors.erase(std::unique(tensors.begin(), tensors.end()), tensors.end());
  for (int i = 0; names.empty() && i < std::ssize(version.layout.tensors); ++i) {
    const std::string& name = version.layout.tensors[i].name;
    if (!FileInTensor(name) && !MatchesAny(want.ignore(), name)) tensors.push_back(i);
  }
  if (tensors.empty() && !want.ignore().empty()) {
    return InvalidArgument("ignore leaves out every tensor; give narrower patterns");
  }
  std::vector<BufferSpec> wanted;
  wanted.reserve(tensors.size());
  for (const int tensor : tensors) wanted.push_back(BufferSpec::Whole(tensor, version));
  return wanted;
}

absl::StatusOr<Layout> ParseLayout(const std::string& serialized) {
  v1::Layout proto;
  if (!proto.ParseFromString(serialized) || proto.ranks_size() != 1) {
    return InvalidArgument("the layout is malformed; serialize one with one rank");
  }
  FERRY_ASSIGN_OR_RETURN(Layout layout, FromProto(proto));
  Layout in_one_dtype = layout;
  for (TensorSpec& tensor : in_one_dtype.tensors) tensor.dtype = DType::kUInt8;
  for (TensorSpec& buffer : in_one_dtype.ranks[0].buffers) buffer.dtype = DType::kUInt8;
  FERRY_RETURN_IF_ERROR(CheckLayout(in_one_dtype));
  return layout;
}

// Their pieces still name the layout's own tensors.
std::vector<BufferSpec> BuffersOf(const RankLayout& rank) {
  std::vector<BufferSpec> buffers;
  buffers.reserve(rank.buffers.size());
  for (const TensorSpec& buffer : rank.buffers) buffers.push_back({buffer});
  for (const Piece& piece : rank.pieces) {
    BufferSpec& buffer = buffers[piece.buffer];
    buffer.pieces.push_back(piece);
    if (piece.position.size() >= 2) buffer.part_starts.push_back(piece.position.rbegin()[1]);
  }
  const bool is_vllms = std::ranges::any_of(buffers, [](const BufferSpec& buffer) {
    return buffer.pieces.size() > 1 && (absl::EndsWith(buffer.spec.name, "qkv_proj.weight") ||
                                        absl::EndsWith(buffer.spec.name, "c_attn.weight"));
  });
  for (BufferSpec& buffer : buffers) {
    std::vector<int64_t>& starts = buffer.part_starts;
    std::ranges::sort(starts);
    starts.erase(std::unique(starts.begin(), starts.end()), starts.end());
    buffer.is_vllms = is_vllms;
  }
  return buffers;
}

// Moves the buffers for scales that are no published tensor to the weights that they belong to.
void AttachScales(const Layout& given, const VersionLayout& version,
                  std::vector<BufferSpec>& buffers) {
  absl::flat_hash_map<absl::string_view, int> codes;
  for (int i = 0; i < std::ssize(buffers); ++i) {
    const TensorSpec& spec = given.ranks[0].buffers[i];
    if (MayBeCodes(spec.dtype)) codes[spec.name] = i;
  }
  Names attached;
  for (int i = 0; i < std::ssize(buffers); ++i) {
    const TensorSpec& spec = given.ranks[0].buffers[i];
    const std::vector<Piece>& pieces = buffers[i].pieces;
    const auto weight = codes.find(NameScaledBy(spec.name));
    if (weight == codes.end() || weight->first.empty() || buffers[weight->second].scales ||
        (!pieces.empty() && FindTensor(given.tensors[pieces[0].tensor].name, version))) {
      continue;
    }
    buffers[weight->second].scales = spec;
    attached.insert(spec.name);
  }
  std::erase_if(buffers,
                [&](const BufferSpec& buffer) { return attached.contains(buffer.spec.name); });
}

absl::Status KeepNamed(const v1::Want& want, const RankLayout& rank,
                       std::vector<BufferSpec>& wanted) {
  if (want.names().empty()) return absl::OkStatus();
  const Names names(want.names().begin(), want.names().end());
  std::erase_if(wanted,
                [&](const BufferSpec& buffer) { return !names.contains(buffer.spec.name); });
  Names met;
  for (const BufferSpec& buffer : wanted) met.insert(buffer.spec.name);
  for (const std::string& name : want.names()) {
    if (met.contains(name) || IsScalesOfOne(name, met)) continue;
    return absl::NotFoundError(absl::StrFormat("this rank has no buffer %s%s; give its own names",
                                               Quote(name), MentionNearest(name, rank.buffers)));
  }
  return absl::OkStatus();
}

absl::Status Bind(const TensorSpec& own, Piece piece, const v1::Want& want,
                  const VersionLayout& version, std::vector<Piece>& bound) {
  std::optional<int> tensor = FindTensor(own.name, version);
  if (!tensor && want.tied_names().contains(own.name)) {
    tensor = FindTensor(want.tied_names().at(own.name), version);
  }
  if (!tensor) {
    FERRY_ASSIGN_OR_RETURN(const std::vector<Piece> pieces, PiecesInOtherForm(own, piece, version));
    bound.insert(bound.end(), pieces.begin(), pieces.end());
    return pieces.empty() ? LacksError(own.name, version) : absl::OkStatus();
  }
  const Shape& shape = version.layout.tensors[*tensor].shape;
  if (shape != own.shape) {
    return InvalidArgument("%s has the shape %s, and not %s; ask for the model that was published",
                           Quote(own.name), FormatShape(shape), FormatShape(own.shape));
  }
  piece.tensor = *tensor;
  bound.push_back(std::move(piece));
  return absl::OkStatus();
}

}  // namespace

BufferSpec BufferSpec::Whole(int tensor, const VersionLayout& version) {
  const TensorSpec& spec = version.layout.tensors[tensor];
  const Box whole = Box::Whole(spec.shape);
  return {spec, {{.tensor = tensor, .box = whole, .position = whole.offset}}};
}

std::optional<int> FindTensor(absl::string_view name, const VersionLayout& version) {
  const auto found = version.tensor_of_name.find(name);
  return found == version.tensor_of_name.end() ? std::nullopt : std::optional(found->second);
}

absl::Status LacksError(absl::string_view name, const VersionLayout& version) {
  return absl::NotFoundError(
      absl::StrFormat("it has no tensor %s%s; ask for the names that the trainer published",
                      Quote(name), MentionNearest(name, version.layout.tensors)));
}

absl::StatusOr<std::vector<BufferSpec>> ListBufferSpecs(const v1::Want& want,
                                                        const VersionLayout& version) {
  FERRY_RETURN_IF_ERROR(CheckPatternCount("ignore", want.ignore_size()));
  if (want.layout().empty()) return WholeTensors(want, version);
  FERRY_ASSIGN_OR_RETURN(const Layout given, ParseLayout(want.layout()));
  std::vector<BufferSpec> wanted = BuffersOf(given.ranks[0]);
  if (want.use_layout_dtypes()) AttachScales(given, version, wanted);
  FERRY_RETURN_IF_ERROR(KeepNamed(want, given.ranks[0], wanted));
  const auto is_left_alone = [&](const BufferSpec& buffer) {
    return want.use_layout_dtypes() && IsAttentionScale(buffer.spec) &&
           !FindTensor(buffer.spec.name, version);
  };
  if (!wanted.empty() && std::ranges::all_of(wanted, is_left_alone)) {
    return LacksError(wanted[0].spec.name, version);
  }
  std::erase_if(wanted, is_left_alone);

  int64_t piece_count = 0;
  for (BufferSpec& buffer : wanted) {
    for (const Piece& piece : std::exchange(buffer.pieces, {})) {
      FERRY_RETURN_IF_ERROR(Bind(given.tensors[piece.tensor], piece, want, version, buffer.pieces));
      FERRY_RETURN_IF_ERROR(CheckLayoutSize(1, piece_count + std::ssize(buffer.pieces)));
    }
    piece_count += std::ssize(buffer.pieces);
  }
  if (want.whole_model()) FERRY_RETURN_IF_ERROR(CheckWholeModel(given.tensors, want, version));
  return wanted;
}

}  // namespace ferry::server
