// Which weights become FP8 when the reader leaves the choice to us.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "core/layout.h"
#include "proto/weights.pb.h"

namespace ferry::server {

// Whether a global tensor is a matrix, or a stack of experts' matrices, that engines run in FP8.
// Embeddings, heads, routers, norms and adapters are not. It goes by the names that transformers
// and PEFT use.
bool IsLinearWeight(const TensorSpec& tensor);

// The `quantization_config` of the config in a version's metadata.
class QuantizationConfig {
 public:
  // The part of the metadata that matters, as JSON. Empty if there is none.
  static std::string TextIn(absl::string_view metadata);

  explicit QuantizationConfig(absl::string_view metadata);

  // Passes if an engine that reads this config can run the result.
  absl::Status CheckAllows(v1::Quantization quantization) const;

  // Whether the config leaves this weight unquantized. A stack is skipped if any expert in it is.
  bool Skips(absl::string_view name, bool is_stack) const;

  // The rows and columns of a scale's block, if the config gives them.
  const std::optional<std::array<int64_t, 2>>& block() const { return block_; }

 private:
  void AddSkipped(absl::string_view entry);

  std::string unsupported_;  // The first setting that we cannot honour.
  std::optional<std::array<int64_t, 2>> block_;
  absl::flat_hash_set<std::string> modules_;
  absl::flat_hash_set<std::string> stacks_;  // The modules whose experts `modules_` names apart.
  std::vector<std::string> patterns_;        // Matched against ".NAME.".
};

}  // namespace ferry::server
