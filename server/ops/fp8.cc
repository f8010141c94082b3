#include "core/wire.h"
#include "kernels/fp8/fp8_plan.h"
#include "server/ops/operands.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

struct Operands {
  Tensor source;
  Tensor destination;
  Tensor scales;
  Scaling scaling;
};

template <typename Request>
absl::StatusOr<Operands> ResolveAll(Client& client, const Request& request, bool has_scales) {
  Operands all;
  FERRY_ASSIGN_OR_RETURN(all.source, Resolve(client, request.source(), "the source"));
  FERRY_ASSIGN_OR_RETURN(all.destination,
                         Resolve(client, request.destination(), "the destination"));
  if (has_scales) {
    FERRY_ASSIGN_OR_RETURN(all.scales, Resolve(client, request.scales(), "the scales"));
    FERRY_ASSIGN_OR_RETURN(all.scaling, FromProto(request.scaling()));
  }
  return all;
}

absl::Status CheckAllSeparate(const Operands& all) {
  FERRY_RETURN_IF_ERROR(CheckSeparate(all.source, all.destination));
  FERRY_RETURN_IF_ERROR(Annotate(CheckSeparate(all.source, all.scales), "the scales"));
  return Annotate(CheckSeparate(all.destination, all.scales), "the scales");
}

// The scales are checked only when the op runs, since an earlier op may be the one that fills them.
absl::StatusOr<Op> ConvertUnderScales(const Caller& caller, const Operands& all,
                                      std::optional<DType> format) {
  const auto& [source, destination, scales, scaling] = all;
  FERRY_ASSIGN_OR_RETURN(const ScaledFp8Step step, PlanFp8(source.view(), destination.view(),
                                                           format, scales.view(), scaling));
  FERRY_RETURN_IF_ERROR(CheckAllSeparate(all));
  Device& device = source.device();
  Op op = {.reads = {source, scales}, .writes = {destination}};
  Tensor on_host = scales;
  if (device.id().is_gpu()) {
    FERRY_ASSIGN_OR_RETURN(on_host,
                           caller.client->tensors().Allocate({}, scales.dtype, scales.shape));
    op.writes.push_back(on_host);
  }
  const absl::Span values(reinterpret_cast<const float*>(on_host.data()), on_host.numel());
  op.start = [&threads = caller.node.threads, values](const Launcher&, Done done) {
    threads.Run([values, done = std::move(done)]() mutable { done(CheckScaleValues(values)); });
  };
  if (device.id().is_gpu()) RunFirst(device, CastKernel{scales.view(), on_host.view()}, op);
  RunLast(device, step, op);
  return op;
}

}  // namespace

absl::StatusOr<Op> ConvertFp8(const Caller& caller, v1::ConvertFp8Request& request,
                              v1::ConvertFp8Response&) {
  FERRY_RETURN_IF_ERROR(
      CheckFp8Options(request.has_scale(), request.has_scales(), request.has_scaling()));
  FERRY_ASSIGN_OR_RETURN(const Operands all,
                         ResolveAll(*caller.client, request, request.has_scales()));
  std::optional<DType> format;
  if (request.format() != v1::DTYPE_UNSPECIFIED) {
    FERRY_ASSIGN_OR_RETURN(format, FromProto(request.format()));
  }
  if (request.has_scales()) return ConvertUnderScales(caller, all, format);
  FERRY_ASSIGN_OR_RETURN(const Fp8Kernel kernel,
                         PlanFp8(all.source.view(), all.destination.view(), format,
                                 request.has_scale() ? request.scale() : 1));
  FERRY_RETURN_IF_ERROR(CheckSeparate(all.source, all.destination));
  return Op{.reads = {all.source},
            .writes = {all.destination},
            .start = RunKernel(all.source.device(), kernel)};
}

absl::StatusOr<Op> QuantizeFp8(const Caller& caller, v1::QuantizeFp8Request& request,
                               v1::QuantizeFp8Response&) {
  FERRY_ASSIGN_OR_RETURN(const Operands all,
                         ResolveAll(*caller.client, request, /*has_scales=*/true));
  const auto& [wide, codes, scales, scaling] = all;
  FERRY_ASSIGN_OR_RETURN(const auto steps,
                         PlanQuantize(wide.view(), codes.view(), scales.view(), scaling));
  FERRY_RETURN_IF_ERROR(CheckAllSeparate(all));
  Device& device = wide.device();
  Op op = {.reads = {wide},
           .writes = {codes, scales},
           .start = RunKernel(
               device, PrepareKernel{.data = scales.data(), .size = scales.bytes(), .zero = true})};
  for (const ScaledFp8Step& step : steps) RunLast(device, step, op);
  return op;
}

absl::StatusOr<Op> DequantizeFp8(const Caller& caller, v1::DequantizeFp8Request& request,
                                 v1::DequantizeFp8Response&) {
  FERRY_ASSIGN_OR_RETURN(const Operands all,
                         ResolveAll(*caller.client, request, /*has_scales=*/true));
  const auto& [codes, wide, scales, scaling] = all;
  FERRY_ASSIGN_OR_RETURN(const ScaledFp8Step step,
                         PlanDequantize(wide.view(), codes.view(), scales.view(), scaling));
  FERRY_RETURN_IF_ERROR(CheckAllSeparate(all));
  return Op{.reads = {codes, scales}, .writes = {wide}, .start = RunKernel(wide.device(), step)};
}

}  // namespace ferry::server::ops
