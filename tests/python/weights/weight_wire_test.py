"""What crosses the network: each byte once, FP8, deltas, and checksums."""

import ctypes
import os
import re
from pathlib import Path

import pytest
import torch

import tensorferry as ferry
from harness import connect, in_threads, random_bits
from weight_harness import as_torch, assert_same, damage, held, publish, quantized, shards_of


def weights(seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    shapes = {"q_proj.weight": (512, 384), "mlp.experts.down_proj": (3, 200, 260)}
    shapes |= {"embed_tokens.weight": (100, 64), "q_proj.bias": (512,), "mlp.gate.weight": (3, 64)}
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


LINEAR = ["q_proj.weight", "mlp.experts.down_proj"]


def nbytes(state):
    return sum(tensor.nbytes for tensor in state.values())


def in_fp8(state, kind="fp8_block"):
    return state | {k: v for name in LINEAR for k, v in quantized(name, state[name], kind).items()}


def change(state, share):
    for tensor in state.values():
        chosen = torch.rand(tensor.shape) < share
        tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int32)[chosen] ^= 5


@pytest.mark.parametrize("parcel", ["64", "4K", "4M"])
def test_the_bytes_are_the_same_at_every_parcel_size(parcel):
    state = {f"{size} bytes": random_bits([size], "uint8", size) for size in (1, 3, 101)}
    state |= {"wide": random_bits([3, 5], "complex128", 0), "q.weight": torch.randn(130, 140)}
    with ferry.LocalCluster(2, [f"--parcel_size={parcel}"]) as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, 1)
        for version in 1, 2:
            state["q.weight"][version] += 1
            publish([trainer] * 3, "m", state, version, axis=1)
            fp8 = as_torch(reader.fetch("m", quantize="fp8_block"))
            assert_same(fp8, state | quantized("q.weight", state["q.weight"]))
            assert_same(as_torch(reader.fetch("m")), state)


def test_a_large_tensor_takes_no_more_staging_than_a_small_one(monkeypatch):
    def private_peak(pid):
        status = Path(f"/proc/{pid}/status").read_text()
        peak, shared = (
            int(re.search(rf"{key}:\s+(\d+)", status)[1]) for key in ("VmHWM", "RssShmem")
        )
        return (peak - shared) << 10

    # ASan would hold on to freed memory and to stacks, which is no staging.
    lean = "quarantine_size_mb=0:malloc_context_size=0:detect_stack_use_after_return=0"
    monkeypatch.setenv("ASAN_OPTIONS", f"{os.environ.get('ASAN_OPTIONS', '')}:{lean}")
    state = {"q.weight": torch.randn(4096, 8192)}
    with ferry.LocalCluster(2, ["--threads=2"]) as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, 1)
        publish([trainer], "small", {"w": torch.ones(1)}, 1)
        reader.fetch("small")
        before = list(map(private_peak, cluster.pids))
        publish([trainer, trainer], "large", state, 1, axis=1)
        reader.fetch("large", quantize="fp8")
        assert_same(as_torch(reader.fetch("large")), state)
        for pid, earlier in zip(cluster.pids, before, strict=True):
            assert private_peak(pid) - earlier < 16 << 20


def test_small_tensors_share_parcels(trainer, reader, model):
    state = {str(i): torch.tensor([i, -i], dtype=torch.int16) for i in range(5000)}
    publish([trainer], model, state, 1)
    into = {name: torch.zeros(2, dtype=torch.int16) for name in state}
    assert reader.fetch(model, into=into).bytes_received == 5000 * 4 + 16
    assert_same(into, state)


