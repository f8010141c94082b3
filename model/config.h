#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/status.h"
#include "model/family.h"

namespace ferry {

using BlockSize = std::array<int64_t, 2>;  // Rows and columns.

// A quantization_config whose quant_method is fp8.
struct Fp8Config {
  // Whether the tensor of this name stays unquantized.
  bool Skips(const std::string& name) const;

  std::optional<BlockSize> block;  // Of the weights that share a scale. Default: all of a matrix.
  DType scale_dtype = DType::kFloat32;
  std::vector<std::string> skipped_modules;
};

// What a Hugging Face config.json says of a model's parameters.
struct ModelConfig {
  const Family* family = nullptr;
  DType dtype = DType::kFloat32;

  int64_t vocabulary = 0;
  int64_t positions = 0;  // The number of learnt position embeddings, if any.
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;
  int64_t layers = 0;
  std::vector<bool> has_experts;  // For each layer.

  // Each of these is 0 if no layer has it.
  int64_t intermediate = 0;
  int64_t experts = 0;
  int64_t expert_intermediate = 0;

  bool tied = false;  // The head is the embedding.
  bool attention_bias = false;
  bool mlp_bias = false;

  bool has_head = true;  // Whether there is an LM head. A classifier or a base model has none.
  int64_t labels = 0;    // Of a sequence classifier, such as a reward model.
  std::optional<Fp8Config> fp8;

  bool is_nested = false;  // It is the text_config of a larger model.
  // What the config has beyond all this, in words, such as "the vision_config".
  std::vector<std::string> unknown_parts;
};

// Takes the file's bytes. An error names the key, or the family or quantization and those that are
// known.
absl::StatusOr<ModelConfig> ParseModelConfig(absl::string_view bytes);

// The config in a form that transformers loads as a language model: plain UTF-8, not nested, and
// without nulls that transformers rejects. A config already in that form is returned unchanged.
absl::StatusOr<std::string> PlainConfig(absl::string_view bytes);

// `path` is the file, or as in checkpoint_files.h. An error names the file too.
absl::StatusOr<ModelConfig> ReadModelConfig(const std::string& path);

}  // namespace ferry
