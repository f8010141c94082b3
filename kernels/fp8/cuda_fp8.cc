#include "kernels/fp8/cuda_fp8.h"

#include "absl/strings/str_cat.h"
#include "kernels/cuda/convert_arguments.h"

extern "C" const char kFerryFp8Image[];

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

}  // namespace ferry::cuda
