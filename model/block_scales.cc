#include "model/block_scales.h"

#include <map>

#include "core/scale_grid.h"
#include "core/text.h"
#include "model/degrees.h"

namespace ferry {
namespace {

absl::StatusOr<TensorSpec> ScalesOf(const TensorSpec& weight, DType dtype, BlockSize block) {
  FERRY_ASSIGN_OR_RETURN(Shape shape, ShapeOfScales(weight.shape, {.block = block}));
  return TensorSpec{weight.name + kScalesSuffix, dtype, std::move(shape)};
}

// The same piece, counted in blocks. Only a tensor's last block on an axis may be short.
std::optional<Piece> InBlocks(Piece piece, const Shape& whole, BlockSize block) {
  if (piece.flat) return std::nullopt;
  const bool is_empty = piece.box.numel() == 0;
  for (const int from_last : {0, 1}) {
    const int axis = piece.box.axis_count() - 1 - from_last;
    const int64_t size = block[1 - from_last];
    int64_t& position = piece.position.rbegin()[piece.transposed ? 1 - from_last : from_last];
    const int64_t end = piece.box.end(axis);
    if (!is_empty && (piece.box.offset[axis] % size != 0 || position % size != 0 ||
                      (end % size != 0 && end != whole[axis]))) {
      return std::nullopt;
    }
    position /= size;
    piece.box.offset[axis] /= size;
    piece.box.shape[axis] = DivideUp(piece.box.shape[axis], size);
  }
  return piece;
}

}  // namespace

absl::Status AddBlockScales(const Model& model, Layout& layout) {
  const BlockSize block = model.block();
  std::map<int, int> tensors;  // From a weight's index to its scales'.
  for (const auto& [weight, dtype] : model.scales) {
    tensors[weight] = static_cast<int>(layout.tensors.size());
    FERRY_ASSIGN_OR_RETURN(TensorSpec scales, ScalesOf(layout.tensors[weight], dtype, block));
    layout.tensors.push_back(std::move(scales));
  }
  for (RankLayout& rank : layout.ranks) {
    std::map<int, int> buffers;
    for (size_t i = 0, count = rank.pieces.size(); i < count; ++i) {
      const Piece& piece = rank.pieces[i];
      if (!tensors.contains(piece.tensor)) continue;
      const TensorSpec& weight = layout.tensors[piece.tensor];
      std::optional<Piece> scaled = InBlocks(piece, weight.shape, block);
      if (!scaled) {
        return InvalidArgument(
            "it %s %s within the FP8 blocks of %d by %d that share a scale; choose a layout that "
            "cuts it on whole blocks, or start from unquantized weights",
            piece.flat ? "flattens, and so cuts," : "cuts or joins", Quote(weight.name), block[0],
            block[1]);
      }
      scaled->tensor = tensors[piece.tensor];
      const auto [buffer, is_new] = buffers.try_emplace(piece.buffer, rank.buffers.size());
      scaled->buffer = buffer->second;
      if (is_new) {
        FERRY_ASSIGN_OR_RETURN(TensorSpec scales,
                               ScalesOf(rank.buffers[piece.buffer], model.scales.at(piece.tensor),
                                        piece.transposed ? BlockSize{block[1], block[0]} : block));
        rank.buffers.push_back(std::move(scales));
      }
      rank.pieces.push_back(*std::move(scaled));
    }
  }
  return absl::OkStatus();
}

}  // namespace ferry
