// For the collectives that reduce. Each node first combines its own ranks, in rank order, into a
// *partial*. The partials are then combined in node order, so the bits of a result depend only on
// the inputs and on which ranks share a node.
#pragma once

#include "server/comm/host/host_round.h"

namespace ferry::server::host {

using Part = ReduceKernel::Part;

// A partial travels in the tensors' dtype, unless that could spoil a result that fits. A node's sum
// or product may leave the range of float16 or FP8 where the total does not, and so travels as
// float32. bfloat16 has that range already. An extreme, or a lone rank's input, is exact as it is.
DType PartialDType(const HostRound& round);

ReduceKernel IntoPartials(const HostRound& round);

ReduceKernel IntoResults(const HostRound& round, DType from);

int64_t CountOf(const HostRound& round, int input);

// The elements that a part may have in a step with `part_count` of them.
int64_t LongestPart(const HostRound& round, int64_t part_count);

// Up to `longest` elements from `begin` of each local rank's input number `input`, bound for the
// outputs of `receivers`.
Part Cut(const HostRound& round, int input, absl::Span<const RankBuffers> receivers, int64_t begin,
         int64_t longest);

// Sends each node the partials of its parts, and combines those of this node's own into their
// destinations. `parts` is by node.
absl::Status ReduceAtOwners(const HostRound& round, const std::vector<std::vector<Part>>& parts);

}  // namespace ferry::server::host
