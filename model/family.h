// What sets one kind of model apart from another. families.cc has the table.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace ferry {

// What a parameter is for. Those between the positions and the final norm belong to a layer.
enum class Role {
  kEmbedding,
  kPositions,
  kAttentionNorm,
  kQuery,
  kKey,
  kValue,
  kQueryNorm,
  kKeyNorm,
  kAttentionOut,
  kMlpNorm,
  kGate,
  kUp,
  kDown,
  kRouter,
  kExpertGate,
  kExpertUp,
  kExpertDown,
  kFinalNorm,
  kHead,
};

// A framework's name for each role, in which {layer}, {expert} and {kind} stand for two numbers and
// for "weight" or "bias". Roles with one name are fused: joined along their outputs, in the order
// above. Experts whose name has no {expert} are stacked.
using Naming = std::map<Role, std::string>;

enum class Bias { kNever, kAlways, kConfigured };

struct Family {
  std::string model_type;
  // JSON: what transformers takes for the keys that config.json lacks.
  std::string defaults;

  // The parameters of transformers' model, which are the global tensors. It has no other roles.
  Naming modules;
  // Only the names that differ from `modules`.
  Naming in_checkpoints;
  Naming in_vllm;

  Bias qkv_bias = Bias::kNever;  // Configured by attention_bias, as is the next.
  Bias out_bias = Bias::kNever;
  Bias mlp_bias = Bias::kNever;  // Configured by mlp_bias.
  Bias norm_bias = Bias::kNever;

  // A layer's weights are [inputs, outputs], as in GPT-2's Conv1D.
  bool transposed = false;
  // transformers knows how to split it by tp.
  bool has_tp_plan = true;
  // vLLM gives each pipeline stage the embeddings, the final norm and the head.
  bool vllm_repeats_ends = false;
};

const std::vector<Family>& Families();

}  // namespace ferry
