#include "client/cpp/packing.h"

#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/state_dict.h"
#include "core/rounding.h"
#include "core/text.h"
#include "plan/transfer_wire.h"

namespace ferry::internal {
namespace {

absl::StatusOr<Description> Describe(const StateDict& state, const std::vector<int>& ties,
                                     const PublishOptions& options) {
  std::vector<int> all(state.size());
  std::iota(all.begin(), all.end(), 0);
  if (options.layout == nullptr) return DescribeShards(state, all);
  FERRY_ASSIGN_OR_RETURN(Description description,
                         DescribeBuffers(state, all, ties, *options.layout, options.rank));
  const std::vector<TensorSpec>& needed = options.layout->ranks[options.rank].buffers;
  const std::vector<TensorSpec>& given = description.layout.ranks[0].buffers;
  const auto lacking =
      std::ranges::mismatch(needed, given, {}, &TensorSpec::name, &TensorSpec::name);
  if (lacking.in1 == needed.end()) return description;
  return InvalidArgument("the state dict lacks %s, which rank %d of the layout has; check both",
                         Quote(lacking.in1->name), options.rank);
}

}  // namespace

absl::Status CheckPackingOptions(const PublishOptions& options) {
  if (options.dtype && !IsModelFloat(*options.dtype)) {
    return InvalidArgument(
        "the dtype is %s; give float32, float16 or bfloat16, and have readers "
        "quantize",
        NameOf(*options.dtype));
  }
  if (options.layout == nullptr) return absl::OkStatus();
  if (options.size != std::ssize(options.layout->ranks)) {
    return InvalidArgument("the size is %d, and the layout has %d ranks; give the same",
                           options.size, options.layout->ranks.size());
  }
  return CheckRankOf(*options.layout, options.rank);
}

absl::StatusOr<Packing> Packing::Of(const StateDict& state, const std::vector<int>& ties,
                                    const PublishOptions& options) {
  constexpr int64_t kAlignment = 64;
  FERRY_ASSIGN_OR_RETURN(Description description, Describe(state, ties, options));
  Layout& layout = description.layout;
  for (std::vector<TensorSpec>* specs : {&layout.tensors, &layout.ranks[0].buffers}) {
    absl::flat_hash_set<absl::string_view> in_fp8;
    for (const TensorSpec& spec : *specs) {
      if (IsFloat8(spec.dtype)) in_fp8.insert(spec.name);
    }
    for (TensorSpec& spec : *specs) {
      const bool is_float = IsModelFloat(spec.dtype) || spec.dtype == DType::kFloat64;
      if (is_float && !in_fp8.contains(NameScaledBy(spec.name)))
        spec.dtype = options.dtype.value_or(spec.dtype);
    }
  }
  FERRY_RETURN_IF_ERROR(CheckLayout(layout));

  Packing packing;
  v1::PackedLayout proto;
  absl::flat_hash_map<int, int64_t> offsets;  // By the first of the tied.
  for (size_t i = 0; const TensorSpec& buffer : layout.ranks[0].buffers) {
    const int entry = description.entries[i++];
    const auto [offset, is_new] = offsets.try_emplace(ties[entry], packing.size_bytes);
    proto.add_offsets_bytes(offset->second);
    if (!is_new) continue;
    packing.slots.push_back({entry, packing.size_bytes, buffer.dtype});
    packing.size_bytes += RoundUp(buffer.bytes(), kAlignment);
    FERRY_RETURN_IF_ERROR(CheckShape({packing.size_bytes}));
  }
  *proto.mutable_layout() = ToProto(layout);
  packing.packed_layout = proto.SerializeAsString();
  FERRY_RETURN_IF_ERROR(CheckFitsInMessage(packing.packed_layout.size()));
  return packing;
}

std::string Packing::KeyOf(const StateDict& state, const std::vector<int>& ties,
                           const PublishOptions& options) {
  std::string key = internal::KeyOf(state, ties, options.layout, options.rank);
  absl::StrAppend(&key, options.dtype ? NameOf(*options.dtype) : "");
  return key;
}

}  // namespace ferry::internal
