#pragma once

#include <map>

#include "server/weights/store/relayed_copy.h"
#include "server/weights/transfer/node_source.h"

namespace ferry::server {

using NodeSources = std::map<int, std::unique_ptr<NodeSource>>;  // By SourcePlan::node.

// Writes a resolved spec's buffers in `copy`, from several sources at once, except the tiles of
// nodes that are not in `node_sources`. `base` is as for Unpacker. Blocks.
//
// With `relayed`, each of its blocks is added as it is completed. Blocks that it has are kept:
// children may be reading them, so they are written only with the bytes that they have already.
//
// An FP8 block's scale depends on all its elements, wherever they are. So the sources first measure
// their parts of each block, and then convert them under the scales that result.
absl::Status Assemble(const ResolvedSpec& resolved, const std::vector<SourcePlan>& source_plans,
                      const NodeSources& node_sources, std::byte* copy, const std::byte* base,
                      RelayedCopy* relayed, std::atomic<int64_t>& received_bytes,
                      BlockingPool& threads, const std::stop_token& stop);

}  // namespace ferry::server
