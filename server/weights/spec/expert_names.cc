#include "server/weights/spec/expert_names.h"

#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/text.h"

namespace ferry::server {
namespace {

struct Matrix {
  absl::string_view stack;
  int index;  // Among the stack's matrices, which share an expert's rows equally.
  int count;
  std::array<absl::string_view, 2> names;
};

constexpr std::array<Matrix, 3> kMatrices = {{{"gate_up_proj", 0, 2, {"gate_proj", "w1"}},
                                              {"gate_up_proj", 1, 2, {"up_proj", "w3"}},
                                              {"down_proj", 0, 1, {"down_proj", "w2"}}}};

// The version's tensor `rest` within `module`, which ends with a dot, or within its other name.
std::optional<int> FindIn(absl::string_view module, absl::string_view rest,
                          const VersionLayout& version) {
  auto found = version.tensor_of_name.find(absl::StrCat(module, rest));
  if (found != version.tensor_of_name.end()) return found->second;
  if (absl::ConsumeSuffix(&module, "mlp.")) {
    found = version.tensor_of_name.find(absl::StrCat(module, "block_sparse_moe.", rest));
  } else if (absl::ConsumeSuffix(&module, "block_sparse_moe.")) {
    found = version.tensor_of_name.find(absl::StrCat(module, "mlp.", rest));
  }
  return found == version.tensor_of_name.end() ? std::nullopt : std::optional(found->second);
}

std::optional<int> FindRouter(absl::string_view name, const VersionLayout& version) {
  if (!absl::ConsumeSuffix(&name, "gate.weight")) return std::nullopt;
  return FindIn(name, "gate.weight", version);
}

// "MODULE.experts.REST".
struct ExpertName {
  static std::optional<ExpertName> Parse(absl::string_view name) {
    constexpr absl::string_view kExperts = "experts.";
    const size_t at = name.rfind(kExperts);
    if (at == absl::string_view::npos || (at > 0 && name[at - 1] != '.')) return std::nullopt;
    return ExpertName{name.substr(0, at), name.substr(at + kExperts.size())};
  }

  std::optional<int> FindApart(int64_t expert, const Matrix& matrix,
                               const VersionLayout& version) const {
    for (const absl::string_view name : matrix.names) {
      const std::string apart = absl::StrCat("experts.", expert, ".", name, ".weight");
      if (const auto found = FindIn(module, apart, version)) return found;
    }
    return std::nullopt;
  }

  absl::string_view module;
  absl::string_view rest;
};

// Where one expert's matrix lies in a stack of the version.
struct Stacked {
  int tensor;
  int64_t expert;
  int64_t first_row;
  Shape shape;
};

std::optional<Stacked> FindStacked(const ExpertName& name, const VersionLayout& version) {
  const auto gate_up = FindIn(name.module, "experts.gate_up_proj", version);
  const auto down = FindIn(name.module, "experts.down_proj", version);
  const absl::string_view number = name.rest.substr(0, name.rest.find('.'));
  int64_t expert = 0;
  if (!gate_up || !down || !absl::SimpleAtoi(number, &expert)) return std::nullopt;
  // Some families transpose their stacks, which only the two shapes together reveal.
  const Shape& narrow = version.layout.tensors[*down].shape;
  if (narrow.size() != 3 || expert < 0 || expert >= narrow[0] ||
      version.layout.tensors[*gate_up].shape != Shape{narrow[0], 2 * narrow[2], narrow[1]}) {
    return std::nullopt;
  }
  for (const Matrix& matrix : kMatrices) {
    for (const absl::string_view own : matrix.names) {
      if (name.rest != absl::StrCat(expert, ".", own, ".weight")) continue;
      if (matrix.count == 1) return Stacked{*down, expert, 0, {narrow[1], narrow[2]}};
      return Stacked{*gate_up, expert, matrix.index * narrow[2], {narrow[2], narrow[1]}};
    }
  }
  return std::nullopt;
}

absl::Status CheckFits(const TensorSpec& own, const Shape& needed, const TensorSpec& published,
                       const Shape& found) {
  if (needed == found) return absl::OkStatus();
  return InvalidArgument(
      "%s of the shape %s does not fit %s of the shape %s; ask for the model that was published",
      Quote(own.name), FormatShape(own.shape), Quote(published.name), FormatShape(published.shape));
}

// `axis` counts from the last, which is 0. A buffer may lack an axis on which nothing moves.
void Advance(Index& position, int axis, int64_t distance) {
  if (distance != 0) position.rbegin()[axis] += distance;
}

// Cuts pieces of a stack into those of the experts' own matrices.
class Unstacker {
 public:
  Unstacker(const TensorSpec& own, const ExpertName& name, const VersionLayout& version)
      : own_(own), name_(name), version_(version) {}

