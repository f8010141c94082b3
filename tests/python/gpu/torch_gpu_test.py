"""PyTorch's CUDA tensors and streams, which need a real GPU: the GPU bundle runs this.

Elsewhere it runs on the CPU, which shows only that the tests themselves are sound.
"""

import contextlib
import os
import sys

import pytest
import torch

from harness import TORCHRUN, Job, connect, gpu_cluster, output_of, same_bits, started

ON_GPUS = "TEST_GPU_BACKENDS" in os.environ
KIND = "cuda" if ON_GPUS else "cpu"


def device_of(rank):
    return f"cuda:{rank % torch.cuda.device_count()}" if ON_GPUS else "cpu"


@contextlib.contextmanager
def late_stream(device):
    """A stream other than the default one, with some 50 ms of work ahead."""
    if not ON_GPUS:
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(10**8)
        yield
    torch.cuda.synchronize(device)


@pytest.fixture(scope="module")
def cluster():
    with gpu_cluster(torch.cuda.device_count() if ON_GPUS else 0) as running:
        yield running


@pytest.fixture
def client(cluster):
    with connect(cluster, 0) as connected:
        yield connected


def test_a_view_is_the_daemons_memory(client):
    tensor = client.zeros((2, 3), torch.bfloat16, KIND)
    view = tensor.torch()
    assert view.device == torch.device(device_of(0))
    assert view.data_ptr() == torch.from_dlpack(tensor).data_ptr()
    with late_stream(view.device):
        view.fill_(3)
        assert client.tensor(tensor, "cpu").torch().sum() == 18
    client.move(torch.ones(3), tensor)
    assert view.sum() == 6
    assert client.empty((0, 2), "int8", KIND).torch().device == view.device


def test_upstreams_moves(client):
    on_host, on_gpu = torch.zeros(2, 3), torch.ones(2, 3, device=KIND)
    client.move(on_gpu, on_host)
    assert on_host.sum() == 6 and on_gpu.numel() == 0
    halves = torch.zeros(2, 3, dtype=torch.float16, device=KIND)
    client.move(on_host, halves)
    assert halves.sum() == 6 and on_host.numel() == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_ops_on_a_trainers_own_tensors_follow_its_stream(client, dtype):
    values = torch.empty(300, 257).uniform_(-224, 224, generator=torch.Generator().manual_seed(0))
    values = values.to(KIND, dtype)
    whole, codes = torch.zeros_like(values), torch.empty(257, 300, device=KIND, dtype=torch.uint8)
    with late_stream(values.device):
        whole.copy_(values)
        client.convert_fp8(whole.T, codes)
        assert same_bits(codes.cpu(), values.T.to(torch.float8_e4m3fn).view(torch.uint8).cpu())
    with late_stream(values.device):
        whole.neg_()
        packed = client.slice_intervals(whole, [(70_001, 77_000), (3, 10)])
        assert torch.equal(packed, -torch.cat([values.view(-1)[70_001:77_000], values[0, 3:10]]))
        client.set_intervals(-packed[-7:], whole.T, [(1, 8)])
        assert torch.equal(whole[1:8, 0], values[0, 3:10])


@pytest.mark.parametrize("flags", [(True, False), (False, False), (True, True)], ids=str)
def test_all_gather_takes_its_place_in_the_stream(cluster, flags):
    xs = torch.rand(2, 100, 200, generator=torch.Generator().manual_seed(0))

    def gather(group):
        own, out = xs[group.rank].to(device_of(group.rank)), []
        x = torch.zeros_like(own)
        with late_stream(own.device):
            x.copy_(own)
            group.all_gather(out, x, *flags).wait()
            return torch.stack(out).cpu()

    with Job(cluster, [0, 1]) as job:
        assert all(torch.equal(result, xs) for result in job.run(gather))


@pytest.mark.parametrize("backend", ["nccl", "gloo"] if ON_GPUS else ["auto"])
def test_ddp_and_fsdp2_with_expandable_segments(cluster, backend):
    command = [*TORCHRUN, "--nproc-per-node=2", "tests/python/gpu/gpu_train.py", KIND]
    variables = {"FERRY_BACKEND": backend, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with started(command + cluster.addresses, **variables) as job:
        assert output_of(job, quiet=False) == "learnt\n"


def test_the_benchmark_checks_and_prints_every_row():
    command = [sys.executable, "tests/bench/gpu_bench.py", "--device", KIND]
    with started([*command, "--elements=200000", "--size=4096", "--repeats=1"]) as bench:
        rows = [row for row in output_of(bench, quiet=False).splitlines() if row[0] != "#"]
    assert len(rows) == 22
