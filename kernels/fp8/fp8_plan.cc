#include "kernels/fp8/fp8_plan.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"

namespace ferry {
namespace {

using Kind = ScaledFp8Step::Kind;

std::string Describe(const TensorView& view) { return FormatTensor(view.dtype, view.shape); }

bool IsUsable(float scale) { return std::isfinite(scale) && scale > 0; }

absl::Status BadScaleError(absl::string_view what, float scale) {
  return InvalidArgument("%s is %g; it must be finite and positive", what, scale);
}

// Also checks that the two can be converted.
absl::StatusOr<DType> ChooseFormat(const TensorView& source, const TensorView& destination,
                                   std::optional<DType> format) {
  const bool encode = IsModelFloat(source.dtype);
  const DType stored = encode ? destination.dtype : source.dtype;
  if ((!encode && !IsModelFloat(destination.dtype)) ||
      !(IsFloat8(stored) || stored == DType::kUInt8)) {
    return InvalidArgument(
        "cannot convert %s to %s; one must be float32, float16 or bfloat16, and "
        "the other uint8 or a float8 dtype",
        NameOf(source.dtype), NameOf(destination.dtype));
  }
  if (source.shape != destination.shape) {
    return InvalidArgument("cannot convert %s into %s; the shapes must be equal", Describe(source),
                           Describe(destination));
  }
  if (!format) return IsFloat8(stored) ? stored : DType::kFloat8E4M3FN;
  if (!IsFloat8(*format)) {
    return InvalidArgument("the format %s is not FP8; choose a float8 dtype", NameOf(*format));
  }
  if (IsFloat8(stored) && stored != *format) {
    return InvalidArgument("the format is %s but the tensor is %s; leave the format out",
                           NameOf(*format), NameOf(stored));
  }
  return *format;
}

absl::StatusOr<ScaledFp8Step> StepOf(Kind kind, const TensorView& wide, const TensorView& codes,
                                     const TensorView& scales, const Scaling& scaling,
                                     DType format) {
  FERRY_ASSIGN_OR_RETURN(const Shape shape, ShapeOfScales(wide.shape, scaling));
  // Checkpoints store a tensor's one scale as [] or as [1].
  const bool fits = scales.shape == shape || (shape.empty() && scales.numel() == 1);
  if (scales.dtype != DType::kFloat32 || !fits) {
    return InvalidArgument("the scales are %s; for %s with this axis or block, give %s",
                           Describe(scales), Describe(wide), FormatTensor(DType::kFloat32, shape));
  }
  return ScaledFp8Step{kind,         wide.dtype, GridOf(wide.shape, scaling),
                       wide.data,    codes.data, scales.data,
                       wide.numel(), format};
}

}  // namespace

void RunFp8(const Fp8Kernel& kernel, int64_t begin, int64_t end) {
  const int64_t width = SizeOf(kernel.conversion.wide);
  const int64_t in_width = kernel.encode ? width : 1;
  const int64_t out_width = kernel.encode ? 1 : width;
  const auto convert = kernel.encode ? EncodeFp8 : DecodeFp8;
  convert(kernel.conversion, kernel.in + begin * in_width, kernel.out + begin * out_width,
          end - begin, StoreHintFor(kernel.count * out_width));
}

absl::StatusOr<Fp8Kernel> PlanFp8(const TensorView& source, const TensorView& destination,
                                  std::optional<DType> format, float scale) {
  FERRY_ASSIGN_OR_RETURN(const DType chosen, ChooseFormat(source, destination, format));
  if (!IsUsable(scale)) return BadScaleError("the scale", scale);
  const bool encode = IsModelFloat(source.dtype);
  return Fp8Kernel{{(encode ? source : destination).dtype, chosen, scale},
                   encode,
                   source.data,
                   destination.data,
                   source.numel()};
}

absl::StatusOr<ScaledFp8Step> PlanFp8(const TensorView& source, const TensorView& destination,
                                      std::optional<DType> format, const TensorView& scales,
                                      const Scaling& scaling) {
  FERRY_ASSIGN_OR_RETURN(const DType chosen, ChooseFormat(source, destination, format));
  return IsModelFloat(source.dtype)
             ? StepOf(Kind::kEncode, source, destination, scales, scaling, chosen)
             : StepOf(Kind::kDecode, destination, source, scales, scaling, chosen);
}

absl::Status CheckScaleValues(absl::Span<const float> scales) {
  const auto bad = std::ranges::find_if_not(scales, IsUsable);
  if (bad == scales.end()) return absl::OkStatus();
  return BadScaleError(absl::StrCat("scale ", bad - scales.begin()), *bad);
}

absl::Status CheckFp8Options(bool has_scale, bool has_scales, bool has_axis) {
  if (has_scale && has_scales) return InvalidArgument("give a scale or scales, and not both");
  if (has_axis && !has_scales) return InvalidArgument("there is an axis but no scales; give both");
  return absl::OkStatus();
}

absl::StatusOr<std::array<ScaledFp8Step, 3>> PlanQuantize(const TensorView& wide,
                                                          const TensorView& codes,
                                                          const TensorView& scales,
                                                          const Scaling& scaling) {
  FERRY_ASSIGN_OR_RETURN(const ScaledFp8Step step, PlanDequantize(wide, codes, scales, scaling));
  std::array steps = {step, step, step};
  steps[0].kind = Kind::kMeasure;
  steps[1].kind = Kind::kDivide;
  steps[1].count = scales.numel();
  steps[2].kind = Kind::kEncode;
  return steps;
}

absl::StatusOr<ScaledFp8Step> PlanDequantize(const TensorView& wide, const TensorView& codes,
                                             const TensorView& scales, const Scaling& scaling) {
  if (!IsModelFloat(wide.dtype)) {
    return InvalidArgument("the values are %s; give float32, float16 or bfloat16",
                           NameOf(wide.dtype));
  }
  if ((codes.dtype != DType::kFloat8E4M3FN && codes.dtype != DType::kUInt8) ||
      codes.shape != wide.shape) {
    return InvalidArgument("the codes are %s; give %s, or uint8", Describe(codes),
                           FormatTensor(DType::kFloat8E4M3FN, wide.shape));
  }
  return StepOf(Kind::kDecode, wide, codes, scales, scaling, DType::kFloat8E4M3FN);
}

}  // namespace ferry
