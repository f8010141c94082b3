#include "kernels/cast/cuda_cast.h"

#include "absl/strings/str_cat.h"
#include "core/array.h"
#include "core/cast_check.h"
#include "kernels/cast/cast_arguments.h"
#include "kernels/copy/cuda_copy.h"
#include "kernels/cuda/convert_arguments.h"
#include "kernels/fp8/cuda_fp8.h"

extern "C" const char kFerryCastImage[];

namespace ferry::cuda {
namespace {

Array Broadcast(const TensorView& from, const Shape& shape) {
  Array array = {from.data, from.dtype, shape, std::vector<int64_t>(shape.size())};
  int64_t stride = 1;
  for (size_t i = 1; i <= from.shape.size(); ++i) {
    const int64_t size = from.shape[from.shape.size() - i];
    if (size != 1) array.strides[shape.size() - i] = stride;
    stride *= size;
  }
  return array;
}

}  // namespace

absl::Status Cast(Stream& stream, const TensorView& from, const TensorView& to) {
  FERRY_RETURN_IF_ERROR(CheckCast(from.dtype, to.dtype));
  const int64_t count = to.numel();
  const Array source = Broadcast(from, to.shape);
  if (from.dtype == to.dtype) return Pack(stream, source, to.data);

  if (IsDense(source) && IsModelFloat(from.dtype) && IsModelFloat(to.dtype)) {
    const ConvertArguments arguments = {from.data, to.data, count};
    return stream.Launch(
        {kFerryCastImage, absl::StrCat(NameOf(from.dtype), "_to_", NameOf(to.dtype))},
        arguments.BlockCount(SizeOf(from.dtype), SizeOf(to.dtype)), &arguments);
  }
  if (IsDense(source) && IsModelFloat(from.dtype) && IsFloat8(to.dtype)) {
    const bool saturate = to.dtype == DType::kFloat8E4M3FN;
    return EncodeFp8(stream, {from.dtype, to.dtype, 1, saturate}, from.data, to.data, count);
  }
  if (IsDense(source) && IsFloat8(from.dtype) && IsModelFloat(to.dtype)) {
    return DecodeFp8(stream, {to.dtype, from.dtype}, from.data, to.data, count);
  }

  CastArguments arguments = {.from = from.dtype,
                             .to = to.dtype,
                             .from_width = static_cast<int>(SizeOf(from.dtype)),
                             .to_width = static_cast<int>(SizeOf(to.dtype)),
                             .in = from.data,
                             .out = to.data,
                             .count = count};
  for (const auto [size, stride] : MergedAxes(source)) arguments.source.AddOuter(size, stride);
  return stream.Launch({kFerryCastImage, "cast_any"},
                       BlocksFor(count, CastArguments::kStepsPerThread), &arguments);
}

}  // namespace ferry::cuda
