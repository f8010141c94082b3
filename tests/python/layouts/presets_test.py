"""Layouts, against transformers, FSDP2 and a forward pass from the shards."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import tensorferry as ferry
from harness import TORCHRUN, output_of, started
from models import CONFIGS, EXPERT_FAMILIES, SIZES, new_model, reshard, tiny_model, weights_of
from sharded_forward import largest_error

LLAMA = SIZES | {"model_type": "llama"}


def spec_of(preset, degrees):
    options = {k: "+".join(map(str, v)) if k == "layers" else v for k, v in degrees.items()}
    return preset + ":" + ",".join(f"{name}={value}" for name, value in options.items())


def cases(families, preset, *all_degrees):
    return [
        pytest.param(family, preset, degrees, id=f"{family}-{spec_of(preset, degrees)}")
        for family in families
        for degrees in all_degrees
    ]


@pytest.mark.parametrize(
    ("family", "preset", "degrees"),
    cases(CONFIGS, "vllm", {}, {"tp": 2, "pp": 3}, {"tp": 8}, {"pp": 2, "layers": [1, 3]})
    + cases(CONFIGS, "megatron", {}, {"tp": 2, "pp": 2, "dp": 2}, {"tp": 8, "vocab_multiple": 1})
    + cases(CONFIGS, "megatron", {"tp": 4, "pp": 3, "layers": [1, 3, 0]})
    + cases(EXPERT_FAMILIES, "vllm", {"tp": 2, "ep": 2}, {"tp": 2, "ep": 4, "pp": 2})
    + cases(EXPERT_FAMILIES, "megatron", {"tp": 2, "ep": 3, "dp": 3, "pp": 2})
    + cases(EXPERT_FAMILIES, "megatron", {"tp": 2, "ep": 2, "etp": 1, "dp": 2}),
)
def test_shards_give_transformers_logits_and_come_back_whole(
    saved, tmp_path, family, preset, degrees
):
    ranks = reshard(saved(family), tmp_path / "shards", spec_of(preset, degrees))
    assert largest_error(tiny_model(family), ranks, preset, **degrees) < 1e-3
    layout = ferry.layout(saved(family), preset, **degrees)
    shapes = [{name: tensor.shape for name, tensor in rank.items()} for rank in ranks]
    assert [layout.buffers(rank) for rank in range(layout.size)] == shapes
    reshard(tmp_path / "shards", tmp_path / "back", "hf")
    assert weights_of(tmp_path / "back") == weights_of(saved(family))


def test_the_forward_pass_notices_the_other_qkv_order(saved, tmp_path):
    ranks = reshard(saved("qwen2"), tmp_path / "vllm", "vllm:tp=2")
    others = reshard(saved("qwen2"), tmp_path / "megatron", "megatron:tp=2")
    wrong = others[0]["decoder.layers.0.self_attention.linear_qkv.weight"]
    ranks[0]["model.layers.0.self_attn.qkv_proj.weight"] = wrong
    assert largest_error(tiny_model("qwen2"), ranks, "vllm", tp=2) > 0.1


@pytest.mark.parametrize("family", CONFIGS)
def test_a_chain_of_every_layout_loads_in_transformers(saved, tmp_path, family):
    source = saved(family)
    chain = ["zero3:dp=7", "megatron:tp=8,pp=2", "fsdp2:dp=5", "vllm:tp=4,pp=3", "zero3:dp=2", "hf"]
    for step, spec in enumerate(chain):
        reshard(source, tmp_path / str(step), spec)
        source = tmp_path / str(step)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, problems = load(source, output_loading_info=True)
    assert not any(problems.values())
    torch.testing.assert_close(model.state_dict(), tiny_model(family).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", CONFIGS)
def test_zero3_pads_and_cuts_each_parameter(saved, tmp_path, family):
    ranks = reshard(saved(family), tmp_path / "shards", "zero3:dp=7")
    parameters = dict(tiny_model(family).named_parameters())
    assert ferry.layout(saved(family), "hf").tensors == {k: p.shape for k, p in parameters.items()}
    assert all(rank.keys() == parameters.keys() for rank in ranks)
    for name, parameter in parameters.items():
        padded = torch.nn.functional.pad(parameter.flatten(), (0, -parameter.numel() % 7))
        assert torch.equal(torch.stack([rank[name] for rank in ranks]), padded.view(7, -1))


def test_fsdp2_equals_the_real_ones_shards(tmp_path):
    families = ["llama", "qwen3_moe", "gpt2"]
    for family in families:
        new_model(family, vocab_size=134).save_pretrained(tmp_path / family)
    command = [*TORCHRUN, "--nproc-per-node=4", "tests/python/layouts/fsdp2_shards.py", tmp_path]
    with started(command + [tmp_path / family for family in families]) as job:
        output_of(job, quiet=False)
    for family in families:
        for kind, spec in [("dp", "fsdp2:dp=4"), ("tp", "fsdp2:dp=2,tp=2")][
            : 1 + (family != "gpt2")
        ]:
            real = tmp_path / f"{family}.{kind}"
            ours = reshard(tmp_path / family, tmp_path / f"{real.name}.ours", spec)
            theirs = [load_file(path) for path in sorted(real.iterdir())]
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
            back = tmp_path / f"{real.name}.back"
            reshard(real, back, "hf", "--from", spec, "--config", tmp_path / family)
            assert weights_of(back) == weights_of(tmp_path / family)


def test_more_ranks_than_kv_heads_from_megatron_to_vllm_and_back(tmp_path):
    model = new_model("mistral", num_attention_heads=4, num_key_value_heads=2)
    model.save_pretrained(tmp_path / "hf")
    attention = model.model.layers[0].self_attn
    q, k, v = (getattr(attention, f"{name}_proj").weight.split(6) for name in "qkv")
    megatron = reshard(tmp_path / "hf", tmp_path / "megatron", "megatron:tp=4")
    vllm = reshard(tmp_path / "megatron", tmp_path / "vllm", "vllm:tp=4")
    for rank, heads in enumerate([(q[0], q[1]), (k[0], v[0]), (q[2], q[3]), (k[1], v[1])]):
        interleaved = megatron[rank]["decoder.layers.0.self_attention.linear_qkv.weight"]
        assert torch.equal(interleaved, torch.cat(heads))
        fused = vllm[rank]["model.layers.0.self_attn.qkv_proj.weight"]
        assert torch.equal(fused, torch.cat([q[rank], k[rank // 2], v[rank // 2]]))
    back = reshard(tmp_path / "vllm", tmp_path / "back", "megatron:tp=4")
    torch.testing.assert_close(back, megatron, rtol=0, atol=0)


def test_stacked_gate_and_up_are_regrouped_on_the_middle_axis(saved, tmp_path):
    name = "model.layers.0.mlp.experts.routed_experts.w13_weight"
    gate, up = tiny_model("qwen3_moe").model.layers[0].mlp.experts.gate_up_proj.chunk(2, 1)
    source = saved("qwen3_moe")
    for tp in 4, 2, 1:
        for rank, tensors in enumerate(reshard(source, tmp_path / str(tp), f"vllm:tp={tp}")):
            expected = torch.cat([gate.chunk(tp, 1)[rank], up.chunk(tp, 1)[rank]], 1)
            assert torch.equal(tensors[name], expected)
        source = tmp_path / str(tp)


@pytest.mark.parametrize("width", [64, 192])
def test_a_shards_scales_follow_its_own_grid(client, tmp_path, width):
    model = new_model("qwen2", hidden_size=136, intermediate_size=2 * width, head_dim=4)
    model.save_pretrained(tmp_path / "hf")
    whole = model.model.layers[0].mlp.down_proj.weight
    for rank, tensors in enumerate(reshard(tmp_path / "hf", tmp_path / "shards", "vllm:tp=2")):
        shard = tensors["model.layers.0.mlp.down_proj.weight"]
        _, scales = client.quantize_fp8(shard, block=(128, 128))
        rows = whole[:, rank * width : (rank + 1) * width].abs().split(128)
        largest = torch.tensor([[block.max() for block in row.split(128, 1)] for row in rows])
        assert torch.equal(scales, largest / 448)


@pytest.mark.parametrize("by", ["views", "intervals"])
def test_a_plan_runs_on_state_dicts(client, saved, tmp_path, by):
    specs = "zero3:dp=3", "vllm:tp=2"
    given, expected = (reshard(saved("gpt2"), tmp_path / spec, spec) for spec in specs)
    src = ferry.layout(tiny_model("gpt2").config, "zero3", dp=3, nodes=[0, 0, 1])
    dst = ferry.layout(saved("gpt2") / "config.json", "vllm:tp=2", nodes=[1, 2])
    plan = client.plan_transfer(src, dst)
    assert plan == ferry.plan_transfer(src, dst, node=1) + client.plan_transfer(src, dst, node=2)
    made = [{name: torch.zeros(shape) for name, shape in dst.buffers(r).items()} for r in (0, 1)]
    for transfer in plan:
        buffer = given[transfer.source.rank][transfer.source.buffer]
        for place in transfer.destinations:
            out = made[place.rank][place.buffer]
            if by == "views":
                place.view(out).copy_(torch.from_numpy(transfer.source.view(buffer.numpy())))
            else:
                packed = client.slice_intervals(buffer, transfer.source.intervals())
                client.set_intervals(packed, out, place.intervals())
    torch.testing.assert_close(made, expected, rtol=0, atol=0)
    with pytest.raises(ferry.InvalidArgument, match="contiguous"):
        plan[0].source.view(np.zeros(1))


def test_pieces_say_where_elements_lie(saved):
    name = "transformer.h.0.attn.c_attn.weight"
    pieces = [p for p in ferry.layout(saved("gpt2"), "vllm", tp=2).pieces(1) if p.buffer == name]
    assert pieces == [
        ferry.Piece(name, (0, 32 * i + 16), (32, 16), True, None, name, (16 * i, 0))
        for i in range(3)
    ]


@pytest.mark.parametrize(
    ("changes", "spec", "message"),
    [
        ({}, "vllm:tp=3", "tp=3 does not divide the 8 attention heads; tp can be 1, 2, 4 or 8"),
        (
            {"num_attention_heads": 12},
            "vllm:tp=6",
            "multiple of the 4 KV heads; tp can be 1, 2, 4 or 12",
        ),
        ({"intermediate_size": 50}, "megatron:tp=4", "50 features of an MLP; tp can be 1 or 2"),
        (
            {"num_attention_heads": 3, "num_key_value_heads": 3, "vocab_size": 128},
            "vllm:tp=3",
            "128 rows",
        ),
        ({}, "fsdp2:tp=8", "4 KV heads; tp can be 1, 2 or 4"),
        ({"model_type": "gpt2"}, "fsdp2:tp=2", "lacks for gpt2; tp can be only 1"),
        ({}, "vllm:pp=5", "more than the 4 layers; pp can be 1 to 4"),
        ({}, "megatron:pp=3", "the option layers is not given; pp can be 1, 2 or 4"),
        ({}, "megatron:pp=2,layers=1+2", "add up to 4"),
        ({}, "megatron:ep=2", "this model has none; ep can be only 1"),
        ({"model_type": "mixtral"}, "megatron:ep=3", "8 experts; ep can be 1, 2, 4 or 8"),
        ({"model_type": "mixtral"}, "megatron:ep=4,dp=2", "dp can be a multiple of 4"),
        ({"model_type": "mixtral"}, "vllm:tp=4,ep=2", "ep can be 1, 4 or 8"),
        ({}, "zero3:tp=2", "no option 'tp'; it takes dp"),
        ({}, "fsdp2:dp=65536,tp=2", "131072 ranks"),
        ({}, "vllm:tp=0", "'tp=0' is not an option"),
        ({}, "vllm:tp=2,tp=2", "given twice"),
        ({}, "sglang", "choose from hf, fsdp2, zero3, megatron, vllm"),
        ({"model_type": "mamba"}, "hf", "'mamba'; the known families are gpt2, llama,"),
        ({"model_type": None}, "hf", "model_type is missing"),
        ({"hidden_size": None}, "hf", "hidden_size is missing"),
        ({"hidden_size": "32"}, "hf", 'hidden_size is "32"; give a whole number'),
        ({"num_hidden_layers": 10**30}, "hf", "from 1 to 4096"),
        ({"num_attention_heads": 0}, "hf", "num_attention_heads is 0"),
        ({"num_key_value_heads": 3}, "hf", "a multiple of num_key_value_heads"),
        ({"tie_word_embeddings": "false"}, "hf", "give true or false"),
    ],
)
def test_a_refusal_gives_the_reason_and_what_works(changes, spec, message):
    with pytest.raises(ferry.InvalidArgument) as refusal:
        ferry.layout(LLAMA | changes, spec)
    assert message in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_config_as_people_save_it_reads_like_a_clean_one(tmp_path, encoding):
    nulls = dict.fromkeys(["head_dim", "attention_bias", "tie_word_embeddings", "torch_dtype"])
    unknown = {"note": 'Größe "NaN" \\', "limit": [0, float("inf")], "text_config": None}
    messy = LLAMA | nulls | unknown | {"vocab_size": 131.0}
    for config in messy, {"model_type": "llava", "text_config": messy, "vision_config": {}}:
        text = json.dumps(config, indent=2, ensure_ascii=False)
        (tmp_path / "config.json").write_text(text, encoding, newline="\r\n")
        assert ferry.layout(tmp_path, "hf").tensors == ferry.layout(LLAMA, "hf").tensors


@pytest.mark.parametrize(
    ("encoding", "cause"), [("utf-16", "UTF-16"), ("utf-16-be", "UTF-16"), ("latin-1", "Latin-1")]
)
def test_a_config_in_another_encoding_is_refused_with_the_cause(tmp_path, encoding, cause):
    text = json.dumps(LLAMA | {"note": "Größe"}, ensure_ascii=False)
    (tmp_path / "config.json").write_text(text, encoding)
    with pytest.raises(ferry.InvalidArgument, match=f"config.json.*{cause}; save it as UTF-8"):
        ferry.layout(tmp_path, "hf")


@pytest.mark.parametrize("family", CONFIGS)
def test_absent_keys_mean_what_they_do_in_transformers(family):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family)
        )
    layout = ferry.layout({"text_config": {"model_type": family}}, "hf")
    assert layout.tensors == {name: p.shape for name, p in model.named_parameters()}
