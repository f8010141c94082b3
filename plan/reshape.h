// DeepSpeed's 3D reshape: which ZeRO optimizer files does each rank of a smaller job read?
//
// A job with degrees (pp, tp, dp) saves one *file* per rank, numbered
//
//   file = (dp_rank * pp + pp_rank) * tp + tp_rank.
//
// That is not the process rank, in which pp varies slowest. A *map* gives each target rank a list
// of source files, in the order in which it concatenates them. Every file is in exactly one list.
// A map says nothing about tensors, and is no plan for moving weights.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/status.h"

namespace ferry {

struct Topology {
  // "pp=2,tp=4", in any order. An omitted degree is 1.
  static absl::StatusOr<Topology> Parse(absl::string_view text);
  std::string ToString() const;

  int32_t pp = 1;
  int32_t tp = 1;
  int32_t dp = 1;
};

// Indexed [dp][pp][tp] by target rank.
using ReshapeMap = std::vector<std::vector<std::vector<std::vector<int32_t>>>>;

// OK exactly when PlanReshape succeeds. Otherwise InvalidArgument, naming the axis and the reason.
absl::Status CheckReshape(const Topology& source, const Topology& target);

// Equal to DeepSpeed's map, except that a pp which does not divide the source's is refused:
// there DeepSpeed puts parts of one pipeline stage on different stages.
absl::StatusOr<ReshapeMap> PlanReshape(const Topology& source, const Topology& target);

}  // namespace ferry
