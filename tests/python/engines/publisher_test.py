"""Publisher, against the files that transformers and PEFT save of the same model."""

import copy
import functools
import json
import tempfile
import weakref
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import tensorferry as ferry
from architectures import ARCHITECTURES, new_model, randomize
from harness import PATIENCE
from tensorferry.torch import Publisher
from weight_harness import as_torch, assert_same

TOKENS = torch.arange(3, 19).view(2, 8)


def as_saved(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return load_file(next(Path(folder).glob("*.safetensors")))


def layers_of(model):
    return [m for m in model.modules() if type(m).__name__.endswith(("DecoderLayer", "GPT2Block"))]


def with_fsdp2(model, mesh=None):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),)) if mesh is None else mesh
    for module in *layers_of(model), model:
        fully_shard(module, mesh=mesh)
    return model


def with_fsdp1(model, use_orig_params):
    policy = ModuleWrapPolicy({type(layers_of(model)[0])})
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=policy,
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
    )


def with_tp(model, **sizes):
    with tempfile.TemporaryDirectory() as folder:
        # Each rank saves its own copy, which transformers would leave to rank 0.
        with mock.patch.object(dist, "is_initialized", lambda: False):
            model.save_pretrained(folder)
        config = transformers.distributed.DistributedConfig(**sizes)
        return type(model).from_pretrained(folder, distributed_config=config)


def compiled_and_checkpointed(model):
    layers = layers_of(model)
    apply_activation_checkpointing(model, check_fn=lambda module: module in layers)
    return torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")


WRAPPERS = {
    "replicas": lambda model: model,
    "ddp": torch.nn.parallel.DistributedDataParallel,
    "compile": compiled_and_checkpointed,
    "fsdp1": functools.partial(with_fsdp1, use_orig_params=False),
    "fsdp1 with original parameters": functools.partial(with_fsdp1, use_orig_params=True),
    "fsdp2": with_fsdp2,
    "hsdp": lambda m: with_fsdp2(m, init_device_mesh("cpu", (2, 2), mesh_dim_names=("r", "s"))),
    "tp": functools.partial(with_tp, tp_size=4),
    "fsdp2 over tp": functools.partial(with_tp, tp_size=2, fsdp_size=2),
}


