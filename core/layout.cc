#include "core/layout.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/limits.h"
#include "core/text.h"

namespace ferry {
namespace {

Index StoredShape(const Piece& piece) {
  if (piece.flat) return {piece.flat->end - piece.flat->start};
  Index shape = piece.box.shape;
  if (piece.transposed) std::swap(shape.rbegin()[0], shape.rbegin()[1]);
  return shape;
}

bool Fits(const Box& box, const Shape& shape) {
  if (box.offset.size() != shape.size() || box.shape.size() != shape.size()) return false;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (box.offset[i] < 0 || box.shape[i] < 0 || box.offset[i] > shape[i] - box.shape[i]) {
      return false;
    }
  }
  return true;
}

absl::Status Misfit(const Box& box, const TensorSpec& whole) {
  const auto format = [](const Index& index) { return FormatShape({index.begin(), index.end()}); };
  return InvalidArgument("%s elements from %s do not fit in %s, whose shape is %s",
                         format(box.shape), format(box.offset), Quote(whole.name),
                         FormatShape(whole.shape));
}

absl::Status CheckPiece(const Piece& piece, const Layout& layout, const RankLayout& rank) {
  if (piece.tensor < 0 || piece.tensor >= std::ssize(layout.tensors) || piece.buffer < 0 ||
      piece.buffer >= std::ssize(rank.buffers)) {
    return InvalidArgument("it names tensor %d of %d and buffer %d of %d; count them from 0",
                           piece.tensor, layout.tensors.size(), piece.buffer, rank.buffers.size());
  }
  const TensorSpec& tensor = layout.tensors[piece.tensor];
  const TensorSpec& buffer = rank.buffers[piece.buffer];
  if (tensor.dtype != buffer.dtype) {
    return InvalidArgument("it puts %s of %s in the %s buffer %s; give them one dtype",
                           NameOf(tensor.dtype), Quote(tensor.name), NameOf(buffer.dtype),
                           Quote(buffer.name));
  }
  if (!Fits(piece.box, tensor.shape)) return Misfit(piece.box, tensor);
  if (piece.transposed && tensor.shape.size() < 2) {
    return InvalidArgument("it transposes %s, which has fewer than two axes", Quote(tensor.name));
  }
  if (const auto& flat = piece.flat;
      flat && (flat->start < 0 || flat->end < flat->start || flat->end > piece.box.numel())) {
    return InvalidArgument("its flat range [%d, %d) is not within the %d elements of its box",
                           flat->start, flat->end, piece.box.numel());
  }
  const Box place = PlaceOf(piece);
  const int64_t count = piece.flat ? piece.flat->end - piece.flat->start : piece.box.numel();
  if (!Fits(place, buffer.shape) || place.numel() != count) {
    return Misfit({piece.position, StoredShape(piece)}, buffer);
  }
  return absl::OkStatus();
}

absl::Status CheckSpecs(const std::vector<TensorSpec>& specs, absl::string_view kind) {
  if (specs.size() > kMaxTensors) {
    return InvalidArgument("it has %d %ss, and the limit is %d", specs.size(), kind, kMaxTensors);
  }
  absl::flat_hash_set<absl::string_view> names(specs.size());
  for (const TensorSpec& spec : specs) {
    FERRY_RETURN_IF_ERROR(CheckName("name", spec.name));
    if (absl::Status status = CheckShape(spec.shape); !status.ok()) {
      return Annotate(status, Quote(spec.name));
    }
    if (!names.insert(spec.name).second) {
      return InvalidArgument("two %ss are called %s; rename one", kind, Quote(spec.name));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckRank(const Layout& layout, const RankLayout& rank) {
  FERRY_RETURN_IF_ERROR(CheckSpecs(rank.buffers, "buffer"));
  if (rank.node < 0) return InvalidArgument("its node is %d; number nodes from 0", rank.node);
  for (size_t i = 0; i < rank.pieces.size(); ++i) {
    if (absl::Status status = CheckPiece(rank.pieces[i], layout, rank); !status.ok()) {
      return Annotate(status, absl::StrCat("piece ", i));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckLayout(const Layout& layout) {
  int64_t piece_count = 0;
  for (const RankLayout& rank : layout.ranks) piece_count += std::ssize(rank.pieces);
  FERRY_RETURN_IF_ERROR(CheckLayoutSize(std::ssize(layout.ranks), piece_count));
  FERRY_RETURN_IF_ERROR(CheckSpecs(layout.tensors, "tensor"));
  for (size_t i = 0; i < layout.ranks.size(); ++i) {
    FERRY_RETURN_IF_ERROR(Annotate(CheckRank(layout, layout.ranks[i]), absl::StrCat("rank ", i)));
  }
  return absl::OkStatus();
}

absl::Status CheckLayoutSize(int64_t rank_count, int64_t piece_count) {
  if (rank_count > kMaxRanks) {
    return InvalidArgument("it has %d ranks, and the limit is %d", rank_count, kMaxRanks);
  }
  if (piece_count <= kMaxPieces) return absl::OkStatus();
  return InvalidArgument("it is past the limit of %d pieces; use fewer ranks", kMaxPieces);
}

absl::string_view NameScaledBy(absl::string_view name) {
  return absl::ConsumeSuffix(&name, "_scale") || absl::ConsumeSuffix(&name, "_scale_inv") ? name
                                                                                          : "";
}

Box PlaceOf(const Piece& piece) {
  const Index stored = StoredShape(piece);
  Box place = {piece.position, Index(piece.position.size(), 1)};
  std::copy_n(stored.rbegin(), std::min(stored.size(), place.shape.size()), place.shape.rbegin());
  return place;
}

}  // namespace ferry
