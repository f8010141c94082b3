#pragma once

#include <map>

#include "server/weights/transfer/node_source.h"

namespace ferry::server {

using NodeSources = std::map<int, std::unique_ptr<NodeSource>>;  // By SourcePlan::node.

// Writes a resolved spec's buffers in `copy`, from several sources at once, except the tiles of
// nodes that are not in `node_sources`. `base` is as for Unpacker. Blocks.
//
// A block's scale depends on all its elements, wherever they are. So the sources first measure
// their parts of each block, and then convert them under the scales that result.
absl::Status Assemble(const ResolvedSpec& resolved, const std::vector<SourcePlan>& source_plans,
                      const NodeSources& node_sources, std::byte* copy, const std::byte* base,
                      std::atomic<int64_t>& received_bytes, BlockingPool& threads,
                      const std::stop_token& stop);

}  // namespace ferry::server
