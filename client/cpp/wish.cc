#include "client/cpp/wish.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/state_dict.h"
#include "core/scale_grid.h"
#include "core/text.h"
#include "core/wire.h"
#include "plan/transfer_wire.h"

namespace ferry::internal {
namespace {

// Those entries of `into` that are wanted, and for each that is to be quantized, that of its
// scales.
struct Selection {
  std::vector<int> entries;
  absl::flat_hash_map<int, int> scales;
};

absl::StatusOr<int> FindScales(const StateDict& into, int entry, bool in_blocks,
                               const absl::flat_hash_map<absl::string_view, int>& by_name) {
  const std::string name = into[entry].name + (in_blocks ? "_scale_inv" : "_scale");
  const Shape shape = ShapeOf(into[entry].tensor);
  if (shape.size() < 2) {
    return InvalidArgument("%s is no matrix, so it cannot be quantized; give it a wider dtype",
                           Quote(into[entry].name));
  }
  const Shape needed = in_blocks ? *ShapeOfScales(shape, {.block = {{kFp8Block, kFp8Block}}})
                                 : Shape(shape.begin(), shape.end() - 2);
  if (const auto found = by_name.find(name); found != by_name.end()) {
    const Operand& scales = into[found->second].tensor;
    const bool fits = ShapeOf(scales) == needed || (needed.empty() && CountOf(scales) == 1);
    if (fits && DTypeOf(scales) == DType::kFloat32) return found->second;
  }
  return InvalidArgument("%s is FP8, and needs its scales; give into a %s that is %s",
                         Quote(into[entry].name), Quote(name),
                         FormatTensor(DType::kFloat32, needed));
}

absl::StatusOr<Selection> Select(const FetchOptions& options) {
  const StateDict& into = *options.into;
  absl::flat_hash_map<absl::string_view, int> by_name;
  for (int i = 0; const Weight& weight : into) by_name[weight.name] = i++;
  for (const std::string& name : options.names) {
    if (by_name.contains(name)) continue;
    return InvalidArgument("into has no tensor %s; give names that it has", Quote(name));
  }
  Selection selection;
  absl::flat_hash_set<int> are_scales;
  for (int i = 0; options.quantize != Quantization::kNone && i < std::ssize(into); ++i) {
    if (DTypeOf(into[i].tensor) != DType::kFloat8E4M3FN) continue;
    FERRY_ASSIGN_OR_RETURN(
        selection.scales[i],
        FindScales(into, i, options.quantize == Quantization::kFp8Block, by_name));
    are_scales.insert(selection.scales[i]);
  }
  if (options.quantize != Quantization::kNone && are_scales.empty()) {
    return InvalidArgument(
        "into has no float8_e4m3fn tensor to quantize to; give its linear "
        "weights that dtype, each with its scales");
  }
  const absl::flat_hash_set<absl::string_view> names(options.names.begin(), options.names.end());
  for (int i = 0; i < std::ssize(into); ++i) {
    if (are_scales.contains(i) || (!names.empty() && !names.contains(into[i].name))) continue;
    selection.entries.push_back(i);
  }
  return selection;
}

absl::Status WishInto(const FetchOptions& options, const std::vector<int>& ties, int rank,
                      Wish& wish) {
  FERRY_ASSIGN_OR_RETURN(const Selection selection, Select(options));
  FERRY_ASSIGN_OR_RETURN(const Description description,
                         options.layout ? DescribeBuffers(*options.into, selection.entries, ties,
                                                          *options.layout, rank)
                                        : DescribeShards(*options.into, selection.entries));
  wish.want.set_layout(ToProto(description.layout).SerializeAsString());
  wish.want.set_use_layout_dtypes(true);
  absl::flat_hash_map<int, int> first_writes;  // By the first of the tied.
  const auto add = [&](int entry) {
    const auto [first, is_new] = first_writes.try_emplace(ties[entry], wish.writes.size());
    wish.writes.push_back({entry, is_new ? std::nullopt : std::optional(first->second)});
  };
  auto& tied_names = *wish.want.mutable_tied_names();
  for (const int entry : description.entries) {
    if (const int first = ties[entry]; first != entry && options.layout == nullptr) {
      tied_names[(*options.into)[entry].name] = (*options.into)[first].name;
      tied_names[(*options.into)[first].name] = (*options.into)[entry].name;
    }
    add(entry);
    if (selection.scales.contains(entry)) add(selection.scales.at(entry));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<int> CheckFetchOptions(const FetchOptions& options) {
  for (const std::string& name : options.names) FERRY_RETURN_IF_ERROR(CheckName("name", name));
  if (options.into != nullptr && (options.dtype || options.device != "cpu")) {
    return InvalidArgument("into's tensors have their own dtypes and devices; give neither");
  }
  if (options.layout == nullptr) return 0;
  const size_t size = options.layout->ranks.size();
  if (!options.rank && !options.group && size != 1) {
    return InvalidArgument("the layout has %d ranks; say which one this is", size);
  }
  const int rank = options.rank.value_or(options.group && size != 1 ? options.group->rank() : 0);
  FERRY_RETURN_IF_ERROR(CheckRankOf(*options.layout, rank));
  return rank;
}

absl::StatusOr<Wish> Wish::Of(const FetchOptions& options, const std::vector<int>& ties, int rank) {
  Wish wish;
  wish.want.set_quantization(static_cast<v1::Quantization>(options.quantize));
  if (options.dtype) wish.want.set_dtype(ToProto(*options.dtype));
  if (options.into != nullptr) {
    FERRY_RETURN_IF_ERROR(WishInto(options, ties, rank, wish));
  } else {
    wish.want.mutable_names()->Add(options.names.begin(), options.names.end());
    if (options.layout != nullptr) {
      Layout own = {options.layout->tensors, {options.layout->ranks[rank]}};
      own.ranks[0].node = 0;
      FERRY_RETURN_IF_ERROR(CheckLayout(own));
      wish.want.set_layout(ToProto(own).SerializeAsString());
    }
  }
  FERRY_RETURN_IF_ERROR(CheckFitsInMessage(wish.want.ByteSizeLong()));
  return wish;
}

std::string Wish::KeyOf(const FetchOptions& options, const std::vector<int>& ties, int rank) {
  const StateDict none;
  std::string key =
      internal::KeyOf(options.into ? *options.into : none, ties, options.layout, rank);
  absl::StrAppend(&key, options.into ? "into" : "", static_cast<int>(options.quantize),
                  options.dtype ? NameOf(*options.dtype) : "");
  for (const std::string& name : options.names) absl::StrAppend(&key, ",", name.size(), ":", name);
  return key;
}

}  // namespace ferry::internal
