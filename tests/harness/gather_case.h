#pragma once

#include "core/shape.h"

namespace ferry {

enum class Output { kEmptyList, kSizedList, kOneTensor };

// An all_gather of RandomBytes(size, seed + rank), which the trainer checks.
struct GatherCase {
  Shape shape;
  DType dtype = DType::kFloat32;
  Output output = Output::kOneTensor;
  bool sync_op = true;
  bool use_calc_stream = false;
  int seed = 10;
};

}  // namespace ferry
