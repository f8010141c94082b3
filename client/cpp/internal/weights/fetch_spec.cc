#include "client/cpp/internal/weights/fetch_spec.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/internal/weights/placeholders.h"
#include "client/cpp/internal/weights/state_dict.h"
#include "core/scale_grid.h"
#include "core/text.h"
#include "core/weight_names.h"
#include "core/wire.h"
#include "plan/transfer_wire.h"

namespace ferry::internal {
namespace {

using EntryOfName = absl::flat_hash_map<absl::string_view, int>;

// The entries of `into` that are wanted.
struct Selection {
  std::vector<int> weights;
  // Entries that are not buffers of the layout, if there is one, and are fetched by name.
  std::vector<int> extras;
  // Scales that the daemon fills along with their weights: from its own quantization, or from
  // published scales, cut as the layout cuts the weights.
  std::vector<int> scales;
};

// The daemon checks the shape, since that depends on the parts of a fused matrix.
absl::StatusOr<int> FindScales(const StateDict& into, int entry, bool in_blocks,
                               const EntryOfName& by_name) {
  const std::string name = into[entry].name + (in_blocks ? "_scale_inv" : "_scale");
  const Shape shape = ShapeOf(into[entry].tensor);
  if (shape.size() < 2) {
    return InvalidArgument("%s is no matrix, so it cannot be quantized; give it a wider dtype",
                           Quote(into[entry].name));
  }
  if (by_name.at(into[entry].name) != entry) {
    return InvalidArgument("%s has several shards here, which cannot share scales; give one",
                           Quote(into[entry].name));
  }
  if (const auto found = by_name.find(name); found != by_name.end()) return found->second;
  const Shape needed = in_blocks ? *ShapeOfScales(shape, {.block = {{kFp8Block, kFp8Block}}})
                                 : Shape(shape.begin(), shape.end() - 2);
  return InvalidArgument("%s is FP8, and needs its scales; give into a %s that is %s",
                         Quote(into[entry].name), Quote(name),
                         FormatTensor(DType::kFloat32, needed));
}

// The entries in `names`, plus the scales of the quantized ones. Empty means all entries.
absl::StatusOr<absl::flat_hash_set<std::string>> NamedEntries(const FetchOptions& options,
                                                              const EntryOfName& by_name) {
  absl::flat_hash_set<std::string> named;
  for (const std::string& name : options.names) {
    const auto found = by_name.find(name);
    if (found == by_name.end()) {
      std::vector<TensorSpec> all;
      for (const Weight& weight : *options.into) all.push_back({weight.name});
      return InvalidArgument("into has no tensor %s%s; give names that it has", Quote(name),
                             MentionNearest(name, all));
    }
    named.insert(name);
    if (!MayBeCodes(DTypeOf((*options.into)[found->second].tensor))) continue;
    for (const std::string& scales : ScaleNamesOf(name)) {
      if (!scales.empty()) named.insert(scales);
    }
  }
  return named;
}

absl::StatusOr<Selection> Select(const FetchOptions& options, const RankLayout* rank) {
  const StateDict& into = *options.into;
  EntryOfName by_name;
  for (int i = 0; const Weight& weight : into) by_name[weight.name] = i++;
  FERRY_ASSIGN_OR_RETURN(const auto named, NamedEntries(options, by_name));
  absl::flat_hash_set<int> made;  // The scales that `quantize` produces.
  for (int i = 0; options.quantize != Quantization::kNone && i < std::ssize(into); ++i) {
    if (DTypeOf(into[i].tensor) != DType::kFloat8E4M3FN) continue;
    FERRY_ASSIGN_OR_RETURN(
        const int scales,
        FindScales(into, i, options.quantize == Quantization::kFp8Block, by_name));
    made.insert(scales);
  }
  if (options.quantize != Quantization::kNone && made.empty() && !into.empty()) {
    return InvalidArgument(
        "into has no float8_e4m3fn tensor to quantize to; give its linear "
        "weights that dtype, each with its scales");
  }
  absl::flat_hash_set<absl::string_view> buffers;
  for (size_t i = 0; rank != nullptr && i < rank->buffers.size(); ++i) {
    buffers.insert(rank->buffers[i].name);
  }
  const auto is_codes = [&](absl::string_view name) {
    return buffers.contains(name) && by_name.contains(name) &&
           MayBeCodes(DTypeOf(into[by_name.at(name)].tensor));
  };
  Selection selection;
  for (int i = 0; i < std::ssize(into); ++i) {
    const std::string& name = into[i].name;
    if (!named.empty() && !named.contains(name)) continue;
    const bool is_extra = rank != nullptr && !buffers.contains(name);
    if (made.contains(i) || (is_extra && is_codes(NameScaledBy(name)))) {
      if (named.empty() || named.contains(NameScaledBy(name))) selection.scales.push_back(i);
    } else if (is_extra && IsAttentionScale({name, {}, ShapeOf(into[i].tensor)})) {
      selection.extras.push_back(i);
    } else if (!is_extra || !IsFrameworkState(name)) {
      selection.weights.push_back(i);
    }
  }
  return selection;
}

// Passes if `into` has each of the rank's buffers, or ignores it or all the tensors in it.
absl::Status CheckHasAllBuffers(const FetchOptions& options, int rank) {
  const RankLayout& own = options.layout->ranks[rank];
  absl::flat_hash_set<absl::string_view> given;
  for (const Weight& weight : *options.into) given.insert(weight.name);
  std::vector<absl::string_view> lacking;
  for (const Piece& piece : own.pieces) {
    const std::string& name = own.buffers[piece.buffer].name;
    if (given.contains(name) || PlaceOf(piece).numel() == 0 || MatchesAny(options.ignore, name) ||
        MatchesAny(options.ignore, options.layout->tensors[piece.tensor].name)) {
      continue;
    }
    given.insert(lacking.emplace_back(name));
  }
  if (lacking.empty()) return absl::OkStatus();
  return InvalidArgument(
      "into lacks %s, which rank %d of the layout has; give all its buffers, or choose some with "
      "names or ignore",
      FormatNames(lacking), rank);
}

absl::Status CheckFillsSomething(const Description& description, const RankLayout* rank) {
  const auto is_empty = [](const TensorSpec& spec) {
    return std::ranges::count(spec.shape, 0) > 0;
  };
  // A rank's own shards may be empty, as long as the tensors that they belong to are not.
  if (!std::ranges::all_of(description.layout.tensors, is_empty) ||
      (rank != nullptr &&
       (!description.entries.empty() || std::ranges::all_of(rank->buffers, is_empty)))) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "into is empty, or all its tensors are, so nothing would be filled; give the model's "
      "weights, as from state_dict()");
}

absl::StatusOr<Description> Describe(const FetchOptions& options, const std::vector<int>& ties,
                                     int rank) {
  const StateDict& into = *options.into;
  const RankLayout* const own = options.layout ? &options.layout->ranks[rank] : nullptr;
  FERRY_ASSIGN_OR_RETURN(const Selection selection, Select(options, own));
  FERRY_RETURN_IF_ERROR(CheckNoPlaceholders("into", into, selection.weights, own));
  FERRY_ASSIGN_OR_RETURN(Description description,
                         own ? DescribeBuffers(into, selection.weights, ties, *options.layout, rank)
                             : DescribeShards(into, selection.weights));
  FERRY_RETURN_IF_ERROR(CheckFillsSomething(description, own));
  if (!selection.extras.empty()) {
    FERRY_ASSIGN_OR_RETURN(description,
                           DescribeShards(into, selection.extras, std::move(description)));
  }
  for (const int entry : selection.scales) {
    const Weight& scales = into[entry];
    description.layout.ranks[0].buffers.push_back(
        {scales.name, DTypeOf(scales.tensor), ShapeOf(scales.tensor)});
    description.entries.push_back(entry);
  }
  return description;
}

absl::Status SpecInto(const FetchOptions& options, const std::vector<int>& ties, int rank,
                      FetchSpec& fetch_spec) {
  const StateDict& into = *options.into;
  FERRY_ASSIGN_OR_RETURN(const Description description, Describe(options, ties, rank));
  fetch_spec.want.set_layout(ToProto(description.layout).SerializeAsString());
  fetch_spec.want.set_use_layout_dtypes(true);
  if (fetch_spec.want.whole_model()) {
    FERRY_RETURN_IF_ERROR(CheckHasAllBuffers(options, rank));
    absl::flat_hash_set<absl::string_view> own;
    for (const TensorSpec& tensor : description.layout.tensors) own.insert(tensor.name);
    for (const TensorSpec& tensor : options.layout->tensors) {
      if (!own.contains(tensor.name)) fetch_spec.want.add_other_ranks_tensors(tensor.name);
    }
  }
  absl::flat_hash_map<int, int> first_writes;  // By the first entry of each tied set.
  auto& tied_names = *fetch_spec.want.mutable_tied_names();
  for (size_t i = 0; const int entry : description.entries) {
    const TensorSpec& buffer = description.layout.ranks[0].buffers[i++];
    if (const int first = ties[entry]; first != entry && options.layout == nullptr) {
      tied_names[into[entry].name] = into[first].name;
      tied_names[into[first].name] = into[entry].name;
    }
    FetchSpec::Write write = {entry, buffer.name, std::nullopt, IsAttentionScale(buffer)};
    if (!write.is_optional) {
      const auto [first, is_new] = first_writes.try_emplace(ties[entry], fetch_spec.writes.size());
      if (!is_new) write.first_tied = first->second;
    }
    fetch_spec.writes.push_back(std::move(write));
  }
  return absl::OkStatus();
}

// After loading, vLLM holds an FP8 weight as a transposed view. Where the matrix is square, its
// shape does not show that, and filling it would transpose the weight.
absl::Status CheckNotTransposed(const Weight& weight) {
  const auto* const array = std::get_if<Array>(&weight.tensor);
  if (array == nullptr || !IsFloat8(array->dtype) || array->shape.size() != 2 ||
      array->shape[0] != array->shape[1] || array->shape[0] < 2 || array->strides.size() != 2 ||
      array->strides[0] != 1 || LastPartOf(weight.name) != "weight") {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "%s is a transposed view of FP8, as vLLM leaves a weight after loading; give it as it is "
      "loaded, or its transpose",
      Quote(weight.name));
}

}  // namespace

