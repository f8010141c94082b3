#include <cmath>

#include <algorithm>
#include "absl/strings/str_cat.h"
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

absl::Status CheckScale(absl::string_view what, float scale) {
  if (std::isfinite(scale) && scale > 0) return absl::OkStatus();
  return InvalidArgument("%s is %g; it must be finite and positive", what, scale);
}

// The scales are checked only when the op runs, since an earlier op may be the one that fills them.
absl::StatusOr<Op> ConvertUnderScales(const Caller& caller, const v1::ConvertFp8Request& request,
                                      const Tensor& source, const Tensor& destination,
                                      DType format) {
  if (request.has_scale()) return InvalidArgument("give a scale or scales, and not both");
  const bool encode = IsModelFloat(source.dtype);
  const Tensor& wide = encode ? source : destination;
  FERRY_ASSIGN_OR_RETURN(const Tensor scales,
                         Resolve(*caller.client, request.scales(), "the scales"));
  FERRY_ASSIGN_OR_RETURN(const ScaleGrid grid, CheckScales(wide, encode ? destination : source,
                                                           scales, request.scaling()));
  Device& device = wide.device();
  Op op = {.reads = {source, scales}, .writes = {destination}};
  Tensor on_host = scales;
  if (device.id().is_gpu()) {
    FERRY_ASSIGN_OR_RETURN(on_host,
                           caller.client->tensors().Allocate({}, scales.dtype, scales.shape));
    op.writes.push_back(on_host);
  }
  const absl::Span values(reinterpret_cast<const float*>(on_host.data()), on_host.numel());
  op.start = [&threads = caller.node.threads, values](const Launcher&, Done done) {
    threads.Run([values, done = std::move(done)]() mutable {
      const auto bad =
          std::ranges::find_if(values, [](float one) { return !CheckScale("", one).ok(); });
      done(bad == values.end() ? absl::OkStatus()
                               : CheckScale(absl::StrCat("scale ", bad - values.begin()), *bad));
    });
  };
  if (device.id().is_gpu()) RunFirst(device, CastKernel{scales.view(), on_host.view()}, op);
  using enum ScaledFp8Step::Kind;
  RunLast(
      device,
      ScaledFp8Step{encode ? kEncode : kDecode, wide.dtype, grid, wide.data(),
                    (encode ? destination : source).data(), scales.data(), wide.numel(), format},
      op);
  return op;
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
  if (request.has_scales()) return ConvertUnderScales(caller, request, source, destination, format);
  if (request.has_scaling()) return InvalidArgument("there is an axis but no scales; give both");
  const float scale = request.has_scale() ? request.scale() : 1;
  FERRY_RETURN_IF_ERROR(CheckScale("the scale", scale));

  const Fp8Kernel kernel = {
      {wide, format, scale}, encode, source.data(), destination.data(), source.numel()};
  return Op{
      .reads = {source}, .writes = {destination}, .start = RunKernel(source.device(), kernel)};
}

}  // namespace ferry::server::ops
