#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/layout.h"
#include "model/config.h"

namespace ferry {

// Names in transformers.
inline constexpr char kHeadName[] = "lm_head.weight";
inline constexpr char kScoreName[] = "score.weight";  // A sequence classifier's head.
inline constexpr char kScalesSuffix[] = "_scale_inv";

// Whether a tensor looks like a trained parameter, as opposed to a module's buffer.
bool IsParameter(const TensorSpec& tensor);

// How tensor parallelism cuts a parameter.
enum class Split { kNone, kRows, kColumns, kVocabulary };

// One role's weight or bias, as the frameworks that split it see it: with a row for each output and
// a column for each input, for each expert.
struct Parameter {
  // `layer_number` is the framework's number for the layer, which may differ from `layer`.
  std::string NameIn(const std::string& pattern, int64_t layer_number, int64_t expert = 0) const;

  Role role = Role::kEmbedding;
  bool is_bias = false;
  int layer = -1;  // -1 if the parameter is outside the layers.
  Split split = Split::kNone;

  int64_t experts = 0;  // 0 unless the parameter belongs to experts.
  int64_t rows = 0;
  int64_t columns = 0;  // 0 for a vector.

  // Where the parameter lies in a global tensor, which other parameters may share.
  int tensor = 0;
  int64_t first_row = 0;
  bool transposed = false;
};

struct Model {
  // The family's tensors alone, all in the config's dtype.
  static absl::StatusOr<Model> Of(ModelConfig config);

  // With a classifier's head and the FP8 weights that the config calls for, but not their scales.
  // With a `dtype`, all tensors have that instead.
  static absl::StatusOr<Model> AsConfigured(ModelConfig config, std::optional<DType> dtype);

  absl::Span<const TensorSpec> extras() const {
    return absl::MakeSpan(tensors).subspan(first_extra);
  }

  bool HasFp8() const;

  // The size of the blocks of weights that share a scale.
  BlockSize block() const;

  // A role's name in `naming`, or else in transformers.
  const std::string& PatternOf(Role role, const Naming& naming) const;

  ModelConfig config;
  // The parameters of transformers' model, and then any *extras*, which the family does not know.
  std::vector<TensorSpec> tensors;
  int first_extra = 0;
  // For each tensor that comes with block scales, their dtype.
  std::map<int, DType> scales;
  // By layer, and then by role. A tied head is among them, and lies in the embedding's tensor.
  std::vector<Parameter> parameters;
};

}  // namespace ferry
