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

// One stretch of a reduction. Its stages run in the order of these fields.
struct Window {
  Scratch& scratch;
  int64_t input_end = 0;  // It reads no byte of the inputs from this one on.
  ReduceKernel within;
  Messages partials;
  ReduceKernel across;
  Messages results;
  CopyKernel spread;
};

// Has the window send each node the partials of its parts, and combine those of this node's own
// into their destinations. `parts` is by node.
void ReduceAtOwners(const HostRound& round, const std::vector<std::vector<Part>>& parts,
                    Window& window);

// Runs the windows as a pipeline: while one's partials and an earlier one's results are on the
// wire, the kernels of the others run.
absl::Status RunWindows(const HostRound& round, int64_t count,
                        absl::FunctionRef<void(int64_t index, Window&)> plan);

}  // namespace ferry::server::host
