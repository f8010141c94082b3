"""Configs with a quantization_config, and block-FP8 checkpoints with their scales."""

import json

import pytest
import torch

import tensorferry as ferry
from checkpoints import (
    assert_refused,
    assert_same_bits,
    config_in,
    ferry_on,
    files_in,
    tensors_in,
    write_checkpoint,
)
from models import reshard, run_ferry, weights_of

FP8, SUFFIX = torch.float8_e4m3fn, "_scale_inv"
# A block that is not square shows swapped axes.
ROWS, COLUMNS = 4, 2
SKIPPED = "model.layers.2.self_attn"
QUANTIZATION = {
    "quant_method": "fp8",
    "weight_block_size": [ROWS, COLUMNS],
    "modules_to_not_convert": ["lm_head", SKIPPED, "model.layers.*.mlp.down_proj"],
}


def is_quantized(name):
    skipped = name.startswith(SKIPPED) or "mlp.down_proj" in name
    return name.endswith("_proj.weight") and not skipped


def dequantized(tensors):
    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith(SUFFIX)}
    for name, codes in plain.items():
        if codes.dtype == FP8:
            scales = tensors[name + SUFFIX].repeat_interleave(ROWS, -2)
            plain[name] = codes.float() * scales.repeat_interleave(COLUMNS, -1)
    return plain


