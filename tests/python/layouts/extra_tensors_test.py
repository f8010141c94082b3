"""Heads, adapters and other tensors that a family lacks, in ferry reshard, publish and export."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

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
from models import CONFIGS, reshard, run_ferry, tiny_model, weights_of

ADAPTER = "model.layers.1.self_attn.q_proj.lora_A.weight"
SPECS = ["hf", "fsdp2:dp=2,tp=2", "zero3:dp=5", "megatron:tp=2,pp=2", "vllm:tp=2,pp=2"]


@pytest.fixture(scope="module", params=["llama", "qwen2"], ids=["tied", "untied"])
def reward_model(request, tmp_path_factory):
    config = transformers.AutoConfig.for_model(
        request.param, **CONFIGS[request.param], num_labels=3
    )
    folder = tmp_path_factory.mktemp("reward")
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("spec", SPECS)
def test_a_reward_model_keeps_its_head(cluster, model, reward_model, tmp_path, spec):
    score = tensors_in(reward_model)["score.weight"]
    parts = [rank["score.weight"] for rank in reshard(reward_model, tmp_path / "shards", spec)]
    if spec.startswith("fsdp2"):
        expected = [chunk for chunk in score.chunk(2) for _ in range(2)]
    elif spec.startswith("zero3"):
        expected = torch.cat([score.flatten(), torch.zeros(4)]).chunk(5)
    else:
        expected = [score] * len(parts)
    torch.testing.assert_close(parts, list(expected), rtol=0, atol=0)
    reshard(tmp_path / "shards", tmp_path / "back", "hf")
    assert weights_of(tmp_path / "back") == weights_of(reward_model)

    ferry_on(cluster, "publish", model, tmp_path / "shards")
    ferry_on(cluster, "export", model, tmp_path / "exported", "--to", spec)
    assert files_in(tmp_path / "exported") == files_in(tmp_path / "shards")


def test_the_layout_of_a_reward_model_has_its_parameters(reward_model):
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(reward_model)
    expected = {name: parameter.shape for name, parameter in loaded.named_parameters()}
    assert ferry.layout(reward_model, "hf").tensors == expected


@pytest.mark.parametrize("spec", ["fsdp2:dp=4", "zero3:dp=5"])
def test_another_programs_shards_of_a_reward_model_are_joined(reward_model, tmp_path, spec):
    reshard(reward_model, tmp_path / "shards", spec)
    for path in (tmp_path / "shards").glob("*.safetensors"):
        save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path)
    reshard(tmp_path / "shards", tmp_path / "back", "hf", "--from", spec)
    assert weights_of(tmp_path / "back") == weights_of(reward_model)


@pytest.fixture
def adapted(saved, tmp_path):
    extras = {
        ADAPTER: torch.randn(3, 32),
        "v_head.summary.weight": torch.randn(1, 32).bfloat16(),
        "v_head.summary.bias": torch.randn(1),
        "v_head.steps": torch.tensor(7),
    }
    tensors = tensors_in(saved("qwen3_moe")) | extras
    return write_checkpoint(tmp_path / "adapted", config_in(saved("qwen3_moe")), tensors)


@pytest.mark.parametrize("spec", ["hf", "fsdp2:dp=4", "zero3:dp=2"])
def test_layouts_that_keep_modules_whole_keep_any_tensor(adapted, tmp_path, spec):
    reshard(adapted, tmp_path / "shards", spec)
    reshard(tmp_path / "shards", tmp_path / "back", "hf")
    assert weights_of(tmp_path / "back") == weights_of(adapted)


@pytest.mark.parametrize("spec", ["fsdp2:tp=2", "megatron", "vllm:tp=2"])
def test_other_layouts_refuse_an_adapter_unless_it_is_ignored(
    cluster, trainer, model, adapted, tmp_path, spec
):
    assert_refused(adapted, ADAPTER, "would be lost", flags=("--to", spec))
    metadata = {"config": config_in(adapted)}
    trainer.publish(model, tensors_in(adapted), version=1, metadata=metadata).wait()
    export = ["export", model, tmp_path / "out", "--to", spec]
    ferry_on(cluster, *export, refusal=[ADAPTER, "--ignore"])
    ferry_on(cluster, *export, "--ignore", "lora_A", refusal=[ADAPTER])
    assert not (tmp_path / "out").exists()
    assert f"ignored: '{ADAPTER}'" in ferry_on(cluster, *export, "--ignore", "*.lora_*")
    reshard(tmp_path / "out", tmp_path / "back", "hf")
    rest = {name: tensor for name, tensor in tensors_in(adapted).items() if name != ADAPTER}
    assert_same_bits(tensors_in(tmp_path / "back"), rest)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"num_hidden_layers": 3}, "model.layers.3."),
        ({"attention_bias": False}, "k_proj.bias"),
    ],
)
def test_what_shows_a_wrong_config_is_no_extra(saved, tmp_path, changes, name):
    config = config_in(saved("llama")) | changes
    folder = write_checkpoint(tmp_path / "in", config, tensors_in(saved("llama")))
    assert_refused(folder, name, "config.json is this model's", flags=("--to", "hf"))


def test_a_language_model_needs_its_head_and_a_text_config_takes_no_extras(saved, tmp_path):
    config, tensors = config_in(saved("qwen2")), tensors_in(saved("qwen2"))
    nested = {"model_type": "llava", "text_config": config}
    folder = write_checkpoint(tmp_path / "in", nested, tensors | {"vision.weight": torch.ones(2)})
    assert_refused(folder, "vision.weight", "text_config", flags=("--to", "hf"))
    del tensors["lm_head.weight"]
    assert_refused(write_checkpoint(folder, config, tensors), "lacks 'lm_head.weight'")


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("experts", ["apart", "stacked"])
def test_export_takes_experts_in_either_form(
    cluster, trainer, model, saved, tmp_path, family, experts
):
    head = {"value_head.weight": torch.randn(1, 32)}
    config, apart = config_in(saved(family)), tensors_in(saved(family)) | head
    folder = write_checkpoint(tmp_path / "in", config, apart)
    state = apart if experts == "apart" else tiny_model(family).state_dict() | head
    trainer.publish(model, state, version=1, metadata={"config": config}).wait()
    for spec in "hf", "fsdp2:dp=4", "zero3:dp=5", "megatron:tp=2,ep=2", "vllm:tp=2":
        ferry_on(cluster, "export", model, tmp_path / spec, "--to", spec)
        reshard(folder, tmp_path / "expected" / spec, spec)
        assert files_in(tmp_path / spec) == files_in(tmp_path / "expected" / spec)
    assert_same_bits(tensors_in(tmp_path / "hf"), apart)


def test_export_drops_a_tied_head_only_if_it_is_the_embedding(
    cluster, trainer, model, saved, tmp_path
):
    state, metadata = tiny_model("llama").state_dict(), {"config": config_in(saved("llama"))}
    head = state["lm_head.weight"]
    for version, published in enumerate([head, head.clone(), head + 1], start=1):
        own = state | {"lm_head.weight": published}
        trainer.publish(model, own, version=version, metadata=metadata, keep=3).wait()
    for version in "1", "2":
        ferry_on(cluster, "export", model, tmp_path / version, "--version", version)
        assert weights_of(tmp_path / version) == weights_of(saved("llama"))
    ferry_on(cluster, "export", model, tmp_path / "3", refusal=["'lm_head.weight' differs"])
    ferry_on(cluster, "export", model, tmp_path / "3", "--raw")
    assert_same_bits(tensors_in(tmp_path / "3"), own)


@pytest.mark.parametrize(
    ("outer", "inner", "phrases"),
    [
        (None, {"architectures": ["Qwen2ForCausalLM"]}, []),
        ({"vision_config": {}}, {}, ["outside text_config", "vision_config"]),
        (None, {"num_nextn_predict_layers": 1}, ["MTP"]),
        (None, {"architectures": ["Qwen2ForProcessRewardModel"]}, ["head of 'Qwen2ForProcess"]),
    ],
)
def test_a_plan_says_what_it_leaves_out(tmp_path, outer, inner, phrases):
    config = CONFIGS["qwen2"] | {"model_type": "qwen2"} | inner
    whole = config if outer is None else outer | {"text_config": config}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    command = ["plan", "transfer", tmp_path, "--from=hf", "--to=vllm"]
    parts = json.loads(run_ferry(*command, "--json").stdout)["left_out"]
    assert all(phrase in part for phrase, part in zip(phrases, parts, strict=True))
    table = run_ferry(*command).stdout
    assert all(f"leaves out   {part}\n" in table for part in parts)
