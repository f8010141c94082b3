#pragma once

#include <map>

#include "server/weights/transfer/supplier.h"

namespace ferry::server {

using Suppliers = std::map<int, std::unique_ptr<Supplier>>;  // By Leg::node.

// Writes every byte of a target's buffers in `copy`, from several suppliers at once. `base` is an
// earlier version's copy of the same target, or null. Blocks, and returns the bytes that came over
// the network.
//
// A block's scale depends on all its elements, wherever they are. So the suppliers first measure
// their parts of each block, and then convert them under the scales that result.
absl::StatusOr<int64_t> Assemble(const Target& target, const std::vector<Leg>& legs,
                                 const Suppliers& suppliers, std::byte* copy, const std::byte* base,
                                 BlockingPool& threads, const std::stop_token& stop);

}  // namespace ferry::server
