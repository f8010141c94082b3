// Internal: a state dict, described for the daemon.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/cpp/weights.h"

namespace ferry::internal {

DType DTypeOf(const Operand& operand);
Shape ShapeOf(const Operand& operand);
int64_t CountOf(const Operand& operand);
std::optional<Shard> ShardOf(const Weight& weight);

// Passes if the layout has this rank.
absl::Status CheckRankOf(const Layout& layout, int rank);

// Fails if a state dict's description of this size is too large to send.
absl::Status CheckFitsInMessage(size_t bytes);

// For each entry, the first entry with the same memory, dtype and shape: itself, unless tied.
std::vector<int> FindTies(const StateDict& state);

// A cache key. Two state dicts have the same key if they agree in names, dtypes, shapes, shards and
// ties, and in their rank's part of `layout`, if there is one.
std::string KeyOf(const StateDict& state, const std::vector<int>& ties, const Layout* layout,
                  int rank);

// Adds the options that select tensors by name to a key from KeyOf().
void AppendToKey(std::string& key, const std::vector<std::string>& names);
void AppendToKey(std::string& key, const std::vector<DTypeChoice>& choices,
                 std::optional<DType> fallback);

// A layout of one rank, and the entry that is each of its buffers.
struct Description {
  Layout layout;
  std::vector<int> entries;
};

// Adds entries to a description. Each is a buffer, and a part of the global tensor of its name.
// Further shards of a tensor get buffers with other names.
absl::StatusOr<Description> DescribeShards(const StateDict& state, const std::vector<int>& entries,
                                           Description description = {{.ranks = {{}}}});

// Each entry is one of a preset's buffers, or is tied to one, or has no elements. Tensors take
// their buffers' dtypes.
absl::StatusOr<Description> DescribeBuffers(const StateDict& state, const std::vector<int>& entries,
                                            const std::vector<int>& ties, const Layout& preset,
                                            int rank);

// Where a fetched copy has its buffers.
struct Contents {
  static absl::StatusOr<Contents> Parse(const std::string& packed_layout, int64_t size_bytes);

  std::vector<TensorSpec> buffers;
  std::vector<int64_t> offsets;
  absl::flat_hash_map<std::string, int> index_of_name;
};

}  // namespace ferry::internal
