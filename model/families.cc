// The names are those of transformers 5.27 and vLLM 0.35.
#include "model/family.h"

namespace ferry {
namespace {

using enum Role;

Naming Join(std::initializer_list<Naming> parts) {
  Naming all;
  for (const Naming& part : parts) all.insert(part.begin(), part.end());
  return all;
}

// Puts each name within a module of a Llama-like layer.
Naming InLayer(const std::string& module, Naming names) {
  for (auto& [role, name] : names) name = "model.layers.{layer}." + module + "." + name;
  return names;
}

Family Gpt2() {
  const std::string layer = "transformer.h.{layer}.";
  return {.model_type = "gpt2",
          .defaults = R"({"vocab_size": 50257, "n_embd": 768, "n_layer": 12, "n_head": 12,
                          "n_positions": 1024, "tie_word_embeddings": true})",
          .modules = {{kEmbedding, "transformer.wte.{kind}"},
                      {kPositions, "transformer.wpe.{kind}"},
                      {kAttentionNorm, layer + "ln_1.{kind}"},
                      {kQuery, layer + "attn.c_attn.{kind}"},
                      {kKey, layer + "attn.c_attn.{kind}"},
                      {kValue, layer + "attn.c_attn.{kind}"},
                      {kAttentionOut, layer + "attn.c_proj.{kind}"},
                      {kMlpNorm, layer + "ln_2.{kind}"},
                      {kUp, layer + "mlp.c_fc.{kind}"},
                      {kDown, layer + "mlp.c_proj.{kind}"},
                      {kFinalNorm, "transformer.ln_f.{kind}"},
                      {kHead, "lm_head.{kind}"}},
          .qkv_bias = Bias::kAlways,
          .out_bias = Bias::kAlways,
          .mlp_bias = Bias::kAlways,
          .norm_bias = Bias::kAlways,
          .transposed = true,
          .has_tp_plan = false,
          .vllm_repeats_ends = true};
}

std::vector<Family> MakeFamilies() {
  const Naming trunk = Join({{{kEmbedding, "model.embed_tokens.{kind}"},
                              {kAttentionNorm, "model.layers.{layer}.input_layernorm.{kind}"},
                              {kMlpNorm, "model.layers.{layer}.post_attention_layernorm.{kind}"},
                              {kFinalNorm, "model.norm.{kind}"},
                              {kHead, "lm_head.{kind}"}},
                             InLayer("self_attn", {{kQuery, "q_proj.{kind}"},
                                                   {kKey, "k_proj.{kind}"},
                                                   {kValue, "v_proj.{kind}"},
                                                   {kAttentionOut, "o_proj.{kind}"}})});
  const Naming head_norms =
      InLayer("self_attn", {{kQueryNorm, "q_norm.{kind}"}, {kKeyNorm, "k_norm.{kind}"}});
  const Naming mlp = InLayer(
      "mlp", {{kGate, "gate_proj.{kind}"}, {kUp, "up_proj.{kind}"}, {kDown, "down_proj.{kind}"}});
  const Naming experts = InLayer("mlp", {{kRouter, "gate.{kind}"},
                                         {kExpertGate, "experts.gate_up_proj"},
                                         {kExpertUp, "experts.gate_up_proj"},
                                         {kExpertDown, "experts.down_proj"}});
  const Naming fused =
      Join({InLayer("self_attn", {{kQuery, "qkv_proj.{kind}"},
                                  {kKey, "qkv_proj.{kind}"},
                                  {kValue, "qkv_proj.{kind}"}}),
            InLayer("mlp", {{kGate, "gate_up_proj.{kind}"}, {kUp, "gate_up_proj.{kind}"}})});
  const Naming fused_experts = {{kRouter, "gate.{kind}"},
                                {kExpertGate, "experts.routed_experts.w13_{kind}"},
                                {kExpertUp, "experts.routed_experts.w13_{kind}"},
                                {kExpertDown, "experts.routed_experts.w2_{kind}"}};
  return {
      Gpt2(),
      {.model_type = "llama",
       .defaults = R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
                       "num_hidden_layers": 32, "num_attention_heads": 32})",
       .modules = Join({trunk, mlp}),
       .in_vllm = fused,
       .qkv_bias = Bias::kConfigured,
       .out_bias = Bias::kConfigured,
       .mlp_bias = Bias::kConfigured},
      {.model_type = "mistral",
       .defaults = R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
                       "num_hidden_layers": 32, "num_attention_heads": 32,
                       "num_key_value_heads": 8})",
       .modules = Join({trunk, mlp}),
       .in_vllm = fused},
      {.model_type = "mixtral",
       .defaults = R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
                       "num_hidden_layers": 32, "num_attention_heads": 32,
                       "num_key_value_heads": 8, "num_experts": 8})",
       .modules = Join({trunk, experts}),
       .in_checkpoints = InLayer("block_sparse_moe", {{kRouter, "gate.{kind}"},
                                                      {kExpertGate, "experts.{expert}.w1.{kind}"},
                                                      {kExpertUp, "experts.{expert}.w3.{kind}"},
                                                      {kExpertDown, "experts.{expert}.w2.{kind}"}}),
       .in_vllm = Join({fused, InLayer("block_sparse_moe", fused_experts)}),
       .vllm_repeats_ends = true},
      {.model_type = "qwen2",
       .defaults = R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
                       "num_hidden_layers": 32, "num_attention_heads": 32,
                       "num_key_value_heads": 32})",
       .modules = Join({trunk, mlp}),
       .in_vllm = fused,
       .qkv_bias = Bias::kAlways},
      {.model_type = "qwen3",
       .defaults = R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
                       "num_hidden_layers": 32, "num_attention_heads": 32,
                       "num_key_value_heads": 32, "head_dim": 128})",
       .modules = Join({trunk, head_norms, mlp}),
       .in_vllm = fused,
       .qkv_bias = Bias::kConfigured,
       .out_bias = Bias::kConfigured},
      {.model_type = "qwen3_moe",
       .defaults = R"({"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
                       "num_hidden_layers": 24, "num_attention_heads": 32,
                       "num_key_value_heads": 4, "num_experts": 128,
                       "moe_intermediate_size": 768})",
       .modules = Join({trunk, head_norms, mlp, experts}),
       .in_checkpoints = InLayer("mlp.experts.{expert}", {{kExpertGate, "gate_proj.{kind}"},
                                                          {kExpertUp, "up_proj.{kind}"},
                                                          {kExpertDown, "down_proj.{kind}"}}),
       .in_vllm = Join({fused, InLayer("mlp", fused_experts)}),
       .qkv_bias = Bias::kConfigured,
       .out_bias = Bias::kConfigured},
  };
}

}  // namespace

const std::vector<Family>& Families() {
  static const auto* const kFamilies = new std::vector<Family>(MakeFamilies());
  return *kFamilies;
}

}  // namespace ferry
