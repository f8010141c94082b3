#include "server/weights/spec/scales.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "core/limits.h"
#include "core/name_patterns.h"
#include "core/rounding.h"
#include "core/scale_grid.h"
#include "core/text.h"
#include "core/weight_names.h"

namespace ferry::server {
namespace {

using Block = std::array<int64_t, 2>;  // Rows and columns.

// The side of the blocks that cut `size` into `count`. Only one power of two can.
std::optional<int64_t> BlockSide(int64_t size, int64_t count, int64_t usual) {
  if (DivideRoundingUp(size, usual) == count) return usual;
  if (count == 1 && size > 0) return size;
  for (int64_t side = 1; side < size; side *= 2) {
    if (DivideRoundingUp(size, side) == count) return side;
  }
  return std::nullopt;
}

// Makes the buffer of one weight's scales from published ones. `sources` has the tensor of scales
// for each of the weight's pieces. Each method returns nothing if the cuts do not allow it.
class Slicer {
 public:
  Slicer(const BufferSpec& weight, const std::vector<int>& sources, const VersionLayout& version)
      : weight_(weight), sources_(sources), tensors_(version.layout.tensors) {}

  std::optional<BufferSpec> ByBlocks(Block usual) const {
    BufferSpec scales = {weight_.spec};
    std::optional<Block> common;
    for (size_t i = 0; i < sources_.size(); ++i) {
      Piece piece = weight_.pieces[i];
      std::optional<Block> block = BlockOf(tensors_[piece.tensor], tensors_[sources_[i]], usual);
      if (!block) return std::nullopt;
      if (piece.transposed) std::swap((*block)[0], (*block)[1]);
      if (common.value_or(*block) != *block) return std::nullopt;
      common = block;
      if (piece.box.numel() == 0) continue;
      if (!ToBlocks(0, (*block)[1], piece) || !ToBlocks(1, (*block)[0], piece)) return std::nullopt;
      piece.tensor = sources_[i];
      scales.pieces.push_back(std::move(piece));
    }
    if (!common) return std::nullopt;
    scales.spec.shape = *ShapeOfScales(weight_.spec.shape, {.block = common});
    return scales;
  }

  std::optional<BufferSpec> ByParts(const PartScales& parts) const {
    // By their place among the buffer's scales: the tensor, and the expert in it.
    std::map<int64_t, std::pair<int, int64_t>> found;
    for (size_t i = 0; i < sources_.size(); ++i) {
      const Piece& piece = weight_.pieces[i];
      const Shape& whole = tensors_[piece.tensor].shape;
      const Shape& shape = tensors_[sources_[i]].shape;
      const Box place = PlaceOf(piece);
      const bool is_stack = whole.size() == 3 && shape == Shape{whole[0]};
      if (place.axis_count() > 3 || (!is_stack && ElementCount(shape) != 1)) return std::nullopt;
      if (place.numel() == 0) continue;
      const int rows = place.axis_count() - 2;
      const auto part_at = [&](int64_t row) -> int64_t {
        return std::ranges::upper_bound(parts.cuts, row) - parts.cuts.begin();
      };
      const int64_t last = parts.cuts.empty() ? parts.per_matrix - 1 : part_at(place.end(rows) - 1);
      const int64_t matrix_count = rows == 1 ? place.shape[0] : 1;
      for (int64_t matrix = 0; matrix < matrix_count; ++matrix) {
        const std::pair source(sources_[i], is_stack ? piece.box.offset[0] + matrix : 0);
        const int64_t first = (rows == 1 ? place.offset[0] + matrix : 0) * parts.per_matrix;
        for (int64_t part = part_at(place.offset[rows]); part <= last; ++part) {
          if (found.try_emplace(first + part, source).first->second != source) return std::nullopt;
        }
        if (std::ssize(found) > kMaxTensors) return std::nullopt;
      }
    }
    BufferSpec scales = {{.shape = parts.shape}};
    for (const auto& [index, source] : found) {
      const size_t axis_count = tensors_[source.first].shape.size();
      Piece& piece = scales.pieces.emplace_back();
      piece.tensor = source.first;
      piece.box = {Index(axis_count), Index(axis_count, 1)};
      if (axis_count > 0) piece.box.offset[0] = source.second;
      piece.position = BoxesOfRange(Box::Whole(parts.shape), {index, index + 1})[0].offset;
    }
    return scales;
  }