def halve(model):
    """As an optimizer would: in place, on each rank's own part."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.mul_(0.5)
    return model


def adapted(architecture, **options):
    settings = {"r": 3, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    base = new_model(architecture)
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(**settings | options))


def publish_twice(name, make, wrapper, options):
    model = WRAPPERS[wrapper](make())
    with Publisher(model, name, **options) as publisher:
        publisher.publish(1).wait(PATIENCE)
        if "fsdp" in wrapper and "tp" not in wrapper:
            model(TOKENS).logits.sum().backward()
        halve(model)
        if wrapper == "fsdp2":
            with torch.no_grad():
                model(TOKENS)  # This leaves gathered copies in the modules.
        publisher.publish(2).wait(PATIENCE)


def run_ranks(workers, cluster, *arguments, **options):
    workers.run(
        [cluster.addresses[rank % 2] for rank in range(4)], publish_twice, *arguments, options
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_plain_model_is_published_as_it_is_saved(trainer, reader, model, architecture):
    whole = new_model(architecture)
    Publisher(whole, model, client=trainer).publish(5).wait(PATIENCE)
    got = reader.fetch(model)
    assert_same(as_torch(got), as_saved(whole))
    config = type(whole.config).from_dict(got.metadata["config"])
    assert type(whole)(config).state_dict().keys() == whole.state_dict().keys()


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_rank_publishes_its_own_shards(workers, cluster, reader, model, architecture, wrapper):
    make = functools.partial(new_model, architecture, num_key_value_heads=4)
    run_ranks(workers, cluster, model, make, wrapper)
    assert_same(as_torch(reader.fetch(model, 1)), as_saved(make()))
    assert_same(as_torch(reader.fetch(model, 2)), as_saved(halve(make())))
    assert [version.size for version in reader.versions(model)] == [4, 4]


def test_a_cast_spares_what_the_model_keeps_in_float32(trainer, reader, model):
    def dtypes(whole, **options):
        Publisher(whole, model, client=trainer, **options).publish(1).wait(PATIENCE)
        found = reader.describe(model)
        return found.version, {n for n, (shape, d) in found.items() if d == "float32" and shape[1:]}

    whole = new_model("qwen3_moe")
    whole._keep_in_fp32_modules_strict = {"mlp.gate."}
    routers = {f"model.layers.{layer}.mlp.gate.weight" for layer in range(2)}
    version, wide = dtypes(whole, dtype="bfloat16")
    assert (wide, version.metadata["config"]["dtype"]) == (routers, "bfloat16")
    whole = new_model("qwen3_moe").bfloat16()
    whole.lm_head.float()
    assert dtypes(whole, dtype=torch.float16)[1] == {"lm_head.weight"}


CHANGES = {
    "new data": lambda m: setattr(m.lm_head.weight, "data", torch.ones(500, 128)),
    "a new parameter": lambda m: setattr(
        m.lm_head, "weight", torch.nn.Parameter(torch.ones(500, 128))
    ),
    "a new module": lambda m: setattr(m, "lm_head", torch.nn.Linear(128, 500)),
    "a further parameter": lambda m: setattr(
        m.lm_head, "bias", torch.nn.Parameter(torch.ones(500))
    ),
    "a further module": lambda m: setattr(m.lm_head, "probe", torch.nn.Linear(2, 2)),
    "a further buffer": lambda m: m.model.register_buffer("count", torch.ones(2)),
    "a transpose": lambda m: setattr(
        weight := m.model.layers[0].self_attn.q_proj.weight, "data", weight.data.t()
    ),
    "a cast": lambda m: m.bfloat16(),
    "a larger vocabulary": lambda m: m.resize_token_embeddings(512, mean_resizing=False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_tensors_that_have_moved_are_bound_again(trainer, reader, model, change):
    whole = new_model("qwen3")
    publisher = Publisher(whole, model, client=trainer)
    publisher.publish(1).wait(PATIENCE)
    CHANGES[change](whole)
    publisher.publish(2).wait(PATIENCE)
    assert_same(as_torch(reader.fetch(model)), as_saved(whole))


def test_a_publisher_keeps_no_memory_that_the_model_has_given_up(trainer, model):
    whole = new_model("qwen3")
    publisher = Publisher(whole, model, client=trainer)
    publisher.publish(1).wait(PATIENCE)
    old = weakref.ref(whole.lm_head.weight.untyped_storage())
    whole.half()
    assert old() is None


@pytest.mark.parametrize("wrapper", ["replicas", "fsdp2"])
def test_of_a_peft_model_only_the_adapter_travels(
    workers, cluster, reader, model, wrapper, tmp_path
):
    make = functools.partial(adapted, "llama")
    run_ranks(workers, cluster, model, make, wrapper)
    halve(make()).save_pretrained(tmp_path)
    got = reader.fetch(model)
    assert_same(as_torch(got), load_file(tmp_path / "adapter_model.safetensors"))
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    for key in "r", "lora_alpha", "peft_type", "use_rslora":
        assert got.metadata["adapter_config"][key] == saved[key]


@pytest.mark.parametrize(
    "architecture, wrapper, options",
    [
        ("llama", "ddp", {"use_rslora": True, "rank_pattern": {"q_proj": 5}}),
        ("gpt2", "fsdp2", {"fan_in_fan_out": True}),
        ("qwen3", "fsdp2", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
        ("qwen3", "fsdp1 with original parameters", {}),
        (
            "qwen3_moe",
            "fsdp2",
            {"target_modules": [], "target_parameters": ["gate_up_proj", "experts.down_proj"]},
        ),
        ("gpt_oss", "replicas", {"target_modules": [], "target_parameters": ["gate_up_proj"]}),
    ],
)
def test_merged_weights_are_pefts_own(
    workers, cluster, reader, model, architecture, wrapper, options
):
    make = functools.partial(adapted, architecture, **options)
    run_ranks(workers, cluster, model, make, wrapper, merge=True)
    expected = as_saved(halve(make()).merge_and_unload())
    torch.testing.assert_close(as_torch(reader.fetch(model)), expected, atol=1e-6, rtol=1e-5)


def test_the_adapter_that_travels_is_the_one_that_is_active_now(trainer, reader, model, tmp_path):
    whole = adapted("qwen3")
    whole.add_adapter("other", copy.deepcopy(whole.peft_config["default"]))
    publisher = Publisher(whole, model, client=trainer)
    publisher.publish(1).wait(PATIENCE)
    whole.set_adapter("other")
    publisher.publish(2).wait(PATIENCE)
    whole.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "other/adapter_model.safetensors")
    assert_same(as_torch(reader.fetch(model)), saved)

    layer = whole.base_model.model.model.layers[0].self_attn.q_proj
    layer.set_scale("other", 0.5)
    with pytest.raises(ferry.InvalidArgument, match="its scale"):
        publisher.publish(3)
    layer.set_scale("other", 1)
    publisher.publish(3).wait(PATIENCE)
    whole.base_model.model.lm_head.requires_grad_(True)
    with pytest.raises(ferry.InvalidArgument, match="is trained beside"):
        publisher.publish(4)


def test_an_adapter_that_peft_has_merged_or_disabled_is_not_added(trainer, reader, model):
    whole = adapted("qwen3", modules_to_save=["lm_head"])
    whole.base_model.model.lm_head.modules_to_save["default"].weight.data.mul_(2)
    merged = as_saved(copy.deepcopy(whole).merge_and_unload())
    publisher = Publisher(whole, model, client=trainer, merge=True)
    publisher.publish(1).wait(PATIENCE)
    with whole.disable_adapter():
        publisher.publish(2).wait(PATIENCE)
    assert_same(as_torch(reader.fetch(model)), as_saved(new_model("qwen3")))
    whole.merge_adapter()
    publisher.publish(3).wait(PATIENCE)
    assert_same(as_torch(reader.fetch(model)), merged)


@pytest.mark.parametrize(
    "options, merge, phrase",
    [
        ({"modules_to_save": ["norm"]}, False, "is trained beside the adapter; give merge=True"),
        ({"alpha_pattern": {"q_proj": 1}}, False, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, False, "changes the base"),
        ({"use_dora": True}, True, "such as DoRA"),
        ({"target_modules": ["lm_head"]}, True, "'lm_head.weight' is tied"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_that_would_be_served_wrongly_is_refused(trainer, model, options, merge, phrase):
    with pytest.raises(ferry.InvalidArgument, match=phrase):
        Publisher(adapted("llama", **options), model, client=trainer, merge=merge).publish(1)
    assert trainer.versions(model) == []


def publish_a_stream(name):
    def through_one_buffer(state):
        buffer = torch.empty(1 << 20)
        for key, value in state.items():
            yield key, buffer[: value.numel()].view(value.shape).copy_(value)

    whole = new_model("llama")
    with Publisher(None, name, "bfloat16") as publisher:
        for step in range(2):
            randomize(whole, step)
            state = whole.state_dict() | {"scalar": torch.tensor(3.0)}
            publisher.publish(step, through_one_buffer(state), {"step": step}).wait(PATIENCE)
    return state


def test_each_rank_keeps_its_share_of_a_stream(workers, cluster, reader, model):
    state = workers.run([cluster.addresses[0]] * 4, publish_a_stream, model)[0]
    got = reader.fetch(model)
    assert_same(as_torch(got), {n: v.bfloat16() if v.dim() > 1 else v for n, v in state.items()})
    assert got.metadata == {"step": 1}


def test_a_model_with_no_values_is_refused(trainer, model):
    with pytest.raises(ferry.InvalidArgument, match="is on the meta device"):
        Publisher(new_model("llama").to("meta"), model, client=trainer).publish(1)
    with pytest.raises(ferry.InvalidArgument, match="pairs"):
        Publisher(None, model, client=trainer).publish(1, [torch.ones(2)])
    with pytest.raises(ferry.InvalidArgument, match="has 'w' twice"):
        Publisher(None, model, client=trainer).publish(1, [("w", torch.ones(1))] * 2)
