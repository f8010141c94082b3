"""Whole models: presets, DTensors, the ferry command, and the example."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tensorferry as ferry
from harness import connect, output_of, started
from models import CONFIGS, reshard, run_ferry, tiny_model, weights_of
from sharded_forward import largest_error
from weight_harness import as_torch, assert_same, publish, quantized, quantized_in_parts


def fetch_all(client, model, layout, **options):
    return [
        as_torch(client.fetch(model, layout=layout, rank=r, **options)) for r in range(layout.size)
    ]


@pytest.mark.parametrize("family", CONFIGS)
def test_megatrons_shards_reach_vllm_by_way_of_a_plain_state_dict(
    cluster, trainer, reader, model, family
):
    whole = tiny_model(family)
    publish([trainer] * 3, model, whole.state_dict(), 1)
    megatron = ferry.layout(whole.config, "megatron", tp=2, pp=2)
    shards = fetch_all(reader, model, megatron)
    assert largest_error(whole, shards, "megatron", tp=2, pp=2) < 1e-3

    for rank, state in enumerate(shards):
        task = (trainer, reader)[rank % 2].publish(
            model, state, 2, rank, 4, layout=megatron, run="job"
        )
    task.wait()
    vllm = ferry.layout(whole.config, "vllm", tp=4)
    engine = [
        {name: torch.full(shape, 7.0) for name, shape in vllm.buffers(r).items()} for r in range(4)
    ]
    with connect(cluster, 2) as client:
        for rank, into in enumerate(engine):
            client.fetch(model, into=into, layout=vllm, rank=rank)
    assert largest_error(whole, engine, "vllm", tp=4) < 1e-3


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("kind", ["fp8", "fp8_block"])
def test_only_a_presets_linear_weights_become_fp8(trainer, reader, model, family, kind):
    whole = tiny_model(family)
    publish([trainer, trainer], model, whole.state_dict(), 1)
    vllm = ferry.layout(whole.config, "vllm", tp=2)
    converted = fetch_all(reader, model, vllm, quantize=kind)
    linear = ("_proj.weight", "c_attn.weight", "c_fc.weight", "w13_weight", "w2_weight")
    for rank, expected in enumerate(fetch_all(reader, model, vllm)):
        actual, pieces = converted[rank], vllm.pieces(rank)
        for name in [name for name in expected if name.endswith(linear)]:
            if kind == "fp8":
                rows = [p.shape[-1 if p.transposed else -2] for p in pieces if p.buffer == name]
                expected |= quantized_in_parts(name, expected[name], rows)
            else:
                expected |= quantized(name, expected[name])
        assert_same(actual, expected)


def test_a_state_dict_that_is_not_the_layouts_is_refused(trainer, model):
    whole = tiny_model("llama")
    hf, state = ferry.layout(whole.config, "hf"), whole.state_dict()
    trainer.publish(model, state, 1, layout=hf).wait()  # Its tied head is no buffer.
    without = {name: value for name, value in state.items() if name != "model.norm.weight"}
    for bad, phrase in [
        (without, "lacks 'model.norm.weight'"),
        (state | {"extra": torch.ones(1)}, "no buffer 'extra'"),
        (state | {"model.norm.weight": torch.ones(5)}, r"shape \[5\]"),
    ]:
        with pytest.raises(ferry.InvalidArgument, match=phrase):
            trainer.publish(model, bad, 2, layout=hf)
    with pytest.raises(ferry.InvalidArgument, match="the layout has 2 ranks; say which"):
        trainer.fetch(model, layout=ferry.layout(whole.config, "vllm", tp=2))
    with pytest.raises(ferry.InvalidArgument, match="has the shape"):
        trainer.fetch(model, layout=ferry.layout(whole.config.to_dict() | {"vocab_size": 9}, "hf"))


def sync_dtensors(model):
    """On four ranks. PyTorch's own distribute_tensor says what each should hold."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh, pair = init_device_mesh("cpu", (2, 2)), DeviceMesh("cpu", [1, 3])
    places = [
        (mesh, [Shard(0), Shard(0)]),
        (mesh, [Shard(1), Shard(0)]),
        (mesh, [Replicate(), Shard(1)]),
        (mesh, [_StridedShard(0, split_factor=2), Shard(0)]),
        (mesh, [Shard(1), _StridedShard(0, split_factor=2)]),
        (pair, [Shard(0)]),
    ]
    shapes = [(8, 6), (13, 5), (1, 3)]
    whole = {str(shape): torch.arange(1.0, shape[0] * shape[1] + 1).view(shape) for shape in shapes}

    def spread(place, scale):
        return {
            k: distribute_tensor(v * scale, *place, src_data_rank=None) for k, v in whole.items()
        }

    with ferry.connect() as client:
        for version, source in enumerate(places, 1):
            client.publish(
                model, spread(source, version), version, dist.get_rank(), 4, keep=9
            ).wait()
            for target in places:
                into = spread(target, 0)
                client.fetch(model, version, into=into)
                for name, expected in spread(target, version).items():
                    assert torch.equal(into[name].to_local(), expected.to_local()), (source, target)
        with pytest.raises(ferry.InvalidArgument, match="redistribute"):
            client.publish(
                model, {"w": DTensor.from_local(torch.ones(2), mesh, [Partial()] * 2)}, 9
            )