 private:
  static std::optional<Block> BlockOf(const TensorSpec& codes, const TensorSpec& scales,
                                      Block usual) {
    const Shape& sizes = codes.shape;
    const Shape& counts = scales.shape;
    if (sizes.size() < 2 || sizes.size() != counts.size() ||
        !std::equal(sizes.begin(), sizes.end() - 2, counts.begin())) {
      return std::nullopt;
    }
    const auto rows = BlockSide(sizes.rbegin()[1], counts.rbegin()[1], usual[0]);
    const auto columns = BlockSide(sizes.back(), counts.back(), usual[1]);
    if (!rows || !columns) return std::nullopt;
    return Block{*rows, *columns};
  }

  // Counts a piece in blocks along an axis of its buffer, 0 being the last. False unless each of
  // the buffer's blocks there lies within one published block.
  bool ToBlocks(int axis, int64_t side, Piece& piece) const {
    const int own_axis = piece.transposed ? 1 - axis : axis;
    int64_t& offset = piece.box.offset.rbegin()[own_axis];
    int64_t& size = piece.box.shape.rbegin()[own_axis];
    int64_t& position = piece.position.rbegin()[axis];
    const bool is_last = position + size == weight_.spec.shape.rbegin()[axis];
    const bool starts_well = offset % side == 0 || offset % side + size <= side;
    if (position % side != 0 || !starts_well || (size % side != 0 && !is_last)) return false;
    offset /= side;
    position /= side;
    size = DivideRoundingUp(size, side);
    return true;
  }

