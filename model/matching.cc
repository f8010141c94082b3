#include "model/matching.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "absl/strings/strip.h"
#include "core/text.h"
#include "model/names.h"

namespace ferry {
namespace {

constexpr char kMegatronHeadName[] = "output_layer.weight";

// A listing's tensors that have not been accounted for.
using Rest = std::map<std::string, int>;

// A model that was saved without its head lacks the first part of each name.
std::string WithoutFirstPart(const std::string& name) { return name.substr(name.find('.') + 1); }

// Removes the first of `names` that is in `rest`, and returns its index, or -1.
int Take(Rest& rest, std::initializer_list<std::string> names) {
  for (const std::string& name : names) {
    if (const auto node = rest.extract(name)) return node.mapped();
  }
  return -1;
}

bool AnyHas(const std::vector<Listing>& listings, const std::string& name) {
  return std::ranges::any_of(listings, [&](const Listing& listing) {
    return std::ranges::find(listing.tensors, name, &TensorSpec::name) != listing.tensors.end();
  });
}

// A key that a module's weight and bias share, across all layers and experts.
std::string KindOf(absl::string_view name) {
  if (!absl::ConsumeSuffix(&name, ".weight")) absl::ConsumeSuffix(&name, ".bias");
  return WithoutNumbers(name);
}

class Matcher {
 public:
  Matcher(const LayoutSpec& spec, const std::vector<Listing>& listings, Model model)
      : spec_(spec), listings_(listings), matched_{std::move(model)} {}

  // The first pass finds the family's tensors, which shows what else there is.
  absl::StatusOr<MatchedModel> Run(const ShapesByName& extra_shapes) && {
    FERRY_RETURN_IF_ERROR(LocateAll());
    FERRY_RETURN_IF_ERROR(FindScales());
    FERRY_RETURN_IF_ERROR(FindExtras(extra_shapes));
    if (!matched_.model.scales.empty() || !matched_.model.extras().empty()) {
      FERRY_RETURN_IF_ERROR(LocateAll());
    }
    for (size_t rank = 0; rank < rest_.size(); ++rank) {
      if (rest_[rank].empty()) continue;
      return InvalidArgument("%s has no place on this rank of the layout %s, and would be lost",
                             listings_[rank].tensors[rest_[rank].begin()->second].ToString(),
                             spec_.ToString());
    }
    FERRY_RETURN_IF_ERROR(TakeDTypes());
    return std::move(matched_);
  }

 private:
  const ListedTensor& Found(size_t rank, int buffer) const {
    return listings_[rank].tensors[matched_.entries[rank][buffer]];
  }

  // transformers can also save experts stacked, as its model has them.
  bool HasStackedExperts() const {
    const Model& model = matched_.model;
    const auto expert = std::ranges::find(model.parameters, Role::kExpertDown, &Parameter::role);
    if (expert == model.parameters.end()) return false;
    const std::string& name = model.tensors[expert->tensor].name;
    return AnyHas(listings_, name) || AnyHas(listings_, WithoutFirstPart(name));
  }

  absl::Status LocateAll() {
    const bool is_stacked = spec_.preset == "hf" && HasStackedExperts();
    FERRY_ASSIGN_OR_RETURN(matched_.layout,
                           MakeLayout(matched_.model, is_stacked ? LayoutSpec{"fsdp2"} : spec_));
    matched_.entries.assign(listings_.size(), {});
    matched_.ties.clear();
    rest_.assign(listings_.size(), {});
    for (int rank = 0; rank < std::ssize(listings_); ++rank) FERRY_RETURN_IF_ERROR(Locate(rank));
    return absl::OkStatus();
  }

  absl::Status Locate(int rank) {
    const Model& model = matched_.model;
    const Listing& listing = listings_[rank];
    Rest& rest = rest_[rank];
    for (int i = 0; const ListedTensor& tensor : listing.tensors) rest[tensor.name] = i++;
    for (const TensorSpec& buffer : matched_.layout.ranks[rank].buffers) {
      int entry = Take(rest, {buffer.name, WithoutFirstPart(buffer.name)});
      // Some libraries save both of two tied tensors, and some only the head.
      const bool is_tied = model.config.tied && buffer.name == model.tensors[0].name;
      if (const int head = is_tied ? Take(rest, {kHeadName}) : -1; head >= 0) {
        if (entry >= 0) matched_.ties.push_back({rank, entry, head});
        if (entry < 0) entry = head;
      }
      FERRY_RETURN_IF_ERROR(CheckEntry(buffer, listing, entry));
      matched_.entries[rank].push_back(entry);
    }
    return absl::OkStatus();
  }

