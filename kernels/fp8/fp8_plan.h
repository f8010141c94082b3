// Checks the operands of an FP8 op, and gives its kernels. The daemon and a local client both run
// these. The caller checks that the operands lie on one device, and apart.
#pragma once

#include <array>
#include <optional>

#include "absl/types/span.h"
#include "core/scale_grid.h"
#include "core/shape.h"
#include "kernels/fp8/fp8.h"
#include "kernels/fp8/scaled_fp8_step.h"

namespace ferry {

// One call of EncodeFp8() or DecodeFp8().
struct Fp8Kernel {
  Fp8Conversion conversion;
  bool encode = true;
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  int64_t count = 0;
};

// Converts elements [begin, end) on the host.
void RunFp8(const Fp8Kernel& kernel, int64_t begin, int64_t end);

// The dtypes give the direction. With no `format`, it is that of the FP8 side, or E4M3FN for uint8.
absl::StatusOr<Fp8Kernel> PlanFp8(const TensorView& source, const TensorView& destination,
                                  std::optional<DType> format, float scale);

// The scales' values must pass CheckScaleValues() before the step runs.
absl::StatusOr<ScaledFp8Step> PlanFp8(const TensorView& source, const TensorView& destination,
                                      std::optional<DType> format, const TensorView& scales,
                                      const Scaling& scaling);
absl::Status CheckScaleValues(absl::Span<const float> scales);

// Refuses options that do not go together.
absl::Status CheckFp8Options(bool has_scale, bool has_scales, bool has_axis);

// The scales must be zeroed before the steps run, in turn.
absl::StatusOr<std::array<ScaledFp8Step, 3>> PlanQuantize(const TensorView& wide,
                                                          const TensorView& codes,
                                                          const TensorView& scales,
                                                          const Scaling& scaling);

absl::StatusOr<ScaledFp8Step> PlanDequantize(const TensorView& wide, const TensorView& codes,
                                             const TensorView& scales, const Scaling& scaling);

}  // namespace ferry
