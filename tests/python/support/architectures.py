"""Tiny random models of many architectures, in sizes that vLLM's CPU kernels take."""

import tokenizers
import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

TOKENS = {"vocab_size": 500, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DENSE = TOKENS | {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 64,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
ROUTING = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
ROUTING |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EYES = {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}
EYES |= {"out_hidden_size": 128, "num_position_embeddings": 16}


def with_vision(text, sections, eyes=None, **rope):
    rope |= {"rope_type": "default", "rope_theta": 1e4}
    rope |= {"mrope_section": sections, "mrope_interleaved": True}
    kinds = ["image", "video", "vision_start", "vision_end"]
    return {
        "text_config": text | {"rope_parameters": rope},
        "vision_config": EYES | (eyes or {}),
    } | {f"{kind}_token_id": 490 + number for number, kind in enumerate(kinds)}


ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", DENSE | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", DENSE),
    "qwen3_moe": ("Qwen3MoeForCausalLM", DENSE | EXPERTS | {"num_experts": 4}),
    "mixtral": ("MixtralForCausalLM", DENSE | {"num_local_experts": 4}),
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        with_vision(DENSE | DELTA_NET, [2, 1, 1], partial_rotary_factor=0.25),
    ),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        with_vision(DENSE, [6, 5, 5], {"deepstack_visual_indexes": [0]}),
    ),
    "deepseek_v3": ("DeepseekV3ForCausalLM", DENSE | EXPERTS | LATENT | ROUTING),
    "gemma3": ("Gemma3ForCausalLM", DENSE),
    "gpt_oss": ("GptOssForCausalLM", DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt2": ("GPT2LMHeadModel", TOKENS | {"n_embd": 128, "n_layer": 2, "n_head": 4}),
    "gpt_neox": ("GPTNeoXForCausalLM", DENSE | {"num_key_value_heads": 4}),
    "phi3": ("Phi3ForCausalLM", DENSE),
}


def new_model(architecture, seed=0, **changes):
    name, settings = ARCHITECTURES[architecture]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings | changes)).eval()
    randomize(model, seed)
    return model


@torch.no_grad()
def randomize(model, seed):
    """No two tensors are alike, not even the norms and biases."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = 0.1 * torch.randn(tensor.shape, generator=generator)
            tensor.copy_(noise + ("norm" in name or ".ln_" in name))


def new_tokenizer():
    """A token for each of the words w0 to w499, and a chat template."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(500)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2")
    tokenizer.chat_template = (
        "{% for message in messages %}w1 {{ message.content }} w3 {% endfor %}"
    )
    return tokenizer
