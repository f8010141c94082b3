// The scales of a wanted buffer that is FP8, whether we convert it or it was published so.
#pragma once

#include <vector>

#include "server/weights/spec/buffer_spec.h"
#include "server/weights/spec/quantization_config.h"

namespace ferry::server {

// Without blocks, vLLM has a scale for each *part* of a fused matrix, such as its Q, K and V.
struct PartScales {
  // Requires a buffer of two or more dimensions. InvalidArgument if the reader's own buffer for the
  // scales does not fit.
  static absl::StatusOr<PartScales> Of(const BufferSpec& wanted);

  Shape shape;
  int64_t per_matrix = 1;
  // The first row of each part but the first. If empty, all of a matrix's scales are the same.
  std::vector<int64_t> cuts;
};

// For each buffer that was published as FP8, adds its published scales, cut and fused the same way,
// unless already wanted. InvalidArgument if they cannot be cut so, unless `want` ignores them.
absl::StatusOr<std::vector<BufferSpec>> WithPublishedScales(std::vector<BufferSpec> wanted,
                                                            const v1::Want& want,
                                                            const VersionLayout& version,
                                                            const QuantizationConfig& config);

// For a reader whose buffer for the scales is not `needed`.
absl::Status MisfitScalesError(const BufferSpec& wanted, const TensorSpec& needed);

}  // namespace ferry::server
