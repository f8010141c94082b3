// The buffers that a fetch asks for, bound to a version's tensors.
#pragma once

#include <optional>
#include <vector>

#include "proto/weights.pb.h"
#include "server/weights/common/version_layout.h"

namespace ferry::server {

struct BufferSpec {
  static BufferSpec Whole(int tensor, const VersionLayout& version);

  TensorSpec spec;
  std::vector<Piece> pieces;  // Of the version's tensors.
  // The rows at which the reader's own pieces start, ascending: three for a fused QKV.
  std::vector<int64_t> part_starts;
  // The reader's buffer for its scales, if the layout has one that no piece fills.
  std::optional<TensorSpec> scales;
  bool is_vllms = false;  // Its layout fuses QKV as vLLM does.
};

// The version's tensor of this name, if any.
std::optional<int> FindTensor(absl::string_view name, const VersionLayout& version);

// The NotFound error for a missing tensor. It suggests the version's nearest name.
absl::Status LacksError(absl::string_view name, const VersionLayout& version);

// A name in `want.names` may be missing from the result, if it is that of a wanted buffer's scales.
absl::StatusOr<std::vector<BufferSpec>> ListBufferSpecs(const v1::Want& want,
                                                        const VersionLayout& version);

}  // namespace ferry::server
