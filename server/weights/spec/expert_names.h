// A checkpoint has tensors for each expert, while transformers *stacks* a layer's experts:
//
//   mlp.experts.gate_up_proj [E, 2I, H]   mlp.experts.N.gate_proj.weight, then up_proj [I, H]
//   mlp.experts.down_proj    [E, H, I]    mlp.experts.N.down_proj.weight [H, I]
//
// Mixtral's checkpoints say block_sparse_moe for mlp, and w1, w3 and w2 for the matrices. A reader
// may ask in either form, whichever was published.
#pragma once

#include <vector>

#include "server/weights/common/version_layout.h"

namespace ferry::server {

// For a piece of `own`, a tensor that the version lacks: pieces of the version's tensors that fill
// the same place. Empty if the version lacks the other form too.
absl::StatusOr<std::vector<Piece>> PiecesInOtherForm(const TensorSpec& own, const Piece& piece,
                                                     const VersionLayout& version);

// The version's tensors that are the other form of `name`, up to a stack of `expert_count`.
std::vector<int> TensorsInOtherForm(absl::string_view name, int64_t expert_count,
                                    const VersionLayout& version);

}  // namespace ferry::server
