#include "core/wire.h"
#include "server/ops/operands.h"
#include "server/ops/ops.h"

namespace ferry::server::ops {
namespace {

using Kind = ScaledFp8Step::Kind;

struct Operands {
  ScaledFp8Step Step(Kind kind) const {
    return {kind,
            wide.dtype,
            grid,
            wide.data(),
            codes.data(),
            scales.data(),
            (kind == Kind::kDivide ? scales : wide).numel()};
  }

  Tensor wide;
  Tensor codes;
  Tensor scales;
  ScaleGrid grid;
};

absl::StatusOr<Operands> Check(Tensor wide, Tensor codes, Tensor scales, const v1::Scaling& proto) {
  if (!IsModelFloat(wide.dtype)) {
    return InvalidArgument("the values are %s; give float32, float16 or bfloat16",
                           NameOf(wide.dtype));
  }
  if ((codes.dtype != DType::kFloat8E4M3FN && codes.dtype != DType::kUInt8) ||
      codes.shape != wide.shape) {
    return InvalidArgument("the codes are %s; give %s, or uint8", codes.ToString(),
                           FormatTensor(DType::kFloat8E4M3FN, wide.shape));
  }
  FERRY_RETURN_IF_ERROR(CheckSeparate(wide, codes));
  FERRY_ASSIGN_OR_RETURN(const ScaleGrid grid, CheckScales(wide, codes, scales, proto));
  return Operands{std::move(wide), std::move(codes), std::move(scales), grid};
}

template <typename Request>
absl::StatusOr<Operands> ResolveAll(Client& client, const Request& request, bool quantizing) {
  FERRY_ASSIGN_OR_RETURN(Tensor from, Resolve(client, request.source(), "the source"));
  FERRY_ASSIGN_OR_RETURN(Tensor to, Resolve(client, request.destination(), "the destination"));
  FERRY_ASSIGN_OR_RETURN(Tensor scales, Resolve(client, request.scales(), "the scales"));
  if (!quantizing) std::swap(from, to);
  return Check(std::move(from), std::move(to), std::move(scales), request.scaling());
}

}  // namespace

absl::StatusOr<Op> QuantizeFp8(const Caller& caller, v1::QuantizeFp8Request& request,
                               v1::QuantizeFp8Response&) {
  FERRY_ASSIGN_OR_RETURN(const Operands operands,
                         ResolveAll(*caller.client, request, /*quantizing=*/true));
  const auto& [wide, codes, scales, grid] = operands;
  Device& device = wide.device();
  Op op = {.reads = {wide},
           .writes = {codes, scales},
           .start = RunKernel(
               device, PrepareKernel{.data = scales.data(), .size = scales.bytes(), .zero = true})};
  for (const Kind kind : {Kind::kMeasure, Kind::kDivide, Kind::kEncode}) {
    RunLast(device, operands.Step(kind), op);
  }
  return op;
}

absl::StatusOr<Op> DequantizeFp8(const Caller& caller, v1::DequantizeFp8Request& request,
                                 v1::DequantizeFp8Response&) {
  FERRY_ASSIGN_OR_RETURN(const Operands operands,
                         ResolveAll(*caller.client, request, /*quantizing=*/false));
  return Op{.reads = {operands.codes, operands.scales},
            .writes = {operands.wide},
            .start = RunKernel(operands.wide.device(), operands.Step(Kind::kDecode))};
}

}  // namespace ferry::server::ops
