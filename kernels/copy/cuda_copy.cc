#include "kernels/copy/cuda_copy.h"

extern "C" const char kFerryCopyImage[];

namespace ferry::cuda {
namespace {

absl::Status CopyStrided(Stream& stream, const Array& array, std::byte* dense, bool packing) {
  SegmentArguments arguments = RowsOf(array);
  if (IsDense(array)) {
    return packing ? stream.Copy(dense, arguments.whole, array.nbytes())
                   : stream.Copy(arguments.whole, dense, array.nbytes());
  }
  arguments.packed = dense;
  arguments.packing = packing;
  return stream.Launch({kFerryCopyImage, "copy_strided"}, arguments.BlockCount(), &arguments);
}

}  // namespace

absl::Status Pack(Stream& stream, const Array& array, std::byte* dense) {
  return CopyStrided(stream, array, dense, /*packing=*/true);
}

absl::Status Unpack(Stream& stream, const std::byte* dense, const Array& array) {
  return CopyStrided(stream, array, const_cast<std::byte*>(dense), /*packing=*/false);
}

SegmentArguments RowsOf(const Array& whole) {
  SegmentArguments arguments = {.whole = static_cast<std::byte*>(whole.data),
                                .end = whole.nbytes(),
                                .row_bytes = SizeOf(whole.dtype)};
  for (const auto [size, stride] : MergedAxes(whole)) {
    if (arguments.rows.count == 0 && stride == arguments.row_bytes) {
      arguments.row_bytes *= size;
    } else {
      arguments.rows.AddOuter(size, stride);
    }
  }
  return arguments;
}

}  // namespace ferry::cuda