def test_dtensors_of_any_placements_need_no_preset(cluster, workers, model):
    workers.run([cluster.addresses[node] for node in (0, 0, 1, 2)], sync_dtensors, model)


def ferry_at(cluster, node, *arguments):
    done = run_ferry("--address", cluster.addresses[node], *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_a_published_checkpoint_is_exported_byte_for_byte(
    cluster, reader, model, saved, tmp_path, family
):
    assert "published version 1 of" in ferry_at(cluster, 0, "publish", model, saved(family))
    ferry_at(cluster, 1, "export", model, tmp_path / "back")
    assert weights_of(tmp_path / "back") == weights_of(saved(family))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    parameters = dict(loaded.named_parameters())
    assert_same(as_torch(reader.fetch(model)), {k: v.detach() for k, v in parameters.items()})
    reader.fetch(model, into=loaded.state_dict())

    assert "in 2 files" in ferry_at(
        cluster, 2, "export", model, tmp_path / "tp", "--to", "vllm:tp=2"
    )
    reshard(saved(family), tmp_path / "expected", "vllm:tp=2")
    for path in (tmp_path / "expected").glob("rank*"):
        assert (tmp_path / "tp" / path.name).read_bytes() == path.read_bytes()
    ferry_at(cluster, 1, "publish", model, tmp_path / "tp")
    ferry_at(cluster, 0, "export", model, tmp_path / "again", "--version=2")
    assert weights_of(tmp_path / "again") == weights_of(saved(family))


def test_the_command_takes_any_safetensors_and_lists_and_drops(cluster, model, saved, tmp_path):
    tensors = {"a": torch.randn(3, 2), "n": torch.tensor(4)}
    save_file(tensors, path := tmp_path / "plain.safetensors")
    ferry_at(cluster, 0, "publish", model, path, "--version", 40, "--dtype", "bfloat16")
    ferry_at(cluster, 0, "publish", model, path)
    listed = json.loads(ferry_at(cluster, 1, "versions", model, "--json"))["versions"]
    assert [(info["version"], info["size_bytes"]) for info in listed] == [
        ("40", "20"),
        ("41", "32"),
    ]
    assert ferry_at(cluster, 1, "versions").count(model) == 2
    assert model not in ferry_at(cluster, 1, "--namespace=other", "versions")
    ferry_at(cluster, 1, "export", model, tmp_path / "out")
    assert_same(load_file(tmp_path / "out/model.safetensors"), tensors)

    shutil.copy(saved("llama") / "config.json", tmp_path)
    for arguments, phrase in [
        (["export", model, tmp_path / "new", "--to=vllm:tp=2"], "give --config"),
        (["export", model, tmp_path / "new", "--config", tmp_path], "it has no tensor"),
        (["export", model, tmp_path / "new", "--version=7"], "has no version 7"),
        (["publish", model, path], "or give --raw"),
        (["drop", "absent"], "'absent' is not there"),
    ]:
        done = run_ferry("--address", cluster.addresses[1], *arguments)
        assert done.returncode == 2 and phrase in done.stderr
    assert not list(tmp_path.glob("*new*"))
    ferry_at(cluster, 0, "publish", model, path, "--raw")
    assert ferry_at(cluster, 2, "drop", model).count("dropped version") == 2


def test_the_rl_example():
    with started([sys.executable, "examples/rl_weight_sync.py"]) as example:
        first, second, killing, again, third = output_of(example, quiet=False).splitlines()
    assert "version 1: 1." in first and "version 2:" in second and "killing" in killing
    assert "version 2: 0.0 MB" in again and "version 3:" in third
