#include "client/cpp/internal/weights/placeholders.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "client/cpp/internal/weights/state_dict.h"
#include "core/weight_names.h"

namespace ferry::internal {

absl::Status CheckNoPlaceholders(absl::string_view what, const StateDict& state,
                                 const std::vector<int>& entries, const RankLayout* rank) {
  absl::flat_hash_set<absl::string_view> empty_buffers;
  for (size_t i = 0; rank != nullptr && i < rank->buffers.size(); ++i) {
    const Shape& shape = rank->buffers[i].shape;
    if (std::ranges::count(shape, 0) > 0) empty_buffers.insert(rank->buffers[i].name);
  }
  std::vector<absl::string_view> names;
  bool has_weight = false;
  for (const int entry : entries) {
    const Weight& weight = state[entry];
    if (CountOf(weight.tensor) > 0 || empty_buffers.contains(weight.name)) continue;
    const std::optional<Shard> shard = ShardOf(weight);
    if ((shard ? shard->global_shape : ShapeOf(weight.tensor)) != Shape{0}) continue;
    names.emplace_back(weight.name);
    has_weight |= LastPartOf(weight.name) == "weight" || absl::StrContains(weight.name, "experts.");
  }
  if (!has_weight && 2 * names.size() <= entries.size()) return absl::OkStatus();
  return InvalidArgument(
      "%s has placeholders of the shape [0], as ZeRO-3 leaves them, for %s; give each parameter's "
      "ds_tensor with the zero3 layout, or gather the parameters first",
      what, FormatNames(names));
}

}  // namespace ferry::internal
