"""The package on GPUs, real or simulated, with no PyTorch."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tensorferry as ferry
from harness import MIB, PATIENCE, Job, connect, gpu_cluster, output_of, run, started
from own_gpu import Array, Stream, described_by, gpu_count


@pytest.fixture(scope="module")
def cluster():
    with gpu_cluster(gpu_count()) as running:
        yield running


@pytest.fixture
def local(cluster):
    with connect(cluster, 0) as client:
        yield client


def is_simulated(client):
    client.empty(0, "uint8", "cuda:0")
    return client.status()["gpus"][0]["model"] == "Simulated GPU"


def test_tensors_move_and_are_copied_for_numpy(client):
    tensor = client.tensor(np.arange(6.0).reshape(2, 3), device="cuda:0")
    assert tensor.device == client.tensor(tensor).device == "cuda:0"
    halves = client.zeros((2, 3), "float16", "cuda:0")
    client.move(tensor, halves)
    assert tensor.numel() == 0 and np.asarray(halves).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert np.from_dlpack(halves, device="cpu").sum() == 15
    with pytest.raises(ferry.InvalidArgument, match="without a copy"):
        np.asarray(halves, copy=False)
    assert halves.to_("cpu").device == "cpu" and halves.numpy().sum() == 15


def test_dlpack_gives_the_gpus_own_memory(local):
    values = np.arange(5, dtype=np.int32)
    tensor, stream = local.tensor(values, "cuda:0"), Stream(0)
    capsule = tensor.__dlpack__(stream=stream.handle)
    head = described_by(capsule)
    assert tensor.__dlpack_device__() == (head.device_type, head.device_id) == (2, 0)
    assert stream.read(head.data, values).tolist() == [0, 1, 2, 3, 4]
    with ferry.use_stream(stream.handle):
        stream.copy(head.data, head.data + 16, 4)
        assert tensor.numpy().tolist() == [4, 1, 2, 3, 4]


def test_a_gpus_into_is_written_by_the_client_alone():
    with ferry.LocalCluster(1, ["--gpus=none"]) as cluster, connect(cluster, 0) as client:
        client.publish("m", {"w": np.arange(5.0)}, 1).wait(PATIENCE)
        stream = Stream(0)
        with ferry.use_stream(stream.handle):
            into = {"w": Array(stream, np.zeros(5))}
            client.fetch("m", into=into)
            assert into["w"].tolist() == [0, 1, 2, 3, 4]


def counts(since=None):
    count = ctypes.CDLL("libcuda.so.1").gpu_sim_count
    count.restype = ctypes.c_size_t
    names = "copies", "pageable_copies", "copied_bytes", "synchronizations", "registrations"
    return {name: count(name.encode()) - (since[name] if since else 0) for name in names}


@pytest.mark.parametrize("reader_node", [0, 1])
def test_weights_take_one_dma_each_way_with_no_gpu_in_the_daemon(local, reader_node):
    stream, simulated = Stream(0), is_simulated(local)
    values = {name: np.arange(size) for name, size in {"a": 3 * MIB // 2, "b": 5, "c": 777}.items()}
    with ferry.LocalCluster(2, ["--gpus=none"]) as cluster, ferry.use_stream(stream.handle):
        trainer, reader = connect(cluster, 0), connect(cluster, reader_node)
        into = {name: Array(stream, 0 * own) for name, own in values.items()}
        for version in range(6):
            state = {name: Array(stream, own + version) for name, own in values.items()}
            start = simulated and counts()
            trainer.publish("m", state, version, keep=1).wait(PATIENCE)
            reader.fetch("m", into=into)
            if simulated and version >= 4:  # By when every arena has been registered.
                assert counts(start) == {
                    "copies": 2 * len(values),
                    "pageable_copies": 0,
                    "copied_bytes": 2 * sum(own.nbytes for own in values.values()),
                    "synchronizations": 2,
                    "registrations": 0,
                }
            for name, own in values.items():
                assert np.array_equal(into[name].tolist(), own + version)


@pytest.mark.parametrize("fault", [None, "no-registration"])
def test_a_gpus_columns_come_straight_from_the_shards(local, folder, fault):
    if fault and not is_simulated(local):
        pytest.skip("this needs the simulator")
    program = """
        import os, pathlib, numpy as np, tensorferry as ferry
        from own_gpu import Array, Stream
        if os.environ["FAULT"]:
            pathlib.Path(os.environ["GPU_SIM_FAULTS"], f"no-registration.{os.getpid()}").touch()
        stream, client = Stream(0), ferry.connect()
        whole = np.arange(1200 * 1000, dtype=np.float32).reshape(1200, 1000)
        with ferry.use_stream(stream.handle):
            client.publish("m", {"w": Array(stream, whole)}, 1).wait()
            for dtype, copy_count in (np.float32, "0"), (np.float16, "1"):
                own = Array(stream, np.zeros((30, 300), dtype))
                client.fetch("m", into={"w": ferry.Shard(own, whole.shape, (7, 11))})
                assert np.array_equal(own.tolist(), whole[7:37, 11:311].astype(dtype))
                assert client.status()["weights"]["copy_count"] == copy_count
    """
    with ferry.LocalCluster(1, ["--gpus=none"]) as cluster:
        run(
            program,
            FERRY_ADDRESS=cluster.addresses[0],
            FAULT=fault or "",
            GPU_SIM_FAULTS=str(folder),
            PYTHONPATH=os.pathsep.join(sys.path),
        )
    assert bool(list(Path(folder).glob("*.met"))) == bool(fault)


def test_another_librarys_arrays_serve_in_every_op(local):
    stream = Stream(0)
    with ferry.use_stream(stream.handle):
        whole = Array(stream, np.arange(8, dtype=np.float32))
        packed = local.slice_intervals(whole, [(6, 8), (1, 2)])
        assert whole.asked_for_stream == stream.handle
        assert (packed.device, packed.numpy().tolist()) == ("cuda:0", [6, 7, 1])
        local.set_intervals(packed, whole, Array(stream, np.array([[0, 3]])))
        codes = Array(stream, np.zeros(8, np.uint8))
        local.convert_fp8(whole, codes)
        assert codes.tolist() == [0x4C, 0x4E, 0x38, 0x44, 0x48, 0x4A, 0x4C, 0x4E]
        host = np.zeros(8, np.int64)
        local.move(whole, host)
        assert host.tolist() == [6, 7, 1, 3, 4, 5, 6, 7]
        assert local.tensor(whole).device == "cuda:0"


def test_the_stream_is_pytorchs_current_one_unless_another_is_chosen(local, monkeypatch):
    stream, chosen = Stream(0), Stream(0)
    array = Array(stream, np.ones(1))
    array.tolist()
    local.tensor(array)
    assert array.asked_for_stream == 1

    def current_stream(gpu):
        return SimpleNamespace(cuda_stream={0: stream.handle}[gpu])

    cuda = SimpleNamespace(is_initialized=lambda: True, current_stream=current_stream)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, Tensor=()))
    local.tensor(array)
    assert array.asked_for_stream == stream.handle
    with ferry.use_stream(chosen.handle):
        local.tensor(array)
    assert array.asked_for_stream == chosen.handle


FULL_GPU_CALLS = {
    "open": lambda c, x: c.empty(0, "uint8", "cuda:1"),
    "empty": lambda c, x: c.empty(8 * MIB, "uint8", "cuda:0"),
    "to_": lambda c, x: c.zeros(8 * MIB, "uint8").to_("cuda:0"),
    "staging": lambda c, x: c.move(Array(Stream(0), np.ones(MIB)), np.zeros(MIB)),
    "slice": lambda c, x: c.slice_intervals(x, [(0, 8 * MIB)]),
    "publish": lambda c, x: c.publish("m", {"w": x}, 2, device="cuda:0").wait(),
    "fetch": lambda c, x: c.fetch("m", device="cuda:0"),
    "all_gather": lambda c, x: c.group("g", 0, 1, "gloo").all_gather([], x),
    "all_gather_shared": lambda c, x: c.group("g", 0, 1, "gloo").all_gather_shared(x),
}


@pytest.mark.parametrize(
    ("call", "helps"), [*((call, True) for call in FULL_GPU_CALLS), ("empty", False)]
)
def test_a_full_gpu_is_tried_again_with_pytorchs_cache_empty(
    local, folder, monkeypatch, call, helps
):
    if not is_simulated(local) or gpu_count() < 2:
        pytest.skip("this needs two simulated GPUs")
    emptied = []

    def empty_cache():
        emptied.append(True)
        if helps:
            Path(f"{fault}.met").unlink()

    stream = SimpleNamespace(cuda_stream=0)
    cuda = SimpleNamespace(
        is_initialized=lambda: True, current_stream=lambda _: stream, empty_cache=empty_cache
    )
    torch = SimpleNamespace(cuda=cuda, Tensor=(), nn=SimpleNamespace(Parameter=()))
    torch.utils = SimpleNamespace(dlpack=SimpleNamespace(to_dlpack=None))
    with (
        ferry.LocalCluster(environment=lambda _: {"GPU_SIM_FAULTS": str(folder)}) as cluster,
        connect(cluster, 0) as client,
    ):
        x = client.zeros(8 * MIB, "uint8", "cuda:0")
        client.publish("m", {"w": np.zeros(8 * MIB, np.uint8)}, 1).wait()
        monkeypatch.setitem(sys.modules, "torch", torch)
        with pytest.raises(ferry.OutOfMemory):
            client.empty(1 << 45, "uint8")  # The host's memory is not PyTorch's to free.
        fault = Path(folder, f"out-of-memory.{cluster.pids[0]}")
        fault.touch()
        with contextlib.nullcontext() if helps else pytest.raises(ferry.OutOfMemory):
            FULL_GPU_CALLS[call](client, x)
        assert len(emptied) == 1


def test_collectives_of_arrays_by_nccl(cluster):
    def work(group):
        stream = Stream(group.rank % gpu_count())
        with ferry.use_stream(stream.handle):
            x, gathered = Array(stream, np.full(3, group.rank + 1.0)), []
            group.all_gather(gathered, x)
            task = group.all_reduce(x, sync_op=False)
            task.wait()
            total = x.tolist()
            task.synchronize()
            assert task.done() and gathered[0].device == f"cuda:{stream.gpu}"
            return total, [part.numpy()[0] for part in gathered]

    with Job(cluster, [0, 1]) as job:
        assert job.run(work) == [([3, 3, 3], [1, 2])] * 2


def test_a_rank_may_exit_right_after_its_wait():
    if gpu_count() < 2:
        pytest.skip("it needs two GPUs")
    program = """
        import ctypes, os, numpy, tensorferry as ferry
        client = ferry.connect(os.environ["ADDRESS"])
        group, x = client.group("g", 0, 2), client.tensor(numpy.full(3, 7.0), "cuda:0")
        view = x.__dlpack__()
        group.broadcast(x, 0)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((client, group, view)))
    """
    late = {"GPU_SIM_LAG_US": "200000", "NCCL_SOCKET_IFNAME": "lo"}
    with (
        ferry.LocalCluster(environment=lambda _: late) as cluster,
        started(program, ADDRESS=cluster.addresses[0]) as leaver,
        connect(cluster, 0) as client,
    ):
        x = client.zeros(3, "float64", "cuda:1")
        client.group("g", 1, 2, timeout=PATIENCE).broadcast(x, 0)
        assert x.numpy().tolist() == [7, 7, 7] and output_of(leaver) == ""


def test_the_embedded_daemon_serves_gpus_that_its_starter_does_not_see(folder):
    if gpu_count() < 2 or "CUDA_VISIBLE_DEVICES" in os.environ:
        pytest.skip("it needs two GPUs, and all of the host's")
    program = """
        import tensorferry as ferry
        client = ferry.connect()
        print(client.zeros(1, "uint8", "cuda:0").device, client.status()["gpus"][0]["device"])
    """
    variables = {"FERRY_SOCKET": str(folder / "s"), "FERRY_EXIT_WHEN_IDLE": "1s"}
    assert run(program, CUDA_VISIBLE_DEVICES="1", **variables) == "cuda:0 cuda:1\n"


def test_health_shows_a_failed_gpu(local, folder):
    if not is_simulated(local) or gpu_count() < 2:
        pytest.skip("this needs two simulated GPUs")
    grpc = pytest.importorskip("grpc")
    with (
        ferry.LocalCluster(environment=lambda _: {"GPU_SIM_FAULTS": str(folder)}) as cluster,
        connect(cluster, 0) as client,
        grpc.insecure_channel(cluster.addresses[0], [("grpc.enable_http_proxy", 0)]) as channel,
    ):

        def serving(*services):
            check = channel.unary_unary("/grpc.health.v1.Health/Check")
            asked = [bytes([10, len(name)]) + name.encode() for name in services]
            return [check(request, timeout=60) == b"\x08\x01" for request in asked]

        tensors = [client.zeros(1, dtype, "cuda:0") for dtype in ("int8", "int16")]
        client.zeros(1, "int8", "cuda:1")
        assert serving("", "gpus", "cuda:0", "cuda:1") == [True] * 4
        Path(folder, f"kernel-fault.{cluster.pids[0]}").touch()
        with pytest.raises(ferry.Unavailable, match="cuda:0 has failed"):
            client.move(*tensors)
        assert serving("", "gpus", "cuda:0", "cuda:1") == [True, False, False, True]