def test_a_byte_reaches_a_node_once_whoever_wants_it(cluster, trainer, model):
    state, sent = weights(), held(trainer, "sent_bytes")
    publish([trainer, trainer], model, state, 1)

    def fetch(rank):
        into = {name: torch.zeros_like(whole) for name, whole in state.items()}
        own = shards_of(into, rank % 3, 3, axis=1) if rank < 6 else into
        with connect(cluster, 1) as client:
            received = client.fetch(model, into=own).bytes_received
        expected = shards_of(state, rank % 3, 3, axis=1) if rank < 6 else state
        for name, value in own.items():
            assert torch.equal(
                getattr(value, "local", value), getattr(expected[name], "local", expected[name])
            )
        return received

    received = sum(in_threads(fetch, range(7)))
    assert nbytes(state) <= received == held(trainer, "sent_bytes") - sent < 1.001 * nbytes(state)
    assert trainer.fetch(model).bytes_received == 0


def test_a_restarted_engine_maps_what_its_daemon_has(cluster, trainer, model):
    publish([trainer], model, state := weights(), 1)
    with connect(cluster, 1) as first:
        first.fetch(model)
    with connect(cluster, 1) as second:
        before = second.status()["memory"][0]["used_bytes"], held(trainer, "sent_bytes")
        got = second.fetch(model)
        assert_same(as_torch(got), state)
        after = second.status()["memory"][0]["used_bytes"], held(trainer, "sent_bytes")
        assert got.bytes_received == 0 and int(after[0]) <= int(before[0]) and after[1] == before[1]


@pytest.mark.parametrize("kind", ["fp8", "fp8_block"])
@pytest.mark.parametrize("nodes, axis", [([0], 0), ([0, 2], 0), ([0, 2, 0], 1), ([2] * 7, 2)])
def test_fp8_is_the_same_from_any_layout_and_halves_the_wire(
    cluster, reader, model, kind, nodes, axis
):
    state = weights()
    state["q_proj.weight"][128:256, :128] = 0
    publish([connect(cluster, node) for node in nodes], model, state, 1, axis)
    got = reader.fetch(model, quantize=kind)
    assert_same(as_torch(got), in_fp8(state, kind))
    linear = sum(state[name].nbytes for name in LINEAR)
    assert got.bytes_received - (nbytes(state) - linear) < 0.501 * linear


def test_readers_share_fp8_buffers_too(trainer, reader, model):
    publish([trainer, trainer], model, state := weights(), 1)
    reader.fetch(model, quantize="fp8_block")
    for name in LINEAR:
        got = reader.fetch(model, names=[name], quantize="fp8_block")
        assert_same(as_torch(got), quantized(name, state[name]))
        assert got.bytes_received == 0
    got = reader.fetch(model, names=[name], quantize="fp8")
    assert_same(as_torch(got), quantized(name, state[name], "fp8"))


def test_a_model_that_is_fp8_already_keeps_its_codes_and_scales(trainer, reader, model):
    state = in_fp8(weights())
    publish([trainer], model, state, 1, dtype="bfloat16")
    assert_same(as_torch(reader.fetch(model, quantize="fp8_block", dtype="bfloat16")), state)
    into = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    with pytest.raises(ferry.InvalidArgument, match="FP8 already"):
        reader.fetch(model, into=into, quantize="fp8_block")
    assert_same(reader.fetch(model, into=into).tensors, state)


@pytest.mark.parametrize("width", [64, 192])
def test_fp8_scales_follow_the_destinations_own_grid(trainer, reader, model, width):
    whole = torch.randn(300, 384) * torch.logspace(-3, 3, 384)
    publish([trainer, trainer], model, {"w": whole}, 1)
    for first in range(0, 384, width):
        expected = quantized("w", whole[:, first : first + width])
        into = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        shard = ferry.Shard(into["w"], whole.shape, (0, first))
        reader.fetch(model, into=into | {"w": shard}, quantize="fp8_block")
        assert_same(into, expected)
    with pytest.raises(ferry.InvalidArgument, match=r"'w_scale_inv' that is float32\[3,"):
        reader.fetch(model, into={"w": shard}, quantize="fp8_block")


