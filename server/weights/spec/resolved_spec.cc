#include "server/weights/spec/resolved_spec.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "core/name_patterns.h"
#include "core/rounding.h"
#include "core/scale_grid.h"
#include "core/text.h"
#include "core/weight_names.h"
#include "core/wire.h"
#include "kernels/checksum/checksum.h"
#include "plan/transfer_wire.h"
#include "server/weights/spec/scales.h"

namespace ferry::server {
namespace {

constexpr DType kFp8 = DType::kFloat8E4M3FN;

struct Casts {
  std::vector<DTypeChoice> choices;
  std::optional<DType> fallback;
};

absl::StatusOr<Casts> ParseCasts(const v1::Want& want) {
  Casts casts;
  if (want.dtype() != v1::DTYPE_UNSPECIFIED) {
    FERRY_ASSIGN_OR_RETURN(casts.fallback, FromProto(want.dtype()));
  }
  for (const v1::Want::DTypeChoice& given : want.dtypes()) {
    DTypeChoice& choice = casts.choices.emplace_back(DTypeChoice{given.pattern()});
    if (given.dtype() == v1::DTYPE_UNSPECIFIED) continue;
    FERRY_ASSIGN_OR_RETURN(choice.dtype, FromProto(given.dtype()));
  }
  FERRY_RETURN_IF_ERROR(CheckCasts(casts.choices, casts.fallback, "or quantize"));
  return casts;
}

// Chooses each buffer's dtype, and gives it room.
class Resolver {
 public:
  Resolver(const v1::Want& want, const Casts& casts, const QuantizationConfig& config,
           const VersionLayout& version)
      : want_(want), casts_(casts), config_(config), version_(version) {
    resolved_.layout = {version.layout.tensors, {{}}};
  }

  // A layout that was made from a config with a quantization_config knows which weights are FP8.
  void FollowLayoutsFp8() { follows_layouts_fp8_ = true; }

  absl::Status Add(BufferSpec wanted) {
    FERRY_ASSIGN_OR_RETURN(const DType stored, StoredDType(wanted));
    FERRY_ASSIGN_OR_RETURN(wanted.spec.dtype, ChooseDType(wanted, stored));
    ResolvedSpec::Buffer buffer = {.dtype = wanted.spec.dtype};
    std::optional<TensorSpec> scales;
    if (buffer.dtype == kFp8 && stored != kFp8) {
      FERRY_ASSIGN_OR_RETURN(scales, Quantize(wanted, buffer));
    } else if (wanted.scales) {
      return LacksError(wanted.scales->name, version_);
    }
    for (Piece& piece : wanted.pieces) {
      // Readers whose layouts are equal may tie a missing tensor to different ones.
      resolved_.id = ChecksumOfText(TensorOf(piece).name, resolved_.id);
      piece.tensor = version_.tied_to[piece.tensor];
      piece.buffer = 0;
    }
    FERRY_RETURN_IF_ERROR(Place(wanted, stored, buffer));
    List(wanted.spec, buffer.offset);
    if (scales) List(*std::move(scales), buffer.scales_offset);
    return absl::OkStatus();
  }

  absl::StatusOr<ResolvedSpec> Finish() && {
    FERRY_RETURN_IF_ERROR(CheckLayout(listed_));  // A scale's name may be taken.
    absl::flat_hash_set<absl::string_view> unmet(want_.names().begin(), want_.names().end());
    for (const TensorSpec& buffer : listed_.ranks[0].buffers) unmet.erase(buffer.name);
    if (!unmet.empty()) return LacksError(*std::ranges::min_element(unmet), version_);
    *contents_.mutable_layout() = ToProto(listed_);
    resolved_.contents = contents_.SerializeAsString();
    resolved_.id = ChecksumOfText(resolved_.contents, ChecksumOfText(want_.layout(), resolved_.id));
    return std::move(resolved_);
  }

 private:
  const TensorSpec& TensorOf(const Piece& piece) const {
    return version_.layout.tensors[piece.tensor];
  }

  absl::StatusOr<DType> StoredDType(const BufferSpec& wanted) const {
    if (wanted.pieces.empty()) return wanted.spec.dtype;
    const TensorSpec& first = TensorOf(wanted.pieces[0]);
    for (const Piece& piece : wanted.pieces) {
      const TensorSpec& other = TensorOf(piece);
      if (other.dtype == first.dtype) continue;
      return InvalidArgument("%s fuses %s, which is %s, with %s, which is %s; publish one dtype",
                             Quote(wanted.spec.name), Quote(first.name), NameOf(first.dtype),
                             Quote(other.name), NameOf(other.dtype));
    }
    return first.dtype;
  }

