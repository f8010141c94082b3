"""Tensors of all kinds, into the daemon and out of it."""

import gc
import inspect
import pickle
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorferry as ferry
from harness import DTYPES, FP8, Job, connect, eventually, in_threads, random_bits, same_bits


class Foreign:
    """Another library's tensor."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_goes_in_and_out_by_dlpack(client, dtype):
    for shape in (), (0, 3), (3, 5):
        x = random_bits(shape, dtype, seed=1)
        tensor = client.tensor(Foreign(x))
        assert (tensor.shape, tensor.dtype, tensor.device) == (shape, dtype, "cpu")
        assert (tensor.numel(), tensor.nbytes) == (x.numel(), x.nbytes)
        assert same_bits(tensor.torch(), x) and same_bits(torch.from_dlpack(tensor), x)
        array = np.asarray(tensor)
        assert array.dtype.name == dtype and same_bits(client.tensor(array.T).torch().t(), x)
        for spelling in dtype, x.dtype, array.dtype, array.dtype.type:
            assert same_bits(client.zeros(shape, spelling).torch(), torch.zeros_like(x))


def test_a_local_view_is_the_tensor_and_a_remote_one_a_copy(client):
    tensor = client.zeros(4, np.int32)
    tensor.numpy()[0] = tensor.torch()[1] = np.array(tensor)[2] = 1
    torch.from_dlpack(tensor, copy=True)[3] = 1
    assert np.from_dlpack(tensor).tolist() == ([1, 1, 0, 0] if client.is_local else [0] * 4)


@pytest.mark.parametrize("ending", ["del", "free", "move", "close"])
def test_a_view_outlives_its_handle_and_its_client(cluster, ending):
    client = connect(cluster, 0)
    tensor = client.tensor(np.arange(5000))
    views = tensor.numpy()[1:], tensor.torch()[1:]
    if ending == "free":
        tensor.free()
    elif ending == "move":
        client.move(tensor, np.zeros(5000))
    elif ending == "close":
        client.close()
    del tensor
    with connect(cluster, 0) as other:
        for filler in [other] if ending == "close" else [client, other]:
            _ = [filler.zeros(5000, "int64") for _ in range(20)]
        del client, filler, _
        gc.collect()
        for view in views:
            assert other.tensor(view).numpy().tolist() == list(range(1, 5000))


def test_a_view_outlives_the_daemon():
    with ferry.LocalCluster() as cluster:
        client = connect(cluster, 0)
        view = client.tensor(np.arange(5)).numpy()
    assert view.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(ferry.Unavailable):
        client.zeros(1, "int8")


def test_memory_comes_back_when_the_last_view_goes():
    with ferry.LocalCluster(flags=["--memory_limit=64M"]) as cluster, connect(cluster, 0) as client:
        view = client.empty(40 << 20, "uint8").torch()
        with pytest.raises(ferry.OutOfMemory, match="memory_limit"):
            client.empty(40 << 20, "uint8")
        del view
        assert client.empty(40 << 20, "uint8").nbytes == 40 << 20


def test_a_task_keeps_its_arrays_until_it_ends_and_no_longer(cluster):
    with Job(cluster, [0, 0]) as job:
        x = np.ones(1000)
        alive = weakref.ref(x)
        job.groups[0].all_reduce(x, sync_op=False)
        del x
        assert alive() is not None
        job.groups[1].all_reduce(np.ones(1000))
        eventually(lambda: job.clients[0].status() and alive() is None)


def test_move_empties_only_a_source_that_can_be_emptied(client):
    ones = torch.ones(2, 3)
    with torch.inference_mode():
        inferred = ones.clone()
    sources = [ones.clone(), torch.nn.Parameter(ones.clone()), inferred, client.tensor(ones)]
    for source in [*sources, ones.numpy(), Foreign(ones)]:
        destination = np.zeros((3, 2), np.float16).T
        client.move(source, destination)
        assert (destination == 1).all()
    assert [tuple(source.shape) for source in sources] == [(0,)] * 4

    client.move(ones, ones)
    with pytest.raises(ferry.InvalidArgument, match=r"\[2,3\]"):
        client.move(ones, torch.zeros(6))
    assert ones.sum() == 6


def test_awkward_inputs_give_their_values(client):
    z = torch.tensor([1 + 2j, 3 - 4j])
    record = np.array([(1, 2.5), (3, 4.5)], dtype=[("a", "i1"), ("b", "f4")])
    unaligned = np.frombuffer(b"\0" + np.array([1.5, 2.5]).tobytes(), offset=1)
    cases = [
        (z.conj(), [1 - 2j, 3 + 4j]),
        (z.conj().imag, [-2, 4]),
        (torch.ones(2, requires_grad=True) * 3, [3, 3]),
        (record["b"], [2.5, 4.5]),
        (np.array([1, 2], ">i4"), [1, 2]),
        (unaligned, [1.5, 2.5]),
        (np.broadcast_to(np.int8(7), 2), [7, 7]),
        (np.array([1, 2, 3], ml_dtypes.bfloat16)[::-2], [3, 1]),
    ]
    for given, expected in cases:
        assert client.tensor(given).torch().tolist() == expected


def test_a_shard_keeps_its_place_and_serves_as_its_local_tensor(client):
    shard = ferry.Shard(torch.arange(6.0).reshape(2, 3), global_shape=(4, 3), offset=(2, 0))
    tensor = client.tensor(client.tensor(shard))
    assert tensor.to_("cpu") is tensor and tensor.shard.local is tensor
    assert (tensor.shard.global_shape, tensor.shard.offset) == ((4, 3), (2, 0))
    assert torch.equal(client.slice_intervals(shard, [(4, 6)]), torch.tensor([4.0, 5.0]))
    assert client.zeros(1, "int8").shard is None


def test_interval_ops_take_any_kind_and_touch_only_their_intervals(client):
    whole = np.arange(12).reshape(3, 4)
    lists = [(6, 8), (1, 3)], np.array([[6, 8], [1, 3]], np.int32), zip([6, 1], [8, 3], strict=True)
    for source, intervals, kind in zip(
        [whole.T, torch.tensor(whole).T, Foreign(whole.T), client.tensor(whole.T)],
        [*lists, client.tensor(np.array(lists[0]))],
        [np.ndarray, torch.Tensor, ferry.Tensor, ferry.Tensor],
        strict=True,
    ):
        packed = client.slice_intervals(source, intervals)
        assert type(packed) is kind and np.from_dlpack(packed).tolist() == [2, 6, 4, 8]
    out = np.zeros(4, np.int64)
    assert client.slice_intervals(whole, [(1, 3)], out=out[::2]).base is out
    assert out.tolist() == [1, 0, 2, 0] and client.slice_intervals(whole, []).shape == (0,)
    client.set_intervals(np.array([-1, -2]), whole.T, [(2, 4)])
    assert whole.tolist() == [[0, -2, 2, 3], [4, 5, 6, 7], [-1, 9, 10, 11]]


@pytest.mark.parametrize(
    ("dtype", "format"), list(zip(FP8, ["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"], strict=True))
)
def test_fp8_formats_and_scale(client, dtype, format):
    x = torch.linspace(-400, 400, 1001)
    expected = (x / 2).to(getattr(torch, dtype))
    typed, raw = torch.empty_like(expected), np.empty(1001, np.uint8)
    client.convert_fp8(x, typed, scale=2)
    client.convert_fp8(x, raw, format, scale=2)
    client.convert_fp8(typed, x, scale=2)
    assert same_bits(typed, expected) and same_bits(torch.tensor(raw), expected.view(torch.uint8))
    assert torch.equal(x, expected.float() * 2)


def test_shapes_and_dtypes_are_taken_as_numpy_takes_them(client):
    for shape, dtype in (np.array(3), float), (torch.tensor(3), bool), (np.array([2, 0]), int):
        made, expected = client.empty(shape, dtype), np.empty(shape.tolist(), dtype)
        assert (made.shape, made.dtype) == (expected.shape, expected.dtype.name)


def freed_storage(offset):
    tensor = torch.ones(8)[offset:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.empty((2, -1), "int8"), r"\[2,-1\]"),
        (lambda c: c.empty((2, 1.5), "int8"), r"shape\[1\] is 1.5; give an integer"),
        (lambda c: c.empty(2**70, "int8"), "fits in 64 bits"),
        (lambda c: c.empty(2, "float"), "'float'; use one of: bool, "),
        (lambda c: c.empty(2, torch.complex32), "complex32"),
        (lambda c: c.tensor([1, 2]), r"array is \[1, 2\]; give a tensor"),
        (lambda c: c.tensor(np.ones(2, np.longdouble)), "array is refused"),
        (lambda c: c.tensor(torch.empty(2).view(torch.complex32)), "not supported"),
        (lambda c: c.move(torch.ones(8), freed_storage(0)), "storage has been freed"),
        (lambda c: c.move(torch.ones(6), freed_storage(2)), "storage has been freed"),
        (lambda c: c.tensor(ferry.Shard(np.ones(3), [4], [2])), "4"),
        (lambda c: c.move(np.ones(2), np.ones(2, ">f8")), "byte-swapped"),
        (lambda c: c.slice_intervals(np.ones(4), [(0.5, 2)]), "give pairs of integers"),
        (lambda c: c.slice_intervals(np.ones(4), [0, 2]), "give pairs of integers"),
        (lambda c: c.slice_intervals(np.ones(4), [(3, 5)]), r"\[3, ?5\)"),
        (lambda c: c.convert_fp8(np.ones(1, "f4"), np.ones(1, "u1"), "e3m4"), "use one of: e4m3"),
        (lambda c: c.convert_fp8(np.ones(1, "f4"), np.ones(1, "u1"), scale=1e99), "inf"),
        (lambda c: c.can_reshape((1, 1, 1), ferry.Topology()), "give a tensorferry.Topology"),
        (lambda c: c.group(b"name", 0, 1), "give a str"),
        (lambda c: c.group("name", 0, 1, timeout=-1), "timeout is -1"),
    ],
)
def test_bad_arguments_are_named(client, call, message):
    with pytest.raises(ValueError, match=message) as caught:
        call(client)
    assert caught.type is ferry.InvalidArgument


def test_what_is_gone_or_missing_is_an_error(client, monkeypatch):
    tensor = client.zeros(2, "bfloat16")
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(ferry.InvalidArgument, match="install ml_dtypes"):
        tensor.numpy()
    with pytest.raises(ferry.Unavailable, match="cuda:999"):
        tensor.to_("cuda:999")
    with pytest.raises(TypeError, match="belongs to its client"):
        pickle.dumps(tensor)
    tensor.free()
    tensor.free()
    with pytest.raises(ferry.NotFound):
        tensor.torch()
    client.close()
    with pytest.raises(ferry.Unavailable, match="closed"):
        client.move(np.ones(1), np.ones(1))


def test_threads_share_a_client(client):
    def work(thread):
        with client.group(f"threads {id(client)}", thread, 6) as group:
            for step in range(30):
                out = np.zeros(2000)
                client.move(client.tensor(np.full(2000, step << thread)), out)
                group.all_reduce(out, sync_op=step % 2 == 0).wait()
                assert (out == 63 * step).all()

    in_threads(work, range(6))


def test_everything_public_is_documented():
    for name in set(ferry.__all__) - {"TensorLike"}:
        members = [getattr(ferry, name)]
        members += [member for key, member in vars(members[0]).items() if key[0] != "_"]
        for member in members:
            if callable(member) or isinstance(member, property):
                assert inspect.getdoc(member), (name, member)
