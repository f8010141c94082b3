#include "server/weights/target.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "core/rounding.h"
#include "core/text.h"
#include "core/wire.h"
#include "kernels/checksum/checksum.h"
#include "plan/transfer_wire.h"

namespace ferry::server {
namespace {

constexpr int64_t kAlignment = 64;
constexpr DType kFp8 = DType::kFloat8E4M3FN;

absl::Status LacksError(const std::string& name) {
  return absl::NotFoundError("it has no tensor " + Quote(name) +
                             "; ask for the names that the trainer published");
}

// A wanted buffer, whose pieces name the version's tensors.
struct Wanted {
  TensorSpec spec;
  std::vector<Piece> pieces;
  bool is_linear = true;
  bool is_scales = false;  // Of a weight that was published as FP8.
};

std::vector<Wanted> WholeTensors(const VersionLayout& version) {
  std::vector<Wanted> wanted;
  for (int i = 0; const TensorSpec& tensor : version.layout.tensors) {
    const Box whole = Box::Whole(tensor.shape);
    wanted.push_back({tensor, {{.tensor = i++, .box = whole, .position = whole.offset}}});
  }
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

absl::Status KeepNamed(const v1::Want& want, std::vector<Wanted>& wanted) {
  if (want.names().empty()) return absl::OkStatus();
  absl::flat_hash_set<std::string> unmet(want.names().begin(), want.names().end());
  std::erase_if(wanted, [&](const Wanted& buffer) { return unmet.erase(buffer.spec.name) == 0; });
  if (unmet.empty()) return absl::OkStatus();
  const std::string& name = *std::ranges::min_element(unmet);
  if (want.layout().empty()) return LacksError(name);
  return absl::NotFoundError("this rank has no buffer " + Quote(name) + "; give its own names");
}

absl::StatusOr<int> FindTensor(const TensorSpec& own, const v1::Want& want,
                               const VersionLayout& version) {
  auto found = version.tensor_of_name.find(own.name);
  if (found == version.tensor_of_name.end() && want.tied_names().contains(own.name)) {
    found = version.tensor_of_name.find(want.tied_names().at(own.name));
  }
  if (found == version.tensor_of_name.end()) return LacksError(own.name);
  const Shape& shape = version.layout.tensors[found->second].shape;
  if (shape == own.shape) return found->second;
  return InvalidArgument("%s has the shape %s, and not %s; ask for the model that was published",
                         Quote(own.name), FormatShape(shape), FormatShape(own.shape));
}

bool IsScales(const std::string& name, const VersionLayout& version) {
  const auto weight = version.tensor_of_name.find(NameScaledBy(name));
  return weight != version.tensor_of_name.end() &&
         IsFloat8(version.layout.tensors[weight->second].dtype);
}

absl::StatusOr<std::vector<Wanted>> ListWanted(const v1::Want& want, const VersionLayout& version) {
  std::vector<Wanted> wanted;
  Layout given;
  if (want.layout().empty()) {
    wanted = WholeTensors(version);
  } else {
    FERRY_ASSIGN_OR_RETURN(given, ParseLayout(want.layout()));
    for (const TensorSpec& buffer : given.ranks[0].buffers) wanted.push_back({buffer});
    for (const Piece& piece : given.ranks[0].pieces) wanted[piece.buffer].pieces.push_back(piece);
  }
  FERRY_RETURN_IF_ERROR(KeepNamed(want, wanted));
  for (Wanted& buffer : wanted) {
    for (Piece& piece : buffer.pieces) {
      if (!want.layout().empty()) {
        FERRY_ASSIGN_OR_RETURN(piece.tensor,
                               FindTensor(given.tensors[piece.tensor], want, version));
      }
      buffer.is_linear &= IsLinearWeight(version.layout.tensors[piece.tensor]);
      buffer.is_scales |= IsScales(version.layout.tensors[piece.tensor].name, version);
      piece.tensor = version.tied_to[piece.tensor];
      piece.buffer = 0;
    }
  }
  return wanted;
}

class Resolver {
 public:
  Resolver(const v1::Want& want, std::optional<DType> float_dtype, const VersionLayout& version)
      : want_(want), float_dtype_(float_dtype) {
    target_.layout = {version.layout.tensors, {{}}};
  }

  absl::Status Add(Wanted wanted) {
    const DType stored = wanted.pieces.empty()
                             ? wanted.spec.dtype
                             : target_.layout.tensors[wanted.pieces[0].tensor].dtype;
    FERRY_ASSIGN_OR_RETURN(wanted.spec.dtype, ChooseDType(wanted, stored));
    FERRY_ASSIGN_OR_RETURN(const Target::Buffer buffer, Place(wanted, stored));
    List(wanted.spec, buffer.offset);
    if (buffer.block > 0) {
      List({wanted.spec.name + (in_blocks() ? "_scale_inv" : "_scale"), DType::kFloat32,
            ShapeOfItsScales(wanted.spec.shape)},
           buffer.scales_offset);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Target> Finish() && {
    FERRY_RETURN_IF_ERROR(CheckLayout(target_.layout));
    FERRY_RETURN_IF_ERROR(CheckLayout(listed_));  // A scale's name may be taken.
    *contents_.mutable_layout() = ToProto(listed_);
    target_.contents = contents_.SerializeAsString();
    target_.id = ChecksumOfText(target_.contents, ChecksumOfText(want_.layout()));
    return std::move(target_);
  }

 private:
  bool in_blocks() const { return want_.quantization() == v1::QUANTIZATION_FP8_BLOCK; }

  Shape ShapeOfItsScales(const Shape& shape) const {
    if (!in_blocks()) return {shape.begin(), shape.end() - 2};
    return *ShapeOfScales(shape, {.block = {{kFp8Block, kFp8Block}}});
  }

  absl::StatusOr<DType> ChooseDType(const Wanted& wanted, DType stored) const {
    const TensorSpec& spec = wanted.spec;
    const bool quantizing = want_.quantization() != v1::QUANTIZATION_UNSPECIFIED;
    DType dtype = spec.dtype;
    if (want_.use_layout_dtypes() && quantizing && stored == kFp8) {
      return InvalidArgument(
          "%s was published as FP8 already; fetch it and its scales without quantizing",
          Quote(spec.name));
    }
    if (!want_.use_layout_dtypes()) {
      if (wanted.is_scales) return stored;
      dtype = IsModelFloat(stored) ? float_dtype_.value_or(stored) : stored;
      if (quantizing && wanted.is_linear && IsModelFloat(stored)) dtype = kFp8;
    }
    if (dtype == stored || (IsModelFloat(stored) && IsModelFloat(dtype))) return dtype;
    if (!quantizing || dtype != kFp8 || !IsModelFloat(stored)) {
      return InvalidArgument(
          "%s was published as %s, and cannot be fetched as %s; %s", Quote(spec.name),
          NameOf(stored), NameOf(dtype),
          dtype == kFp8 && IsModelFloat(stored) ? "say how to quantize it" : "give it that dtype");
    }
    const auto is_flat = [](const Piece& piece) { return piece.flat.has_value(); };
    if (spec.shape.size() >= 2 && std::ranges::none_of(wanted.pieces, is_flat)) return dtype;
    return InvalidArgument("%s is no matrix, so it cannot be quantized; fetch it as it is",
                           Quote(spec.name));
  }

  // Gives it room, unless an earlier buffer has just the same contents.
  absl::StatusOr<Target::Buffer> Place(const Wanted& wanted, DType stored) {
    const int first_tensor = wanted.pieces.empty() ? -1 : wanted.pieces[0].tensor;
    const auto [first, is_new] = first_with_tensor_.try_emplace(first_tensor);
    auto& [earlier, earlier_buffer] = first->second;
    if (!is_new && earlier.pieces == wanted.pieces && earlier.spec.shape == wanted.spec.shape &&
        earlier.spec.dtype == wanted.spec.dtype) {
      return earlier_buffer;
    }
    Target::Buffer buffer = {.dtype = wanted.spec.dtype};
    FERRY_ASSIGN_OR_RETURN(buffer.offset, TakeRoom(wanted.spec.bytes()));
    if (buffer.dtype == kFp8 && stored != kFp8) {
      buffer.block = in_blocks() ? kFp8Block : kMaxElements;
      buffer.scale_count = ElementCount(ShapeOfItsScales(wanted.spec.shape));
      FERRY_ASSIGN_OR_RETURN(buffer.scales_offset,
                             TakeRoom(buffer.scale_count * SizeOf(DType::kFloat32)));
    }
    RankLayout& rank = target_.layout.ranks[0];
    int64_t uncovered = ElementCount(wanted.spec.shape);
    for (const Piece& piece : wanted.pieces) {
      rank.pieces.emplace_back(piece).buffer = static_cast<int>(rank.buffers.size());
      uncovered -= std::min(uncovered, PlaceOf(piece).numel());
    }
    buffer.has_padding = uncovered > 0;
    rank.buffers.push_back({wanted.spec.name, stored, wanted.spec.shape});
    if (is_new) first->second = {wanted, buffer};
    return target_.buffers.emplace_back(buffer);
  }

  absl::StatusOr<int64_t> TakeRoom(int64_t bytes) {
    const int64_t offset = target_.size_bytes;
    target_.size_bytes += RoundUp(bytes, kAlignment);
    if (target_.size_bytes <= kMaxElements) return offset;
    return absl::ResourceExhaustedError("the tensors wanted are larger than any memory");
  }

  void List(TensorSpec spec, int64_t offset) {
    listed_.ranks[0].buffers.push_back(std::move(spec));
    contents_.add_offsets_bytes(offset);
  }

  const v1::Want& want_;
  const std::optional<DType> float_dtype_;
  Target target_;
  absl::flat_hash_map<int, std::pair<Wanted, Target::Buffer>> first_with_tensor_;
  Layout listed_ = {.ranks = {{}}};
  v1::PackedLayout contents_;
};

}  // namespace

uint64_t Target::KeyOf(const v1::Want& want, absl::string_view /*metadata*/) {
  uint64_t key =
      ChecksumOfValues<int>({want.dtype(), want.quantization(), want.use_layout_dtypes() ? 1 : 0});
  for (const std::string& name : want.names()) key = ChecksumOfText(name, key);
  for (const auto& [name, other] : want.tied_names())
    key += ChecksumOfText(other, ChecksumOfText(name));
  return ChecksumOfText(want.layout(), ~key);
}

absl::StatusOr<Target> Target::Resolve(const v1::Want& want, const VersionLayout& version,
                                       absl::string_view /*metadata*/) {
  if (!v1::Quantization_IsValid(want.quantization())) {
    return InvalidArgument("%d is no quantization; upgrade ferryd", want.quantization());
  }
  std::optional<DType> float_dtype;
  if (want.dtype() != v1::DTYPE_UNSPECIFIED) {
    FERRY_ASSIGN_OR_RETURN(float_dtype, FromProto(want.dtype()));
    if (!IsModelFloat(*float_dtype)) {
      return InvalidArgument("the dtype is %s; give float32, float16 or bfloat16, or quantize",
                             NameOf(*float_dtype));
    }
  }
  FERRY_ASSIGN_OR_RETURN(std::vector<Wanted> wanted, ListWanted(want, version));
  Resolver resolver(want, float_dtype, version);
  for (Wanted& buffer : wanted) FERRY_RETURN_IF_ERROR(resolver.Add(std::move(buffer)));
  return std::move(resolver).Finish();
}

bool IsLinearWeight(const TensorSpec& tensor) {
  const std::vector<absl::string_view> path = absl::StrSplit(tensor.name, '.');
  if (tensor.shape.size() == 3) return std::ranges::count(path, "experts") > 0;
  if (tensor.shape.size() != 2 || path.back() != "weight") return false;
  const absl::string_view module = path.size() > 1 ? path.rbegin()[1] : "";
  const auto contains = [&](absl::string_view part) { return absl::StrContains(module, part); };
  constexpr std::array<absl::string_view, 10> kOthers = {
      "wte",    "wpe",  "lm_head", "head",  "output_layer",
      "output", "gate", "router",  "score", "shared_expert_gate"};
  return !contains("emb") && !contains("norm") && std::ranges::count(kOthers, module) == 0;
}

}  // namespace ferry::server