  bool HasScales(const BufferSpec& wanted) const {
    return std::ranges::any_of(wanted.pieces, [&](const Piece& piece) {
      return IsScales(TensorOf(piece).name, [&](absl::string_view name) {
        const std::optional<int> weight = FindTensor(name, version_);
        return weight && MayBeCodes(version_.layout.tensors[*weight].dtype);
      });
    });
  }

  // Whether `quantize` converts this buffer, when the reader has not said.
  absl::StatusOr<bool> IsConverted(const BufferSpec& wanted) const {
    if (follows_layouts_fp8_ && wanted.spec.dtype != kFp8) return false;
    const bool is_stack = wanted.spec.shape.size() > 2;
    std::vector<absl::string_view> skipped;
    for (const Piece& piece : wanted.pieces) {
      const TensorSpec& tensor = TensorOf(piece);
      const TensorSpec& twin = version_.layout.tensors[version_.tied_to[piece.tensor]];
      if (!IsLinearWeight(tensor) || (&twin != &tensor && !IsLinearWeight(twin))) return false;
      if (config_.Skips(tensor.name, is_stack)) skipped.emplace_back(tensor.name);
    }
    if (wanted.pieces.empty() || config_.Skips(wanted.spec.name, is_stack)) return false;
    if (skipped.empty() || is_stack || skipped.size() == wanted.pieces.size()) {
      return skipped.empty();
    }
    return InvalidArgument(
        "its quantization_config leaves %s unquantized, but not the rest of %s; list all or none",
        Quote(skipped[0]), Quote(wanted.spec.name));
  }