@pytest.mark.parametrize(
    "dtype, options",
    [
        (torch.bfloat16, {}),
        (torch.float32, {}),
        (torch.bfloat16, {"dtype": torch.float32}),
        (torch.float32, {"dtype": torch.bfloat16}),
        (torch.bfloat16, {"quantize": "fp8_block"}),
    ],
)
def test_deltas_are_exact_and_small(cluster, reader, model, dtype, options):
    trainers, state = [connect(cluster, node) for node in (0, 2)], weights(dtype=dtype)

    def sync(version):
        publish(trainers, model, state, version, axis=1)
        got = reader.fetch(model, **options)
        cast = {name: tensor.to(options.get("dtype", dtype)) for name, tensor in state.items()}
        cast["q_proj.bias"] = state["q_proj.bias"]
        assert_same(as_torch(got), in_fp8(state) if "quantize" in options else cast)
        return got.bytes_received

    full = sync(1)
    for version in 2, 3, 4:
        change(state, 0.01)
        assert sync(version) < 0.04 * nbytes(state)
    assert sync(5) < 200, "nothing has changed"
    state = weights(seed=1, dtype=dtype)
    assert sync(6) == full, "everything has changed"


def test_without_a_common_earlier_version_all_is_sent(trainer, reader, model):
    state = weights()

    def sync(version, clients):
        change(state, 0.01)
        publish(clients, model, state, version)
        got = reader.fetch(model)
        assert_same(as_torch(got), state)
        return got.bytes_received / nbytes(state)

    assert sync(1, [trainer]) > 1
    assert sync(4, [trainer, trainer]) > 1, "the layout has changed"
    assert sync(5, [trainer, trainer]) < 0.04


def bytes_at(tensor, index):
    return ctypes.string_at(tensor.data_ptr() + index * tensor.itemsize, 32)


@pytest.mark.parametrize("reader_node", [0, 1])
@pytest.mark.parametrize("options", [{}, {"quantize": "fp8_block"}])
def test_a_damaged_shard_is_reported_and_never_served(reader_node, options):
    whole = torch.randn(600, 600)
    with ferry.LocalCluster(2) as cluster:
        publish([connect(cluster, 0)], "m", {"q.weight": whole}, 1)
        damage(cluster.pids[0], bytes_at(whole, 300_000))
        reader, into = connect(cluster, reader_node), {"q.weight": torch.zeros(600, 600)}
        with pytest.raises(ferry.DataLoss, match="the shard of rank 0 has changed"):
            reader.fetch("m", **options or {"into": into})
        assert not into["q.weight"].any() and held(reader, "copy_count") == 0


@pytest.mark.parametrize("options", [{}, {"quantize": "fp8_block"}, {"dtype": "bfloat16"}])
@pytest.mark.parametrize("index", [100, 1_000_000])
def test_a_damaged_sealed_shard_never_leaves_its_node(index, options):
    state = {"bias": torch.ones(50), "q.weight": torch.randn(1200, 1200)}
    with ferry.LocalCluster(2) as cluster:
        publish([connect(cluster, 0)], "m", state, 1)
        damage(cluster.pids[0], bytes_at(state["q.weight"], index))
        with pytest.raises(ferry.DataLoss, match="the shard of rank 0 has changed"):
            connect(cluster, 1).fetch("m", **options)


def test_a_delta_on_a_damaged_base_is_noticed_and_sent_again_in_full():
    state = {"w": torch.randn(600, 600)}
    with ferry.LocalCluster(2) as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, 1)
        publish([trainer], "m", state, 1)
        reader.fetch("m")
        damage(cluster.pids[1], bytes_at(state["w"], 300_000))
        state["w"][0, 0] += 1
        publish([trainer], "m", state, 2)
        got = reader.fetch("m")
        assert_same(as_torch(got), state)
        assert nbytes(state) / 4 < got.bytes_received < nbytes(state), "only that parcel"
