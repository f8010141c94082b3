"""A forward pass in plain PyTorch that uses shards as vLLM and Megatron do, rank by rank.

It knows the frameworks' names and rules by itself, and shares nothing with the product. Where they
would all-reduce or all-gather, it adds or joins the ranks' results.

    python sharded_forward.py MODEL_FOLDER SHARDS_FOLDER vllm tp=3
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F


class Forward:
    """What the two have in common. `ranks` are the state dicts, in the framework's order."""

    def __init__(self, config, ranks, tp=1, pp=1, ep=1):
        self.config, self.ranks, self.tp, self.pp, self.ep = config, ranks, tp, pp, ep
        self.is_gpt2 = config.model_type == "gpt2"
        self.heads = config.num_attention_heads
        self.kv_heads = getattr(config, "num_key_value_heads", self.heads)
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // self.heads
        self.used = set()

    def get(self, rank, name):
        self.used.add((rank, name))
        return self.ranks[rank][name].float() if name in self.ranks[rank] else None

    def unused(self):
        return {(r, name) for r, names in enumerate(self.ranks) for name in names} - self.used

    def shared(self, group, name):
        """A parameter that each of these ranks has whole."""
        first, *others = (self.get(rank, name) for rank in group)
        assert all(other is first or torch.equal(other, first) for other in others), name
        return first

    def norm(self, x, group, prefix):
        weight, bias = (self.shared(group, prefix + kind) for kind in ("weight", "bias"))
        if self.is_gpt2:
            return F.layer_norm(x, weight.shape, weight, bias, self.config.layer_norm_epsilon)
        return F.rms_norm(x, weight.shape, weight, self.config.rms_norm_eps)

    def columns(self, x, group, prefix):
        return [
            F.linear(x, self.get(r, prefix + "weight"), self.get(r, prefix + "bias")) for r in group
        ]

    def rows(self, xs, group, prefix):
        total = sum(
            F.linear(x, self.get(r, prefix + "weight")) for x, r in zip(xs, group, strict=True)
        )
        bias = self.shared(group, prefix + "bias")
        return total if bias is None else total + bias

    def activate(self, x):
        if self.is_gpt2:
            return F.gelu(x, approximate="tanh")
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    def mlp(self, x, group, first, second):
        return self.rows([self.activate(y) for y in self.columns(x, group, first)], group, second)

    def rotate(self, x):
        steps = torch.arange(0, self.head_size, 2) / self.head_size
        angles = torch.arange(len(x))[:, None] / self.config.rope_parameters["rope_theta"] ** steps
        angles = angles.repeat(1, 2)[:, None]
        low, high = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()

    def attend(self, q, k, v, group, q_norm, k_norm):
        """Of one rank's heads."""
        q, k, v = (x.reshape(len(x), -1, self.head_size) for x in (q, k, v))
        if self.config.model_type.startswith("qwen3"):
            q, k = self.norm(q, group, q_norm), self.norm(k, group, k_norm)
        if not self.is_gpt2:
            q, k = self.rotate(q), self.rotate(k)
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return mixed[0].transpose(0, 1).flatten(1)

    def mix(self, x, router, parts):
        """`parts` are each expert's number and two weights, or a rank's share of those."""
        chances, chosen = F.linear(x, router).softmax(-1).topk(self.config.num_experts_per_tok)
        if getattr(self.config, "norm_topk_prob", True):
            chances = chances / chances.sum(-1, keepdim=True)
        return sum(
            (chances * (chosen == expert)).sum(-1, keepdim=True)
            * F.linear(self.activate(F.linear(x, first)), second)
            for expert, first, second in parts
        )

    def vocabulary(self, group, name, multiple):
        """The ranks' rows, joined and without their padding."""
        parts = [self.get(rank, name) for rank in group]
        size = self.config.vocab_size
        assert all(len(part) * self.tp == -(-size // multiple) * multiple for part in parts)
        assert not torch.cat(parts)[size:].any(), "the padding is not zero"
        return torch.cat(parts)[:size]

    def is_sparse(self, layer):
        dense = getattr(self.config, "mlp_only_layers", None) or []
        return hasattr(self.config, "num_local_experts") and layer not in dense


class Vllm(Forward):
    def __init__(self, config, ranks, layers=None, **degrees):
        super().__init__(config, ranks, **degrees)
        self.dp = max(self.ep // self.tp, 1)
        count = config.num_hidden_layers
        longer = range(self.pp - 1 - count % self.pp, self.pp - 1)
        self.layers = layers or [count // self.pp + (stage in longer) for stage in range(self.pp)]
        self.grid = torch.arange(len(ranks)).view(self.dp, self.pp, self.tp)

    def attention(self, x, group, prefix):
        q_size = self.heads // self.tp * self.head_size
        kv_size = max(self.kv_heads // self.tp, 1) * self.head_size
        fused, out = ("c_attn.", "c_proj.") if self.is_gpt2 else ("qkv_proj.", "o_proj.")
        norms = prefix + "q_norm.", prefix + "k_norm."
        heads = [
            self.attend(*qkv.split([q_size, kv_size, kv_size], -1), group, *norms)
            for qkv in self.columns(x, group, prefix + fused)
        ]
        return self.rows(heads, group, prefix + out)

    def experts(self, x, group, stage, prefix):
        parts, count = [], self.config.num_local_experts
        owned = torch.arange(count).tensor_split(self.ep)
        for index, rank in enumerate(self.grid[:, stage].flatten().tolist()):
            w13, w2 = (
                self.get(rank, f"{prefix}experts.routed_experts.{w}_weight") for w in ("w13", "w2")
            )
            parts += zip(owned[index % self.ep], w13, w2, strict=True)
        return self.mix(x, self.shared(group, prefix + "gate.weight"), parts)

    def layer(self, x, group, stage, layer):
        if self.is_gpt2:
            p = f"transformer.h.{layer}."
            x = x + self.attention(self.norm(x, group, p + "ln_1."), group, p + "attn.")
            return x + self.mlp(
                self.norm(x, group, p + "ln_2."), group, p + "mlp.c_fc.", p + "mlp.c_proj."
            )
        p = f"model.layers.{layer}."
        x = x + self.attention(self.norm(x, group, p + "input_layernorm."), group, p + "self_attn.")
        y = self.norm(x, group, p + "post_attention_layernorm.")
        if not self.is_sparse(layer):
            return x + self.mlp(y, group, p + "mlp.gate_up_proj.", p + "mlp.down_proj.")
        block = "block_sparse_moe." if self.config.model_type == "mixtral" else "mlp."
        return x + self.experts(y, group, stage, p + block)

    def logits(self, tokens, replica):
        groups = self.grid[replica].tolist()
        embedding = "transformer.wte.weight" if self.is_gpt2 else "model.embed_tokens.weight"
        head = embedding if self.config.tie_word_embeddings else "lm_head.weight"
        final_norm = "transformer.ln_f." if self.is_gpt2 else "model.norm."

        def embed(group):
            x = self.vocabulary(group, embedding, 64)[tokens]
            return x + self.shared(group, "transformer.wpe.weight")[: len(x)] if self.is_gpt2 else x

        def project(x, group):
            return F.linear(self.norm(x, group, final_norm), self.vocabulary(group, head, 64))

        x = embed(groups[0])
        if self.config.model_type in ("gpt2", "mixtral"):  # Every stage builds the two ends.
            for group in groups:
                assert torch.equal(project(embed(group), group), project(x, groups[-1]))
        stages = [stage for stage, count in enumerate(self.layers) for _ in range(count)]
        for layer, stage in enumerate(stages):
            x = self.layer(x, groups[stage], stage, layer)
        return project(x, groups[-1])


class Megatron(Forward):
    def __init__(self, config, ranks, layers=None, dp=1, etp=None, vocab_multiple=128, **degrees):
        super().__init__(config, ranks, **degrees)
        self.dp, self.etp, self.multiple = dp, etp or self.tp, vocab_multiple * self.tp
        self.layers = layers or [config.num_hidden_layers // self.pp] * self.pp
        self.grid = torch.arange(len(ranks)).view(self.pp, dp, self.tp)

    def attention(self, x, group, prefix):
        x = self.norm(x, group, prefix + "linear_qkv.layer_norm_")
        outputs, heads = self.columns(x, group, prefix + "linear_qkv."), []
        sizes = [self.heads // self.kv_heads * self.head_size, self.head_size, self.head_size]
        sharing = max(self.tp // self.kv_heads, 1)
        for index, own in enumerate(outputs):
            if sharing > 1:  # It gathers all, and keeps its KV head and its part of the queries.
                own = torch.cat(outputs, -1).chunk(self.kv_heads, -1)[index // sharing]
            q, k, v = own.view(len(x), -1, sum(sizes)).split(sizes, -1)
            q = q.chunk(sharing, -1)[index % sharing]
            heads.append(
                self.attend(q, k, v, group, prefix + "q_layernorm.", prefix + "k_layernorm.")
            )
        return self.rows(heads, group, prefix + "linear_proj.")

    def experts(self, x, group, stage, prefix):
        local, results = self.config.num_local_experts // self.ep, []
        for replica in self.grid[stage].reshape(-1, self.ep, self.etp).tolist():
            parts = [
                (
                    index * local + i,
                    *(self.get(rank, f"{prefix}experts.linear_fc{n}.weight{i}") for n in "12"),
                )
                for index, ranks in enumerate(replica)
                for rank in ranks
                for i in range(local)
            ]
            results.append(self.mix(x, self.shared(group, prefix + "router.weight"), parts))
        assert all(torch.equal(result, results[0]) for result in results)
        return results[0]

    def logits(self, tokens, replica):
        groups, embedding = self.grid[:, replica].tolist(), "embedding.word_embeddings.weight"
        x = self.vocabulary(groups[0], embedding, self.multiple)[tokens]
        if self.is_gpt2:
            x = x + self.shared(groups[0], "embedding.position_embeddings.weight")[: len(x)]
        for stage, group in enumerate(groups):
            for number in range(self.layers[stage]):
                p = f"decoder.layers.{number}."
                x = x + self.attention(x, group, p + "self_attention.")
                if self.is_sparse(sum(self.layers[:stage]) + number):
                    y = self.norm(x, group, p + "pre_mlp_layernorm.")
                    x = x + self.experts(y, group, stage, p + "mlp.")
                else:
                    y = self.norm(x, group, p + "mlp.linear_fc1.layer_norm_")
                    x = x + self.mlp(y, group, p + "mlp.linear_fc1.", p + "mlp.linear_fc2.")
        is_shared = self.config.tie_word_embeddings and self.pp == 1
        head = self.vocabulary(
            groups[-1], embedding if is_shared else "output_layer.weight", self.multiple
        )
        return F.linear(self.norm(x, groups[-1], "decoder.final_layernorm."), head)


def largest_error(model, ranks, framework, **degrees):
    """Of any data-parallel replica's logits. Every tensor of every rank must have had a use."""
    tokens = torch.randint(
        model.config.vocab_size, [12], generator=torch.Generator().manual_seed(0)
    )
    forward = {"vllm": Vllm, "megatron": Megatron}[framework](model.config, ranks, **degrees)
    with torch.no_grad():
        expected = model(tokens[None]).logits[0]
        errors = [(forward.logits(tokens, i) - expected).abs().max() for i in range(forward.dp)]
    assert not forward.unused()
    return float(torch.stack(errors).max())


if __name__ == "__main__":
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    folder, shards, name, *options = sys.argv[1:]
    whole = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    loaded = [load_file(path) for path in sorted(Path(shards).glob("*.safetensors"))]
    given = {key: int(value) for key, value in (option.split("=") for option in options)}
    print("the logits differ by at most", largest_error(whole, loaded, name, **given))
