"""FP8 weights as engines take them: which are converted, and the scales that go with them."""

import itertools

import pytest
import torch

import tensorferry as ferry
from weight_harness import as_torch, assert_same, publish, quantized, quantized_in_parts

FP8 = torch.float8_e4m3fn
CONFIG = {"model_type": "qwen3_moe", "vocab_size": 64, "hidden_size": 256, "head_dim": 128}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
CONFIG |= {"intermediate_size": 512, "mlp_only_layers": [0]}
CONFIG |= {"num_experts": 2, "moe_intermediate_size": 256}
VLLM = ferry.layout(CONFIG, "vllm", tp=2)
# The rows of each logical part of a rank's matrices, as vLLM's layers count them.
PARTS = {"qkv_proj.weight": [256, 128, 128], "gate_up_proj.weight": [256, 256]}
PARTS |= {"w13_weight": [128, 128], "w2_weight": [256], "o_proj.weight": [256]}
PARTS |= {"down_proj.weight": [256]}


def random_weights(shapes):
    """Each tensor, and each block of it, has a magnitude of its own."""
    torch.manual_seed(0)
    return {
        name: torch.randn(shape) * torch.linspace(1, 9, shape[-1]) * (index + 1)
        for index, (name, shape) in enumerate(shapes.items())
    }


def checkpoint(kind=None):
    state = random_weights(ferry.layout(CONFIG, "hf").buffers(0))
    for name in [name for name in state if kind and name.endswith("_proj.weight")]:
        state |= quantized(name, state[name], kind)
    return state


