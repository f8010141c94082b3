// Where a version's tensors lie, from what each rank has said of its own shard.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "core/layout.h"

namespace ferry::server {

// A checked v1::PackedLayout.
struct ShardLayout {
  static absl::StatusOr<ShardLayout> Parse(std::string serialized);

  const RankLayout& rank() const { return layout.ranks[0]; }
  // Approximate memory use, in bytes.
  int64_t footprint() const { return 8 * std::ssize(serialized); }

  uint64_t id = 0;  // The checksum of `serialized`.
  std::string serialized;
  Layout layout;
  std::vector<int64_t> offsets;
  int64_t size_bytes = 0;  // Up to the end of the last buffer.
  absl::flat_hash_set<int> per_rank_tensors;
};

struct VersionLayout {
  // `nodes` is indexed by rank. Mismatch if ranks disagree on a tensor, or leave a gap in one.
  static absl::StatusOr<VersionLayout> Merge(uint64_t id,
                                             std::vector<std::shared_ptr<const ShardLayout>> shards,
                                             const std::vector<int>& nodes);

  // Approximate memory use in bytes, including the shards' layouts.
  int64_t footprint() const;

  uint64_t id = 0;
  std::vector<std::shared_ptr<const ShardLayout>> shards;  // By rank.
  Layout layout;
  absl::flat_hash_map<std::string, int> tensor_of_name;
  // For each tensor: itself, or an earlier one that has the same bytes on every rank.
  std::vector<int> tied_to;
  // These two leave out the version's small files.
  int64_t weight_count = 0;
  int64_t size_bytes = 0;
  // The tensors whose replicas may differ.
  absl::flat_hash_set<int> per_rank_tensors;
};

}  // namespace ferry::server