absl::StatusOr<int> CheckFetchOptions(const FetchOptions& options) {
  for (const std::string& name : options.names) FERRY_RETURN_IF_ERROR(CheckName("name", name));
  for (const std::string& text : options.ignore) FERRY_RETURN_IF_ERROR(CheckName("pattern", text));
  FERRY_RETURN_IF_ERROR(CheckPatternCount("ignore", std::ssize(options.ignore)));
  if (options.into != nullptr) {
    if (options.dtype || !options.dtypes.empty() || options.device != "cpu") {
      return InvalidArgument("into's tensors have their own dtypes and devices; give neither");
    }
    for (const Weight& weight : *options.into) FERRY_RETURN_IF_ERROR(CheckNotTransposed(weight));
  }
  FERRY_RETURN_IF_ERROR(CheckCasts(options.dtypes, options.dtype, "or quantize"));
  if (options.layout == nullptr) return 0;
  const size_t size = options.layout->ranks.size();
  if (!options.rank && !options.group && size != 1) {
    return InvalidArgument("the layout has %d ranks; say which one this is", size);
  }
  const int rank = options.rank.value_or(options.group && size != 1 ? options.group->rank() : 0);
  FERRY_RETURN_IF_ERROR(CheckRankOf(*options.layout, rank));
  return rank;
}