  absl::Status CheckEntry(const TensorSpec& buffer, const Listing& listing, int entry) const {
    const std::string wanted = "config.json and the layout " + spec_.ToString();
    if (entry < 0 && listing.path.empty()) {
      return InvalidArgument("it has no tensor %s, which its config calls for", Quote(buffer.name));
    }
    if (entry < 0) {
      return InvalidArgument(
          "%s lacks %s, which %s call for; check both, and that no file is missing",
          Quote(listing.path), Quote(buffer.name), wanted);
    }
    const ListedTensor& found = listing.tensors[entry];
    if (found.shape == buffer.shape) return absl::OkStatus();
    return InvalidArgument("%s has the shape %s, where %s call for %s; check both",
                           found.ToString(), FormatShape(found.shape), wanted,
                           FormatShape(buffer.shape));
  }

  // The tensors say which weights are quantized. Scales of any other form are extras.
  absl::Status FindScales() {
    const std::optional<Fp8Config>& fp8 = matched_.model.config.fp8;
    for (size_t rank = 0; rank < rest_.size(); ++rank) {
      Rest& rest = rest_[rank];
      std::set<std::string> taken;
      for (const Piece& piece : matched_.layout.ranks[rank].pieces) {
        const ListedTensor& weight = Found(rank, piece.buffer);
        if (!IsFloat8(weight.dtype)) continue;
        const auto next = rest.lower_bound(weight.name + "_scale");
        if (fp8 && (next == rest.end() || NameScaledBy(next->first) != weight.name)) {
          return InvalidArgument(
              "%s is FP8, and lacks the scales that quantization_config calls for, such as %s",
              weight.ToString(), Quote(weight.name + kScalesSuffix));
        }
        const auto found = rest.find(weight.name + kScalesSuffix);
        if (found == rest.end() || (fp8 && !fp8->block)) continue;
        const ListedTensor& scales = listings_[rank].tensors[found->second];
        const bool is_matrix = matched_.layout.tensors[piece.tensor].shape.size() >= 2;
        if (!is_matrix || scales.shape.size() != weight.shape.size()) continue;
        matched_.model.scales[piece.tensor] = scales.dtype;
        taken.insert(scales.name);
      }
      for (const std::string& name : taken) rest.erase(name);
    }
    return absl::OkStatus();
  }

  // An unexpected layer, expert or bias is not an extra: it means the config is another model's.
  absl::Status CheckAreExtras(size_t rank) const {
    if (rest_[rank].empty()) return absl::OkStatus();
    std::set<std::string> kinds = {KindOf(kMegatronHeadName)};
    for (const auto* specs : {&matched_.layout.tensors, &matched_.layout.ranks[rank].buffers}) {
      for (const TensorSpec& spec : *specs) {
        kinds.insert(KindOf(spec.name));
        kinds.insert(KindOf(WithoutFirstPart(spec.name)));
      }
    }
    kinds.erase("weight");  // What is left of the head's name.
    const ModelConfig& config = matched_.model.config;
    std::vector<std::string> names;
    for (const auto& [name, entry] : rest_[rank]) {
      if (config.is_nested || kinds.contains(KindOf(name))) names.push_back(name);
    }
    if (names.empty()) return absl::OkStatus();
    const std::string& path = listings_[rank].path;
    return InvalidArgument(
        "%s has %s, which this %s model does not have, and which would be lost; %s",
        path.empty() ? "it" : Quote(path), ListNames(names), config.family->model_type,
        config.is_nested ? "of a config with a text_config, only that part is known"
                         : "check that config.json is this model's");
  }

  absl::Status FindExtras(const ShapesByName& known_shapes) {
    std::map<std::string, TensorSpec> extras;
    for (size_t rank = 0; rank < rest_.size(); ++rank) {
      FERRY_RETURN_IF_ERROR(CheckAreExtras(rank));
      for (const auto& [name, entry] : rest_[rank]) {
        const ListedTensor& part = listings_[rank].tensors[entry];
        const auto [extra, is_new] =
            extras.try_emplace(name, TensorSpec{name, matched_.model.config.dtype, part.shape});
        Shape& shape = extra->second.shape;
        if (const auto known = known_shapes.find(name); known != known_shapes.end()) {
          shape = known->second;
        } else if (spec_.preset == "zero3" && IsParameter(part)) {
          return InvalidArgument(
              "%s is flattened, and config.json does not give its shape, so it would be lost; "
              "save the model whole",
              part.ToString());
        } else if (spec_.preset == "fsdp2" && IsParameter(part) && !is_new && !shape.empty() &&
                   rank % spec_.Get("tp") == 0) {
          shape[0] += part.shape[0];
        }
        FERRY_RETURN_IF_ERROR(Annotate(CheckShape(shape), part.ToString()));
      }
    }
    for (auto& [name, extra] : extras) matched_.model.tensors.push_back(std::move(extra));
    return absl::OkStatus();
  }