@pytest.fixture(scope="module")
def quantized(saved, tmp_path_factory):
    tensors = tensors_in(saved("qwen3_moe"))
    for name in list(filter(is_quantized, tensors)):
        rows, columns = tensors[name].shape
        tensors[name] = tensors[name].to(FP8)
        tensors[name + SUFFIX] = torch.rand(rows // ROWS, columns // COLUMNS)
    config = config_in(saved("qwen3_moe")) | {"quantization_config": QUANTIZATION}
    return write_checkpoint(tmp_path_factory.mktemp("fp8") / "model", config, tensors)


@pytest.mark.parametrize(
    "spec", ["hf", "fsdp2:dp=2,tp=2", "vllm:tp=2,pp=2", "vllm:tp=2,ep=4", "megatron:tp=2,ep=2"]
)
def test_scales_are_cut_and_fused_as_their_weights_are(
    cluster, trainer, model, saved, quantized, tmp_path, spec
):
    ranks = reshard(quantized, tmp_path / "shards", spec)
    wide = dequantized(tensors_in(quantized))
    write_checkpoint(tmp_path / "wide", config_in(saved("qwen3_moe")), wide)
    for rank, expected in zip(ranks, reshard(tmp_path / "wide", tmp_path / "x", spec), strict=True):
        assert_same_bits(dequantized(rank), expected)
    reshard(tmp_path / "shards", tmp_path / "back", "hf")
    assert weights_of(tmp_path / "back") == weights_of(quantized)

    metadata = {"config": config_in(quantized)}
    trainer.publish(model, tensors_in(quantized), version=1, metadata=metadata).wait()
    ferry_on(cluster, "export", model, tmp_path / "exported", "--to", spec)
    assert files_in(tmp_path / "exported") == files_in(tmp_path / "shards")
    ferry_on(cluster, "publish", model + "2", tmp_path / "shards")
    ferry_on(cluster, "export", model + "2", tmp_path / "whole")
    assert weights_of(tmp_path / "whole") == weights_of(quantized)


@pytest.mark.parametrize("spec", ["vllm:tp=4", "fsdp2:dp=3", "zero3:dp=2"])
def test_a_cut_within_a_block_is_refused(quantized, spec):
    assert_refused(quantized, "blocks of 4 by 2", "model.layers.0.", flags=("--to", spec))


def test_a_checkpoint_must_be_quantized_as_its_config_says(saved, quantized, tmp_path):
    config, tensors = config_in(quantized), tensors_in(quantized)
    name = "model.layers.3.mlp.experts.4.up_proj.weight"
    for changed, phrases in [
        ({k: v for k, v in tensors.items() if k != name + SUFFIX}, [name, "lacks the scales"]),
        (tensors | {name + SUFFIX: torch.ones(1, 1)}, [name + SUFFIX, "[1,1]", "[6,16]"]),
        (tensors_in(saved("qwen3_moe")), ["no FP8 weight", "quantization_config"]),
    ]:
        assert_refused(write_checkpoint(tmp_path / "in", config, changed), *phrases)


def test_a_scale_for_a_whole_matrix_is_kept_or_named(saved, tmp_path):
    name, tensors = "model.layers.0.self_attn.o_proj.weight", tensors_in(saved("qwen2"))
    tensors |= {name: tensors[name].to(FP8), name + "_scale": torch.tensor(0.5)}
    config = config_in(saved("qwen2")) | {"quantization_config": {"quant_method": "fp8"}}
    folder = write_checkpoint(tmp_path / "in", config, tensors)
    reshard(folder, tmp_path / "same", "hf")
    assert weights_of(tmp_path / "same") == weights_of(folder)
    assert_refused(folder, name + "_scale", "would be lost")


def test_unquantized_weights_are_not_exported_as_quantized(
    cluster, trainer, model, saved, quantized, tmp_path
):
    state, config = tensors_in(saved("qwen3_moe")), config_in(quantized)
    trainer.publish(model, state, version=1, metadata={"config": config}).wait()
    assert "no quantization_config" in ferry_on(cluster, "export", model, tmp_path / "out")
    assert config_in(tmp_path / "out") == config_in(saved("qwen3_moe"))


def test_a_plan_counts_the_bytes_of_the_checkpoint(saved, quantized):
    def plan(*flags):
        return json.loads(run_ferry("plan", "transfer", quantized, "--json", *flags).stdout)

    sizes = {name: tensor.nbytes for name, tensor in tensors_in(quantized).items()}
    whole = plan("--from=vllm:tp=2", "--to=hf")
    assert (whole["quantization"], whole["left_out"]) == ("fp8", [])
    assert whole["model_bytes"] == whole["network_bytes"] == sum(sizes.values())
    cut = plan("--from=fsdp2:dp=3", "--to=hf")
    assert cut["model_bytes"] == sum(v for k, v in sizes.items() if not k.endswith(SUFFIX))
    assert "the FP8 scales" in cut["left_out"][0] and "fsdp2:dp=3" in cut["left_out"][0]
    wide = plan("--from=hf", "--to=hf", "--dtype=float32")
    assert wide["model_bytes"] == sum(t.nbytes for t in tensors_in(saved("qwen3_moe")).values())


def test_the_layout_of_an_fp8_config_fetches_a_wide_version(trainer, reader, model, saved):
    plain = config_in(saved("qwen2"))
    config = plain | {
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128] * 2}
    }
    layout = ferry.layout(config, "vllm", tp=2)
    assert layout.buffers(1) == ferry.layout(plain, "vllm", tp=2).buffers(1)
    trainer.publish(model, tensors_in(saved("qwen2")), version=1, dtype="bfloat16").wait()
    got = reader.fetch(model, layout=layout, rank=1, quantize="fp8_block").tensors
    name = "model.layers.0.self_attn.qkv_proj.weight"
    assert (got[name].dtype, got[name + SUFFIX].shape) == ("float8_e4m3fn", (1, 1))


@pytest.mark.parametrize(
    ("quantization", "phrase"),
    [
        ({"quant_method": "awq", "bits": 4}, "'awq'"),
        ({"quant_method": "gptq"}, "'gptq'"),
        ({"quant_method": "mxfp4"}, "'mxfp4'"),
        ({"load_in_4bit": True}, "no quant_method"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
    ],
)
def test_any_other_quantization_is_refused(cluster, model, saved, tmp_path, quantization, phrase):
    config = config_in(saved("llama")) | {"quantization_config": quantization}
    folder = write_checkpoint(tmp_path / "in", config, tensors_in(saved("llama")))
    with pytest.raises(ferry.InvalidArgument, match=phrase):
        ferry.layout(config, "hf")
    assert_refused(folder, "quantization_config", phrase)
    ferry_on(cluster, "plan", "transfer", folder, "--from=hf", "--to=vllm", refusal=[phrase])
    ferry_on(cluster, "publish", model, folder, refusal=[phrase, "--raw"])
    ferry_on(cluster, "publish", model, folder, "--raw")
    ferry_on(cluster, "export", model, tmp_path / "out", "--config", folder, refusal=[phrase])