absl::StatusOr<FetchSpec> FetchSpec::Of(const FetchOptions& options, const std::vector<int>& ties,
                                        int rank) {
  FetchSpec fetch_spec;
  fetch_spec.want.set_quantization(static_cast<v1::Quantization>(options.quantize));
  if (options.dtype) fetch_spec.want.set_dtype(ToProto(*options.dtype));
  for (const auto& [pattern, dtype] : options.dtypes) {
    v1::Want::DTypeChoice& choice = *fetch_spec.want.add_dtypes();
    choice.set_pattern(pattern);
    if (dtype) choice.set_dtype(ToProto(*dtype));
  }
  fetch_spec.want.mutable_ignore()->Add(options.ignore.begin(), options.ignore.end());
  if (options.layout != nullptr) {
    Layout own = {options.layout->tensors, {options.layout->ranks[rank]}};
    own.ranks[0].node = 0;
    FERRY_RETURN_IF_ERROR(CheckLayout(own));
    if (options.into == nullptr) fetch_spec.want.set_layout(ToProto(own).SerializeAsString());
    fetch_spec.want.set_whole_model(options.names.empty());
  }
  if (options.into != nullptr) {
    FERRY_RETURN_IF_ERROR(SpecInto(options, ties, rank, fetch_spec));
  } else {
    fetch_spec.want.mutable_names()->Add(options.names.begin(), options.names.end());
  }
  FERRY_RETURN_IF_ERROR(CheckFitsInMessage(fetch_spec.want.ByteSizeLong()));
  return fetch_spec;
}

std::string FetchSpec::KeyOf(const FetchOptions& options, const std::vector<int>& ties, int rank) {
  const StateDict none;
  std::string key =
      internal::KeyOf(options.into ? *options.into : none, ties, options.layout, rank);
  AppendToKey(key, options.dtypes, options.dtype);
  AppendToKey(key, options.names);
  AppendToKey(key, options.ignore);
  absl::StrAppend(&key, options.into ? "into" : "", static_cast<int>(options.quantize));
  return key;
}

}  // namespace ferry::internal
