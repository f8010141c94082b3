// cast.h, on a GPU. The results have the same bits.
#pragma once

#include "core/shape.h"
#include "kernels/cuda/gpu.h"

namespace ferry::cuda {

// Both tensors are on the stream's GPU.
absl::Status Cast(Stream& stream, const TensorView& from, const TensorView& to);

}  // namespace ferry::cuda
