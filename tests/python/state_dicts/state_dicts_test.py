"""State dicts as the frameworks make them."""

import contextlib
import io
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import tensorferry as ferry
from models import new_model, tiny_model
from weight_harness import as_torch, assert_same, publish

pytestmark = pytest.mark.filterwarnings("ignore:.*(ShardedTensor|quantiz|MaskedTensor)")


@contextlib.contextmanager
def as_rank(rank, size):
    """Sharding needs no communication, so one process can be each rank in turn."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # It would give the next rank this one's mesh.


def numbered(rows):
    return {f"w{n}": torch.arange(1.0, 2 * n + 1).view(n, 2) for n in rows}


def check_ranks(client, model, whole, size, shard):
    """`shard` makes a rank's state dict, and returns it with the plain tensors in it."""
    publish([client], model + "whole", whole, 1)
    for rank in range(size):
        with as_rank(rank, size):
            state, plain = shard(rank)
            task = client.publish(model, state, 1, rank, size, run="job")
            expected = [tensor.clone() for tensor in plain]
            for tensor in plain:
                tensor.zero_()
            client.fetch(model + "whole", into=state)
            assert all(map(torch.equal, plain, expected)), rank
    task.wait()
    assert_same(as_torch(client.fetch(model)), whole)


@pytest.mark.parametrize("shape", [(4, 2), (2, 3), (3, 4), (2, 2, 2)])
def test_fsdp2_over_tp_with_any_number_of_rows(trainer, model, shape):
    whole = numbered([*range(1, 15), 17, 26, 33, 131, 32001])
    names = ("replica", "dp", "tp")[-len(shape) :]

    def shard(rank):
        mesh, module = init_device_mesh("cpu", shape, mesh_dim_names=names), torch.nn.Module()
        for name, value in whole.items():
            spread = distribute_tensor(value.clone(), mesh["tp"], [Shard(0)], src_data_rank=None)
            module.register_parameter(name, torch.nn.Parameter(spread))
        state = fully_shard(module, mesh=mesh[names[:-1]]).state_dict()
        return state, [value.to_local() for value in state.values()]

    check_ranks(trainer, model, whole, math.prod(shape), shard)


@pytest.mark.parametrize("dp, tp", [(4, 2), (3, 4)])
def test_distribute_tensors_strided_rows_are_right_or_refused(trainer, model, dp, tp):
    publish([trainer], model, whole := numbered(range(1, 35)), 1)
    wrong, refused, placements = set(), set(), [_StridedShard(0, split_factor=tp), Shard(0)]
    for rank in range(dp * tp):
        with as_rank(rank, dp * tp):
            mesh = init_device_mesh("cpu", (dp, tp))
            for name, value in whole.items():
                expected = distribute_tensor(value, mesh, placements, src_data_rank=None)
                into = distribute_tensor(value * 0, mesh, placements, src_data_rank=None)
                try:
                    trainer.fetch(model, into={name: into})
                except ferry.InvalidArgument as error:
                    assert "not as fully_shard does" in str(error)
                    refused.add(name)
                    continue
                if not torch.equal(into.to_local(), expected.to_local()):
                    wrong.add(name)
    assert wrong <= refused and bool(refused) == (tp > 2)


def test_a_sharded_tensor_may_have_several_local_shards_or_none(trainer, model):
    whole, owners = numbered([7]), [0, 2, 0]
    metadata = sharded_tensor.ShardedTensorMetadata(
        [
            sharded_tensor.ShardMetadata([start, 0], [end - start, 2], f"rank:{owner}/cpu")
            for owner, (start, end) in zip(owners, itertools.pairwise([0, 2, 3, 7]), strict=True)
        ],
        torch.Size([7, 2]),
        sharded_tensor.TensorProperties(torch.float32),
    )

    def shard(rank):
        own = [
            sharded_tensor.Shard(part.clone(), place)
            for part, place in zip(
                whole["w7"].split([2, 1, 4]), metadata.shards_metadata, strict=True
            )
            if place.placement.rank() == rank
        ]
        made = sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata(
            own, metadata
        )
        return {"w7": made}, [part.tensor for part in own]

    check_ranks(trainer, model, whole, 3, shard)


@pytest.mark.parametrize("with_layout", [False, True])
def test_a_frameworks_own_state_is_no_weight(trainer, model, with_layout):
    whole = tiny_model("qwen2")
    options = {"layout": ferry.layout(whole.config, "hf")} if with_layout else {}
    forms = [None, io.BytesIO(b"x"), torch.ones(3, dtype=torch.uint8), {"amax": 1}]
    extra = {f"model.layers.{i}.mlp._extra_state": form for i, form in enumerate(forms)}
    name = "model.layers.0.self_attn.attn._k_scale"
    into = {key: torch.zeros_like(value) for key, value in whole.state_dict().items()}
    into[name] = torch.tensor(7.0)

    trainer.publish(model, whole.state_dict() | extra, 1, **options).wait()
    assert trainer.fetch(model).tensors.keys() == whole.state_dict().keys()
    trainer.fetch(model, into=into | extra, **options)
    assert_same(into, whole.state_dict() | {name: torch.tensor(7.0)})
    with pytest.raises(ferry.Error, match="_k_scale|is empty"):
        trainer.fetch(model, into={name: into[name]}, **options)

    trainer.publish(model, into, 2, **options).wait()
    assert (name in trainer.fetch(model).tensors) != with_layout
    trainer.publish(model, into | {name: torch.tensor(0.5)}, 3).wait()
    trainer.fetch(model, into=into, **options)
    assert into[name] == 0.5


def test_fetched_tensors_go_into_load_state_dict(client, model):
    source, engine = tiny_model("llama"), new_model("llama")
    for parameter in engine.parameters():
        parameter.zero_()
    publish([client], model, source.state_dict(), 1)
    tensors = client.fetch(model).tensors
    engine.load_state_dict(tensors)
    assert_same(engine.state_dict(), source.state_dict())
    with pytest.raises(AttributeError, match=r"tensor\.torch\(\) for name"):
        engine.load_state_dict(tensors, assign=True)


@pytest.mark.parametrize(
    "published, wanted",
    [
        ("_orig_mod.{}", "{}"),
        ("{}", "module.{}"),
        ("module.{}", "_orig_mod.{}"),
        ("{}", "{}s"),
    ],
)
def test_a_missing_name_is_shown_with_the_nearest(trainer, model, published, wanted):
    names = list(tiny_model("llama").state_dict())
    publish([trainer], model, {published.format(name): torch.ones(1) for name in names}, 1)
    for name in names[::5]:
        for options in (
            {"names": [wanted.format(name)]},
            {"into": {wanted.format(name): torch.ones(1)}},
        ):
            with pytest.raises(ferry.NotFound, match=f"nearest is '{published.format(name)}'"):
                trainer.fetch(model, **options)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


@pytest.mark.parametrize(
    "make, phrase",
    [
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2, 2)), "Wrapper"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "dequantize"),
        (lambda: torch.ones(2, device="meta"), "has no values"),
        (lambda: torch.nn.UninitializedParameter(), "lazy"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
        (lambda: torch.qint8, "it is torch.qint8; give a tensor"),
        (lambda: 3, "it is 3; give a tensor"),
    ],
)
def test_an_unsupported_value_gets_a_true_message(trainer, model, make, phrase):
    with pytest.raises(ferry.InvalidArgument, match=rf"state_dict\['w'\].*{phrase}"):
        trainer.publish(model, {"w": make()}, 1)
    with pytest.raises(ferry.InvalidArgument, match=rf"into\['w'\].*{phrase}"):
        trainer.fetch(model, into={"w": make()})
