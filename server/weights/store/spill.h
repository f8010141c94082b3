// Spilling serves a reader that is slower than the trainer, on a node with room for only `keep` + 1
// versions: the shards move to files, so the trainer gets the memory and the reader can finish.
#pragma once

#include <string>

#include "server/weights/common/held_shard.h"

namespace ferry::server {

// Copies the shard to an unnamed file in `folder`, which lasts as long as the result. Blocks.
absl::StatusOr<std::shared_ptr<HeldShard>> Spill(const HeldShard& shard, const std::string& folder,
                                                 Budget& budget, const std::stop_token& stop);

}  // namespace ferry::server