  absl::StatusOr<DType> ChooseDType(const BufferSpec& wanted, DType stored) const {
    const TensorSpec& spec = wanted.spec;
    const bool quantizing = want_.quantization() != v1::QUANTIZATION_UNSPECIFIED;
    DType dtype = spec.dtype;
    if (!want_.use_layout_dtypes()) {
      if (!IsModelFloat(stored) || HasScales(wanted)) return stored;
      const bool is_matrix = std::ranges::all_of(
          wanted.pieces, [&](const Piece& piece) { return TensorOf(piece).shape.size() >= 2; });
      dtype = ChooseCast(casts_.choices, casts_.fallback, spec.name, is_matrix).value_or(stored);
      if (quantizing) {
        FERRY_ASSIGN_OR_RETURN(const bool is_converted, IsConverted(wanted));
        if (is_converted) dtype = kFp8;
      }
    } else if (quantizing && stored == kFp8) {
      return InvalidArgument(
          "%s was published as FP8 already; fetch it and its scales without quantizing",
          Quote(spec.name));
    } else if (dtype != stored && dtype != DType::kFloat32 && HasScales(wanted)) {
      return InvalidArgument("%s has scales of %s, which %s would round; give it their dtype",
                             Quote(spec.name), NameOf(stored), NameOf(dtype));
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

  // Sets the buffer's blocks, and returns its scales.
  absl::StatusOr<TensorSpec> Quantize(const BufferSpec& wanted,
                                      ResolvedSpec::Buffer& buffer) const {
    const bool in_blocks = want_.quantization() == v1::QUANTIZATION_FP8_BLOCK;
    TensorSpec scales = {wanted.spec.name + (in_blocks ? "_scale_inv" : "_scale"), DType::kFloat32};
    buffer.block = in_blocks ? kFp8Block : kMaxElements;
    if (in_blocks) {
      scales.shape = *ShapeOfScales(wanted.spec.shape, {.block = {{kFp8Block, kFp8Block}}});
    } else {
      FERRY_ASSIGN_OR_RETURN(PartScales parts, PartScales::Of(wanted));
      scales.shape = std::move(parts.shape);
      buffer.scales_per_matrix = parts.per_matrix;
      buffer.cuts = std::move(parts.cuts);
    }
    FERRY_RETURN_IF_ERROR(CheckShape(scales.shape));
    buffer.scale_count = ElementCount(scales.shape);
    if (wanted.scales.value_or(scales) != scales) return MisfitScalesError(wanted, scales);
    return scales;
  }

  // Gives the buffer an offset. Buffers with the same contents share one.
  absl::Status Place(const BufferSpec& wanted, DType stored, ResolvedSpec::Buffer& buffer) {
    const int first_tensor = wanted.pieces.empty() ? -1 : wanted.pieces[0].tensor;
    const auto [first, is_new] = first_with_tensor_.try_emplace(first_tensor);
    auto& [earlier, earlier_buffer] = first->second;
    if (!is_new && earlier.pieces == wanted.pieces && earlier.spec.shape == wanted.spec.shape &&
        earlier_buffer.IsEncodedLike(buffer)) {
      buffer = earlier_buffer;
      return absl::OkStatus();
    }
    FERRY_ASSIGN_OR_RETURN(buffer.offset, TakeRoom(wanted.spec.bytes()));
    if (buffer.block > 0) {
      FERRY_ASSIGN_OR_RETURN(buffer.scales_offset,
                             TakeRoom(buffer.scale_count * SizeOf(DType::kFloat32)));
    }
    RankLayout& rank = resolved_.layout.ranks[0];
    int64_t uncovered = ElementCount(wanted.spec.shape);
    for (const Piece& piece : wanted.pieces) {
      if (piece.box.numel() == 0) continue;
      rank.pieces.emplace_back(piece).buffer = static_cast<int>(rank.buffers.size());
      uncovered -= std::min(uncovered, PlaceOf(piece).numel());
    }
    buffer.has_padding = uncovered > 0;
    rank.buffers.push_back({wanted.spec.name, stored, wanted.spec.shape});
    if (is_new) first->second = {wanted, buffer};
    resolved_.buffers.push_back(buffer);
    return absl::OkStatus();
  }

  absl::StatusOr<int64_t> TakeRoom(int64_t bytes) {
    const int64_t offset = resolved_.size_bytes;
    resolved_.size_bytes += RoundUp(bytes, ResolvedSpec::kAlignment);
    if (resolved_.size_bytes <= kMaxElements) return offset;
    return absl::ResourceExhaustedError("the tensors wanted are larger than any memory");
  }

  void List(TensorSpec spec, int64_t offset) {
    listed_.ranks[0].buffers.push_back(std::move(spec));
    contents_.add_offsets_bytes(offset);
  }

  const v1::Want& want_;
  const Casts& casts_;
  const QuantizationConfig& config_;
  const VersionLayout& version_;
  bool follows_layouts_fp8_ = false;
  ResolvedSpec resolved_;
  absl::flat_hash_map<int, std::pair<BufferSpec, ResolvedSpec::Buffer>> first_with_tensor_;
  Layout listed_ = {.ranks = {{}}};
  v1::PackedLayout contents_;
};

// Whole tensors that are not converted are the same under any config.
absl::string_view IfItMatters(const v1::Want& want, absl::string_view metadata) {
  const bool matters =
      want.quantization() != v1::QUANTIZATION_UNSPECIFIED || !want.layout().empty();
  return matters ? metadata : "";
}

}  // namespace

uint64_t ResolvedSpec::KeyOf(const v1::Want& want, absl::string_view metadata) {
  uint64_t key =
      ChecksumOfValues<int>({want.dtype(), want.quantization(), want.use_layout_dtypes() ? 1 : 0,
                             want.whole_model() ? 1 : 0, want.names_size(),
                             want.other_ranks_tensors_size(), want.ignore_size()});
  for (const auto* names : {&want.names(), &want.other_ranks_tensors(), &want.ignore()}) {
    for (const std::string& name : *names) key = ChecksumOfText(name, key);
  }
  for (const v1::Want::DTypeChoice& choice : want.dtypes()) {
    key = ChecksumOfValues<int>({choice.dtype()}, ChecksumOfText(choice.pattern(), key));
  }
  for (const auto& [name, other] : want.tied_names())
    key += ChecksumOfText(other, ChecksumOfText(name));
  key = ChecksumOfText(QuantizationConfig::TextIn(IfItMatters(want, metadata)), key);
  return ChecksumOfText(want.layout(), ~key);
}

absl::StatusOr<ResolvedSpec> ResolvedSpec::Resolve(const v1::Want& want,
                                                   const VersionLayout& version,
                                                   absl::string_view metadata) {
  if (!v1::Quantization_IsValid(want.quantization())) {
    return InvalidArgument("%d is no quantization; upgrade ferryd", want.quantization());
  }
  FERRY_ASSIGN_OR_RETURN(const Casts casts, ParseCasts(want));
  const QuantizationConfig config(IfItMatters(want, metadata));
  if (want.quantization() != v1::QUANTIZATION_UNSPECIFIED && !want.use_layout_dtypes()) {
    FERRY_RETURN_IF_ERROR(config.CheckAllows(want.quantization()));
  }
  FERRY_ASSIGN_OR_RETURN(std::vector<BufferSpec> wanted, ListBufferSpecs(want, version));
  FERRY_ASSIGN_OR_RETURN(wanted, WithPublishedScales(std::move(wanted), want, version, config));
  Resolver resolver(want, casts, config, version);
  const auto is_fp8 = [](const BufferSpec& buffer) { return buffer.spec.dtype == kFp8; };
  if (!want.layout().empty() && std::ranges::any_of(wanted, is_fp8)) resolver.FollowLayoutsFp8();
  for (BufferSpec& buffer : wanted) FERRY_RETURN_IF_ERROR(resolver.Add(std::move(buffer)));
  return std::move(resolver).Finish();
}

}  // namespace ferry::server
