#include "kernels/fp8/cuda_fp8.h"

#include "absl/strings/str_cat.h"
#include "kernels/cuda/convert_arguments.h"

extern "C" const char kFerryFp8Image[];
extern "C" const char kFerryScaledFp8Image[];

namespace ferry::cuda {
namespace {

absl::Status Launch(Stream& stream, DType from, DType to, const ConvertArguments& arguments) {
  return stream.Launch({kFerryFp8Image, absl::StrCat(NameOf(from), "_to_", NameOf(to))},
                       arguments.BlockCount(SizeOf(from), SizeOf(to)), &arguments);
}

}  // namespace

absl::Status EncodeFp8(Stream& stream, const Fp8Conversion& conversion, const std::byte* in,
                       std::byte* out, int64_t count) {
  return Launch(stream, conversion.wide, conversion.format,
                {in, out, count, conversion.scale, conversion.saturate});
}

absl::Status DecodeFp8(Stream& stream, const Fp8Conversion& conversion, const std::byte* in,
                       std::byte* out, int64_t count) {
  return Launch(stream, conversion.format, conversion.wide, {in, out, count, conversion.scale});
}

absl::Status RunScaledFp8(Stream& stream, const ScaledFp8Step& step) {
  using enum ScaledFp8Step::Kind;
  if (step.kind == kDivide) {
    return stream.Launch({kFerryScaledFp8Image, "divide"}, BlocksFor(step.count, 1), &step);
  }
  const absl::string_view wide = NameOf(step.wide_dtype), fp8 = NameOf(step.format);
  const std::string name = step.kind == kMeasure  ? absl::StrCat("measure_", wide)
                           : step.kind == kEncode ? absl::StrCat("scaled_", wide, "_to_", fp8)
                                                  : absl::StrCat("scaled_", fp8, "_to_", wide);
  // Elements that start within a word may span one more.
  const ConvertArguments extent = {.count = step.count == 0 ? 0 : step.count + kWordBytes};
  return stream.Launch({kFerryScaledFp8Image, name}, extent.BlockCount(SizeOf(step.wide_dtype), 1),
                       &step);
}

}  // namespace ferry::cuda
