#include "kernels/copy/segments.cuh"

namespace ferry::cuda {

FERRY_KERNEL(copy_strided, SegmentArguments) {
  CopySegments(arguments, [&](int64_t place) { return RowAt(arguments, place); });
}

}  // namespace ferry::cuda