  absl::StatusOr<std::vector<Piece>> Cut(const Piece& piece) && {
    if (PlaceOf(piece).numel() == 0) {  // It still says what its buffer would hold.
      const int tensor = TensorsInOtherForm(own_.name, 1, version_)[0];
      return std::vector<Piece>{{.tensor = tensor, .box = {{0, 0}, {0, 0}}, .position = {0, 0}}};
    }
    if (piece.flat && piece.transposed) {
      return InvalidArgument("a flat, transposed piece of %s needs the experts published stacked",
                             Quote(own_.name));
    }
    for (const Box& box :
         piece.flat ? BoxesOfRange(piece.box, *piece.flat) : std::vector{piece.box}) {
      for (int64_t expert = box.offset[0]; expert < box.end(0); ++expert) {
        for (const Matrix& matrix : kMatrices) {
          if (matrix.stack == name_.rest) FERRY_RETURN_IF_ERROR(Add(piece, box, expert, matrix));
        }
      }
    }
    return std::move(pieces_);
  }

 private:
  absl::Status Add(const Piece& piece, const Box& box, int64_t expert, const Matrix& matrix) {
    const int64_t rows = own_.shape[1] / matrix.count;
    const std::optional<int> tensor = name_.FindApart(expert, matrix, version_);
    if (!tensor) {
      return absl::NotFoundError(absl::StrFormat(
          "it has no tensor %s, which %s needs; publish every expert",
          Quote(absl::StrCat(name_.module, "experts.", expert, ".", matrix.names[0], ".weight")),
          Quote(own_.name)));
    }
    const TensorSpec& published = version_.layout.tensors[*tensor];
    FERRY_RETURN_IF_ERROR(CheckFits(own_,
                                    {own_.shape[1] % matrix.count == 0 ? rows : -1, own_.shape[2]},
                                    published, published.shape));
    const int64_t start = std::max(box.offset[1], matrix.index * rows);
    const int64_t end = std::min(box.end(1), (matrix.index + 1) * rows);
    if (start >= end) return absl::OkStatus();
    Piece& part = pieces_.emplace_back(piece);
    part.tensor = *tensor;
    part.box = {{start - matrix.index * rows, box.offset[2]}, {end - start, box.shape[2]}};
    if (piece.flat) {
      part.flat = Interval{0, part.box.numel()};
      Advance(part.position, 0, std::exchange(flat_count_, flat_count_ + part.box.numel()));
    } else {
      Advance(part.position, 2, expert - box.offset[0]);
      Advance(part.position, piece.transposed ? 0 : 1, start - box.offset[1]);
    }
    return absl::OkStatus();
  }

  const TensorSpec& own_;
  const ExpertName& name_;
  const VersionLayout& version_;
  std::vector<Piece> pieces_;
  int64_t flat_count_ = 0;
};

}  // namespace

absl::StatusOr<std::vector<Piece>> PiecesInOtherForm(const TensorSpec& own, const Piece& piece,
                                                     const VersionLayout& version) {
  std::vector<Piece> pieces;
  if (const std::optional<int> router = FindRouter(own.name, version)) {
    const TensorSpec& published = version.layout.tensors[*router];
    FERRY_RETURN_IF_ERROR(CheckFits(own, own.shape, published, published.shape));
    pieces.emplace_back(piece).tensor = *router;
    return pieces;
  }
  const std::optional<ExpertName> name = ExpertName::Parse(own.name);
  if (!name) return pieces;
  if (const std::optional<Stacked> stacked = FindStacked(*name, version)) {
    FERRY_RETURN_IF_ERROR(
        CheckFits(own, own.shape, version.layout.tensors[stacked->tensor], stacked->shape));
    Piece& part = pieces.emplace_back(piece);
    part.tensor = stacked->tensor;
    part.box = {{stacked->expert, stacked->first_row + piece.box.offset[0], piece.box.offset[1]},
                {1, piece.box.shape[0], piece.box.shape[1]}};
    return pieces;
  }
  if (own.shape.size() != 3 || TensorsInOtherForm(own.name, 1, version).empty()) return pieces;
  return Unstacker(own, *name, version).Cut(piece);
}

std::vector<int> TensorsInOtherForm(absl::string_view name, int64_t expert_count,
                                    const VersionLayout& version) {
  if (const std::optional<int> router = FindRouter(name, version)) return {*router};
  const std::optional<ExpertName> parsed = ExpertName::Parse(name);
  if (!parsed) return {};
  if (const std::optional<Stacked> stacked = FindStacked(*parsed, version))
    return {stacked->tensor};
  std::vector<int> tensors;
  for (const Matrix& matrix : kMatrices) {
    for (int64_t expert = 0; matrix.stack == parsed->rest && expert < expert_count; ++expert) {
      const std::optional<int> found = parsed->FindApart(expert, matrix, version);
      if (!found) break;
      tensors.push_back(*found);
    }
  }
  return tensors;
}

}  // namespace ferry::server