  absl::Status TakeDTypes() {
    Layout& layout = matched_.layout;
    std::vector<const ListedTensor*> first_seen(layout.tensors.size());
    for (size_t rank = 0; rank < layout.ranks.size(); ++rank) {
      for (int i = 0; TensorSpec & buffer : layout.ranks[rank].buffers) {
        buffer.dtype = Found(rank, i++).dtype;
      }
      for (const Piece& piece : layout.ranks[rank].pieces) {
        const ListedTensor& found = Found(rank, piece.buffer);
        const ListedTensor*& first = first_seen[piece.tensor];
        if (first == nullptr) first = &found;
        if (found.dtype != first->dtype) {
          return InvalidArgument("%s is %s, and %s is %s; cast them to one dtype",
                                 first->ToString(), NameOf(first->dtype), found.ToString(),
                                 NameOf(found.dtype));
        }
        layout.tensors[piece.tensor].dtype = found.dtype;
      }
    }
    std::copy_n(layout.tensors.begin(), matched_.model.tensors.size(),
                matched_.model.tensors.begin());
    return absl::OkStatus();
  }

  const LayoutSpec& spec_;
  const std::vector<Listing>& listings_;
  MatchedModel matched_;
  std::vector<Rest> rest_;  // By rank.
};

// The part of `piece` within `part`, which is a box of whole rows of the same tensor. The result
// treats `part` as a tensor of its own, with `axis_count` axes.
std::optional<Piece> Within(Piece piece, const Box& part, int axis_count, const Shape& whole) {
  const int dropped = part.axis_count() - axis_count;
  if (dropped == 0 && part == Box::Whole(whole)) return piece;
  if (piece.flat) {
    const Index strides = StridesOf(whole);
    const int64_t first =
        std::inner_product(strides.begin(), strides.end(), part.offset.begin(), int64_t{0});
    const Interval own = {std::max(piece.flat->start, first),
                          std::min(piece.flat->end, first + part.numel())};
    if (own.start >= own.end) return std::nullopt;
    piece.position.back() += own.start - piece.flat->start;
    piece.flat = {own.start - first, own.end - first};
    piece.box = Box::Whole(absl::MakeSpan(part.shape).subspan(dropped));
    return piece;
  }
  if (piece.box.numel() == 0 || !piece.box.Overlaps(part)) return std::nullopt;
  Box box;
  for (int axis = 0; axis < part.axis_count(); ++axis) {
    const int64_t start = std::max(piece.box.offset[axis], part.offset[axis]);
    if (const size_t from_last = part.axis_count() - 1 - axis; from_last < piece.position.size()) {
      piece.position.rbegin()[from_last] += start - piece.box.offset[axis];
    }
    if (axis < dropped) continue;
    box.offset.push_back(start - part.offset[axis]);
    box.shape.push_back(std::min(piece.box.end(axis), part.end(axis)) - start);
  }
  piece.box = std::move(box);
  return piece;
}

}  // namespace

std::string ListedTensor::ToString() const {
  return file.empty() ? Quote(name) : Quote(name) + " in " + Quote(file);
}

absl::StatusOr<MatchedModel> MatchedModel::Of(ModelConfig config, const LayoutSpec& spec,
                                              const std::vector<Listing>& listings,
                                              ShapesByName extra_shapes) {
  // A config names a classifier only once it has been saved with one.
  config.has_head = AnyHas(listings, kHeadName) || AnyHas(listings, kMegatronHeadName) ||
                    (config.has_head && !AnyHas(listings, kScoreName));
  if (spec.preset == "zero3" && config.labels > 0) {
    extra_shapes.try_emplace(kScoreName, Shape{config.labels, config.hidden});
  }
  FERRY_ASSIGN_OR_RETURN(Model model, Model::Of(std::move(config)));
  return Matcher(spec, listings, std::move(model)).Run(extra_shapes);
}

Layout InTermsOfListing(const Layout& target, const MatchedModel& matched, const Listing& listing) {
  std::vector<std::vector<const Piece*>> parts(matched.layout.tensors.size());
  for (const Piece& part : matched.layout.ranks[0].pieces) parts[part.tensor].push_back(&part);
  Layout layout = {{listing.tensors.begin(), listing.tensors.end()}};
  for (const RankLayout& rank : target.ranks) {
    RankLayout& own = layout.ranks.emplace_back(RankLayout{.buffers = rank.buffers});
    for (const Piece& piece : rank.pieces) {
      for (const Piece* part : parts[piece.tensor]) {
        const int entry = matched.entries[0][part->buffer];
        const int axis_count = static_cast<int>(listing.tensors[entry].shape.size());
        std::optional<Piece> cut =
            Within(piece, part->box, axis_count, target.tensors[piece.tensor].shape);
        if (!cut) continue;
        cut->tensor = entry;
        own.pieces.push_back(*std::move(cut));
      }
    }
  }
  return layout;
}

}  // namespace ferry