  const BufferSpec& weight_;
  const std::vector<int>& sources_;
  const std::vector<TensorSpec>& tensors_;
};

bool IsWholeTensor(const BufferSpec& wanted, const VersionLayout& version) {
  const Piece& piece = wanted.pieces[0];
  const Shape& shape = version.layout.tensors[piece.tensor].shape;
  return wanted.pieces.size() == 1 && !piece.flat && !piece.transposed &&
         wanted.spec.shape == shape && piece.box == Box::Whole(shape);
}

absl::StatusOr<BufferSpec> CutScales(const BufferSpec& weight, const std::string& name,
                                     const std::vector<int>& sources, const VersionLayout& version,
                                     const QuantizationConfig& config) {
  const TensorSpec& first = version.layout.tensors[sources[0]];
  std::optional<BufferSpec> scales;
  const auto is_flat = [](const Piece& piece) { return piece.flat.has_value(); };
  if (sources.size() == weight.pieces.size() && !name.empty() && weight.spec.shape.size() >= 2 &&
      std::ranges::none_of(weight.pieces, is_flat)) {
    const Slicer slicer(weight, sources, version);
    if (first.shape.size() >= 2) {
      scales = slicer.ByBlocks(config.block().value_or(Block{kFp8Block, kFp8Block}));
    } else if (weight.scales || weight.is_vllms || !IsWholeTensor(weight, version)) {
      FERRY_ASSIGN_OR_RETURN(const PartScales parts, PartScales::Of(weight));
      scales = slicer.ByParts(parts);
    }
  }
  if (!scales && !name.empty() && IsWholeTensor(weight, version)) {
    scales = BufferSpec::Whole(sources[0], version);
  }
  if (!scales) {
    return InvalidArgument(
        "the scales %s, of the shape %s, cannot be cut as the layout cuts %s; choose degrees that "
        "cut on whole blocks, or publish unquantized weights and fetch them with quantize",
        Quote(first.name), FormatShape(first.shape), Quote(weight.spec.name));
  }
  scales->spec = {name, first.dtype, std::move(scales->spec.shape)};
  if (!weight.scales) return *std::move(scales);
  if (weight.scales->shape != scales->spec.shape) return MisfitScalesError(weight, scales->spec);
  scales->spec.dtype = weight.scales->dtype;
  return *std::move(scales);
}

}  // namespace

absl::StatusOr<PartScales> PartScales::Of(const BufferSpec& wanted) {
  const Shape& shape = wanted.spec.shape;
  const Shape stack(shape.begin(), shape.end() - 2);
  const std::vector<int64_t>& starts = wanted.part_starts;
  PartScales fused = {stack, std::max<int64_t>(std::ssize(starts), 1)};
  if (starts.size() > 1) fused.cuts.assign(starts.begin() + 1, starts.end());
  if (stack.empty() || starts.size() > 1) fused.shape.push_back(fused.per_matrix);
  FERRY_RETURN_IF_ERROR(CheckShape(fused.shape));
  if (!wanted.scales) return wanted.is_vllms ? fused : PartScales{stack};

  const Shape& given = wanted.scales->shape;
  if (given == fused.shape) return fused;
  if (given == stack || (ElementCount(given) == 1 && ElementCount(stack) == 1)) {
    return PartScales{given};
  }
  // The trainer has published the matrix fused, so only its name tells of its parts.
  const auto is = [&](absl::string_view kind, int64_t count) {
    return starts.size() <= 1 && absl::StrContains(wanted.spec.name, kind) &&
           given.size() == stack.size() + 1 && given.back() == count &&
           std::ranges::equal(stack, absl::MakeSpan(given).first(stack.size()));
  };
  const int64_t rows = shape.rbegin()[1];
  if ((is("gate_up", 2) || is("w13", 2)) && rows % 2 == 0) return PartScales{given, 2, {rows / 2}};
  if (is("qkv", 3) || is("c_attn", 3)) return PartScales{given, 3};
  return MisfitScalesError(wanted, {wanted.scales->name, DType::kFloat32, fused.shape});
}

absl::StatusOr<std::vector<BufferSpec>> WithPublishedScales(std::vector<BufferSpec> wanted,
                                                            const v1::Want& want,
                                                            const VersionLayout& version,
                                                            const QuantizationConfig& config) {
  const std::vector<TensorSpec>& tensors = version.layout.tensors;
  const auto is_codes = [&](const BufferSpec& buffer) {
    return !buffer.pieces.empty() && MayBeCodes(tensors[buffer.pieces[0].tensor].dtype);
  };
  if (std::ranges::none_of(wanted, is_codes)) return wanted;
  absl::flat_hash_set<int> taken;
  for (const BufferSpec& buffer : wanted) {
    for (const Piece& piece : buffer.pieces) taken.insert(piece.tensor);
  }
  std::vector<BufferSpec> all;
  for (BufferSpec& next : wanted) {
    const size_t index = all.size();
    if (!is_codes(all.emplace_back(std::move(next)))) continue;
    const auto names = ScaleNamesOf(all[index].spec.name);
    for (size_t kind = 0; kind < names.size(); ++kind) {
      BufferSpec& weight = all[index];
      std::vector<int> sources;
      for (const Piece& piece : weight.pieces) {
        const std::string name = ScaleNamesOf(tensors[piece.tensor].name)[kind];
        const std::optional<int> source = FindTensor(name, version);
        if (source && !name.empty()) sources.push_back(*source);
      }
      const bool has_buffer = weight.scales && weight.scales->name == names[kind];
      const auto is_taken = [&](int source) { return taken.contains(source); };
      if (sources.empty() || (!has_buffer && std::ranges::all_of(sources, is_taken))) continue;
      absl::StatusOr<BufferSpec> scales =
          want.use_layout_dtypes() && !has_buffer
              ? InvalidArgument("%s means nothing without its scales %s; give into a %s too",
                                Quote(weight.spec.name), Quote(tensors[sources[0]].name),
                                Quote(names[kind]))
              : CutScales(weight, names[kind], sources, version, config);
      const bool is_ignored = !has_buffer && std::ranges::all_of(sources, [&](int source) {
        return MatchesAny(want.ignore(), tensors[source].name);
      });
      if (is_ignored && (!scales.ok() || want.layout().empty())) continue;
      FERRY_RETURN_IF_ERROR(scales.status());
      if (has_buffer) weight.scales.reset();
      all.push_back(*std::move(scales));
    }
  }
  return all;
}

absl::Status MisfitScalesError(const BufferSpec& wanted, const TensorSpec& needed) {
  return InvalidArgument("%s is FP8, and needs its scales; give into a %s that is %s",
                         Quote(wanted.spec.name), Quote(needed.name),
                         FormatTensor(needed.dtype, needed.shape));
}

}  // namespace ferry::server
