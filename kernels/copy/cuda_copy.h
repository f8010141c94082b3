// strided_copy.h, on a GPU.
#pragma once

#include "core/array.h"
#include "kernels/copy/segment_arguments.h"
#include "kernels/cuda/gpu.h"

namespace ferry::cuda {

// Copy an array's elements, in row-major order, to and from dense bytes that do not overlap it.
// Both are on the stream's GPU, with any alignment. A dense array takes a copy engine, not a
// kernel.
absl::Status Pack(Stream& stream, const Array& array, std::byte* dense);
absl::Status Unpack(Stream& stream, const std::byte* dense, const Array& array);

// The arguments that describe all of `whole`.
SegmentArguments RowsOf(const Array& whole);

}  // namespace ferry::cuda