def blank(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def as_vllm_loads(wide, kind):
    expected = dict(wide)
    for (name, weight), (end, rows) in itertools.product(wide.items(), PARTS.items()):
        if name.endswith(end):
            in_parts = kind == "fp8"
            expected |= (
                quantized_in_parts(name, weight, rows) if in_parts else quantized(name, weight)
            )
    return expected


@pytest.mark.parametrize("stacked", [False, True])
def test_fp8_has_a_scale_for_each_of_vllms_parts(trainer, reader, model, stacked):
    publish([trainer] * 3, model, random_weights(VLLM.tensors) if stacked else checkpoint(), 1)
    for rank in range(2):
        own = {"layout": VLLM, "rank": rank}
        expected = as_vllm_loads(as_torch(trainer.fetch(model, **own)), "fp8")
        shapes = {tuple(v.shape) for name, v in expected.items() if name.endswith("_scale")}
        assert shapes == {(3,), (2,), (1,), (2, 2)}
        assert_same(as_torch(reader.fetch(model, quantize="fp8", **own)), expected)
        attention = "model.layers.0.self_attn.attn."
        expected |= {attention + name: torch.zeros(()) for name in ("_k_scale", "prob_scale")}
        into = blank(expected)
        assert_same(reader.fetch(model, into=into, quantize="fp8", **own).tensors, expected)


def test_the_scales_in_into_say_how_many_parts_there_are(trainer, reader, model):
    shapes = {"qkv_proj.weight": (12, 8), "experts.gate_up_proj": (3, 10, 8), "o.weight": (8, 8)}
    publish([trainer] * 2, model, state := random_weights(shapes), 1)
    one_each = {k: v for name in state for k, v in quantized(name, state[name], "fp8").items()}
    parts = one_each | quantized_in_parts("experts.gate_up_proj", state["experts.gate_up_proj"], 5)
    parts["qkv_proj.weight_scale"] = one_each["qkv_proj.weight_scale"].repeat(3)
    for expected in one_each, parts:
        assert_same(reader.fetch(model, into=blank(expected), quantize="fp8").tensors, expected)

    for change, phrase in [
        ({"o.weight_scale": torch.zeros(3)}, r"'o.weight_scale' that is float32\[1\]"),
        ({"o.weight_scale": torch.zeros(1).half()}, "that is float32"),
        ({"o.weight": torch.zeros(8, 8, dtype=FP8).T}, "as vLLM leaves a weight after loading"),
        ({"qkv_proj.weight": torch.zeros(12, 8, dtype=FP8).T}, r"shape \[12,8\], and not"),
    ]:
        with pytest.raises(ferry.InvalidArgument, match=phrase):
            reader.fetch(model, into=blank(parts) | change, quantize="fp8")


@pytest.mark.parametrize("stacked", [False, True])
def test_published_block_scales_are_cut_and_fused_with_their_weights(
    trainer, reader, model, stacked
):
    publish([trainer], model, checkpoint(), 1)
    wide = [as_torch(trainer.fetch(model, layout=VLLM, rank=rank)) for rank in range(2)]
    whole = as_torch(trainer.fetch(model, layout=ferry.layout(CONFIG, "fsdp2")))
    for name in [name for name in whole if name.endswith(("_proj", "_proj.weight"))]:
        whole |= quantized(name, whole[name])
    publish([trainer] * 2, model, whole if stacked else checkpoint("fp8_block"), 2)
    for rank in range(2):
        expected, own = as_vllm_loads(wide[rank], "fp8_block"), {"layout": VLLM, "rank": rank}
        assert_same(as_torch(reader.fetch(model, **own)), expected)
        assert_same(reader.fetch(model, into=blank(expected), **own).tensors, expected)
        name = "model.layers.0.self_attn.qkv_proj.weight"
        two = {key: expected[key] for key in (name, name + "_scale_inv")}
        for names in [name], list(two):
            assert_same(as_torch(reader.fetch(model, names=names, **own)), two)
        bare = {key: value for key, value in blank(expected).items() if "_scale" not in key}
        with pytest.raises(ferry.InvalidArgument, match="nothing without its scales"):
            reader.fetch(model, into=bare, **own)
    hf = ferry.layout(CONFIG, "hf")
    assert_same(as_torch(reader.fetch(model, layout=hf)), checkpoint("fp8_block"))
    for spec in "vllm:tp=4", "zero3:dp=2":
        with pytest.raises(ferry.InvalidArgument, match="_scale_inv', .* cannot be cut"):
            reader.fetch(model, layout=ferry.layout(CONFIG, spec), rank=1)


@pytest.mark.parametrize("per_row", [False, True])
def test_other_published_scales_still_give_the_weights(trainer, reader, model, per_row):
    state, values = checkpoint("fp8"), {}
    for name in [name for name in state if name + "_scale" in state]:
        if per_row:
            state[name + "_scale"] = torch.rand(len(state[name]), 1)
        values[name] = state[name].float() * state[name + "_scale"]
    publish([trainer], model, checkpoint() | values, 1)
    expected = as_torch(reader.fetch(model, layout=VLLM, rank=1))
    publish([trainer], model, state, 2)
    assert_same(as_torch(reader.fetch(model, layout=ferry.layout(CONFIG, "hf"))), state)
    got = as_torch(reader.fetch(model, layout=VLLM, rank=1))
    for name, (end, rows) in itertools.product(expected, PARTS.items()):
        if name.endswith(end):
            codes, scales = got[name].float(), got[name + "_scale"]
            if not per_row:
                scales = scales.view(*codes.shape[:-2], len(rows), 1)
                scales = scales.repeat_interleave(torch.tensor(rows), -2)
            assert torch.equal(codes * scales, expected[name]), name


def test_codes_never_come_without_their_scales(trainer, model):
    state = quantized("w", torch.randn(4, 4))
    publish([trainer], model, state | {"other": torch.ones(1)}, 1)
    assert_same(as_torch(trainer.fetch(model, names=["w"])), state)
    assert_same(trainer.fetch(model, into=blank(state), names=["w"]).tensors, state)
    bare = blank({"w": state["w"]})
    with pytest.raises(ferry.InvalidArgument, match="its scales 'w_scale_inv'"):
        trainer.fetch(model, into=bare)
    with pytest.raises(ferry.InvalidArgument, match="bfloat16 would round"):
        trainer.fetch(model, into=bare | {"w_scale_inv": torch.zeros(1, 1).bfloat16()})
    assert_same(trainer.fetch(model, into=bare, ignore=["*_inv"]).tensors, {"w": state["w"]})
    with pytest.raises(ferry.InvalidArgument, match="_scale_inv'; give quantized weights"):
        trainer.publish(model, checkpoint("fp8_block"), 2, layout=ferry.layout(CONFIG, "hf"))


def converted(client, model, state, settings, **options):
    config = {"quantization_config": {"quant_method": "fp8"} | settings}
    publish([client], model, state, 1, metadata={"config": config})
    got = as_torch(client.fetch(model, **{"quantize": "fp8_block"} | options))
    return {name for name, tensor in got.items() if tensor.dtype == FP8}


def test_only_linear_weights_that_the_config_does_not_list_are_converted(trainer, model):
    never = [
        "shared",
        "embed_tokens.base_layer",
        "embeddings.0",
        "q.lora_A.default",
        "v_head.summary",
    ]
    never += [
        "lm_head.modules_to_save.default",
        "attention.relative_attention_bias",
        "router.layer",
    ]
    linear = ["m.1.attn.q", "m.11.attn.q", "m.1.mlp.gate_proj.base_layer", "m.visual.0.qkv"]
    state = {f"{module}.weight": torch.randn(2, 2) for module in never + linear}
    for settings, left in [
        ({}, []),
        ({"modules_to_not_convert": ["m.1", "mlp.gate"]}, [0, 2]),
        ({"ignored_layers": ["visual", "m.11.attn.q"]}, [1, 3]),
        ({"modules_to_not_convert": ["m.*.attn"], "ignored_layers": None}, [0, 1]),
        ({"ignore": ["re:.*qkv$", r"re:m\.11"], "weight_block_size": [128, 128]}, [1, 3]),
    ]:
        expected = {f"{module}.weight" for i, module in enumerate(linear) if i not in left}
        assert converted(trainer, model, state, settings) == expected


def test_a_fused_matrix_or_a_stack_is_left_alone_as_a_whole(trainer, model):
    def left(*modules):
        options = {"state": random_weights(VLLM.tensors), "layout": VLLM, "rank": 0}
        all_ = converted(trainer, model, settings={}, **options)
        some = converted(trainer, model, settings={"ignored_layers": modules}, **options)
        return sorted(name.removeprefix("model.layers.") for name in all_ - some)

    qkv = ["0.self_attn.qkv_proj.weight"]
    assert left(*[f"layers.0.self_attn.{part}_proj" for part in "qkv"]) == qkv
    assert left("model.layers.0.self_attn.qkv_proj") == qkv
    assert len(left("model.layers.1.mlp.experts.0.up_proj")) == 2
    with pytest.raises(ferry.InvalidArgument, match="k_proj.weight' unquantized, but not the rest"):
        left("k_proj")


@pytest.mark.parametrize(
    "settings, kind, phrase",
    [
        ({"quant_method": "awq"}, "fp8", 'quant_method "awq"'),
        ({"weight_block_size": [64, 64]}, "fp8_block", r"weight_block_size \[64,64\]"),
        ({"weight_block_size": [128, 128]}, "fp8", "quantize to fp8_block"),
        ({"activation_scheme": "static"}, "fp8", "static"),
        ({"scale_fmt": "ue8m0"}, "fp8_block", "ue8m0"),
        ({"ignored_layers": [3]}, "fp8", "ignored_layers 3"),
        ({"ignored_layers": ["re:(a|b)"]}, "fp8", "the pattern"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(trainer, model, settings, kind, phrase):
    state = {"q.weight": torch.randn(2, 2)}
    with pytest.raises(ferry.InvalidArgument, match=phrase):
        converted(trainer, model, state, settings, quantize=kind)
    assert_same(as_torch(trainer.fetch(model)), state)
    expected = quantized("q.weight", state["q.weight"], kind)
    assert_same(trainer.fetch(model, into=blank(expected), quantize=kind).tensors, expected)
