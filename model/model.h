#pragma once

#include <string>
#include <vector>

#include "core/layout.h"
#include "model/config.h"

namespace ferry {

// How tensor parallelism cuts a parameter.
enum class Split { kNone, kRows, kColumns, kVocabulary };

// One role's weight or bias, as the frameworks that split it see it: with a row for each output and
// a column for each input, for each expert.
struct Parameter {
  // `layer_number` is the layer's in the framework, which need not be its own.
  std::string NameIn(const std::string& pattern, int64_t layer_number, int64_t expert = 0) const;

  Role role = Role::kEmbedding;
  bool is_bias = false;
  int layer = -1;  // If it belongs to none.
  Split split = Split::kNone;

  int64_t experts = 0;  // 0 if it is no expert's.
  int64_t rows = 0;
  int64_t columns = 0;  // 0 for a vector.

  // Where it lies in a global tensor, which it may share with others.
  int tensor = 0;
  int64_t first_row = 0;
  bool transposed = false;
};

struct Model {
  static absl::StatusOr<Model> Of(ModelConfig config);

  // A role's name in `naming`, or else in transformers.
  const std::string& PatternOf(Role role, const Naming& naming) const;

  ModelConfig config;
  // The parameters of transformers' model. Each has the config's dtype, until that is changed.
  std::vector<TensorSpec> tensors;
  // By layer, and then by role. A tied head is among them, and lies in the embedding's tensor.
  std::vector<Parameter> parameters;
};

}  // namespace ferry
