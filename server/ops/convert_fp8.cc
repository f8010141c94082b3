#include <cmath>

#include "core/wire.h"
#include "server/ops/operands.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

absl::StatusOr<DType> ChooseFormat(v1::DType requested, DType stored) {
  if (requested == v1::DTYPE_UNSPECIFIED) return IsFloat8(stored) ? stored : DType::kFloat8E4M3FN;
  FERRY_ASSIGN_OR_RETURN(const DType format, FromProto(requested));
  if (!IsFloat8(format)) {
    return InvalidArgument("the format %s is not FP8; choose a float8 dtype", NameOf(format));
  }
  if (IsFloat8(stored) && stored != format) {
    return InvalidArgument("the format is %s but the tensor is %s; leave the format out",
                           NameOf(format), NameOf(stored));
  }
  return format;
}

}  // namespace

absl::StatusOr<Op> ConvertFp8(const Caller& caller, v1::ConvertFp8Request& request,
                              v1::ConvertFp8Response&) {
  FERRY_ASSIGN_OR_RETURN(const Tensor source,
                         Resolve(*caller.client, request.source(), "the source"));
  FERRY_ASSIGN_OR_RETURN(const Tensor destination,
                         Resolve(*caller.client, request.destination(), "the destination"));
  const bool encode = IsModelFloat(source.dtype);
  const DType wide = encode ? source.dtype : destination.dtype;
  const DType narrow = encode ? destination.dtype : source.dtype;
  if (!IsModelFloat(wide) || !(IsFloat8(narrow) || narrow == DType::kUInt8)) {
    return InvalidArgument(
        "cannot convert %s to %s; one must be float32, float16 or bfloat16, and "
        "the other uint8 or a float8 dtype",
        NameOf(source.dtype), NameOf(destination.dtype));
  }
  if (source.shape != destination.shape) {
    return InvalidArgument("cannot convert %s into %s; the shapes must be equal", source.ToString(),
                           destination.ToString());
  }
  FERRY_RETURN_IF_ERROR(CheckSeparate(source, destination));
  FERRY_ASSIGN_OR_RETURN(const DType format, ChooseFormat(request.format(), narrow));
  const float scale = request.has_scale() ? request.scale() : 1;
  if (!std::isfinite(scale) || scale <= 0) {
    return InvalidArgument("the scale is %g; it must be finite and positive", scale);
  }

  const Fp8Kernel kernel = {
      {wide, format, scale}, encode, source.data(), destination.data(), source.numel()};
  return Op{
      .reads = {source}, .writes = {destination}, .start = RunKernel(source.device(), kernel)};
}

}  // namespace ferry::server::ops
