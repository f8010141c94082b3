"""Tiny random models of every family, as transformers makes and saves them."""

import functools
import subprocess
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import tensorferry
from harness import PATIENCE

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

FERRY = str(Path(tensorferry.__file__).parent / "bin" / "ferry")

# With two KV heads on each of two ranks, the two orders of a fused QKV differ. The vocabulary
# leaves some ranks nothing but padding.
SIZES = {
    "vocab_size": 131,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
CONFIGS = {
    "llama": SIZES | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": SIZES | {"head_dim": 6, "num_key_value_heads": 2},
    "qwen2": SIZES,
    "qwen3": SIZES | {"head_dim": 8, "tie_word_embeddings": True},
    "mixtral": SIZES | {"num_local_experts": 6},
    "qwen3_moe": SIZES
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    | {"mlp_only_layers": [1]},
    "gpt2": {"vocab_size": 131, "n_embd": 32, "n_layer": 4, "n_head": 8, "n_positions": 16},
}
EXPERT_FAMILIES = ["mixtral", "qwen3_moe"]


def new_model(family, **changes):
    """No two parameters are alike, not even the norms and biases."""
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.3 if parameter.dim() > 1 else 1)
    return model


tiny_model = functools.cache(new_model)


def run_ferry(*arguments, **options):
    command = [FERRY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def reshard(source, destination, to, *more):
    """Returns each rank's tensors."""
    done = run_ferry("reshard", source, destination, "--to", to, *more)
    assert (done.returncode, done.stderr) == (0, "")
    return [load_file(path) for path in sorted(Path(destination).glob("*.safetensors"))]


def weights_of(folder):
    return (Path(folder) / "model.safetensors").read_bytes()
