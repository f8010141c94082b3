// What ops read and write.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "client/cpp/tensor.h"
#include "core/array.h"

namespace ferry {

// A Tensor is used in place, and so is a dense Array within a Mapping of a live one. Any other
// Array is staged: an input is copied when the call is made, and an output is written only once the
// op has succeeded, and before its task is done. A call waits for the client's earlier tasks that
// are still to write to its arrays. A local client runs a copy or an FP8 op itself if all its
// operands are such Arrays, on one device.
//
// An op on a GPU's Array, or on a Tensor that is mapped there, comes after the work in the caller's
// stream; see ConnectOptions::current_stream.
using Operand = std::variant<Tensor, Array>;

// One part for each rank, in rank order: a list, or one operand that has them back to back.
struct Parts {
  Parts(Tensor whole) : whole(std::move(whole)) {}
  Parts(Array whole) : whole(std::move(whole)) {}
  Parts(Operand whole, std::vector<int64_t> splits)
      : whole(std::move(whole)), splits(std::move(splits)) {}
  Parts(std::vector<Operand> list) : list(std::move(list)) {}
  Parts(const std::vector<Tensor>& list) : list(list.begin(), list.end()) {}
  Parts() = default;  // For the ranks on which the operand is ignored.

  std::optional<Operand> whole;
  // Each part's share of the first dimension of `whole`. Default: equally many elements.
  std::vector<int64_t> splits;
  std::vector<Operand> list;
};

}  // namespace ferry
