"""The five scenarios that the service began with, on plain torch tensors and judged by torch."""

import itertools
import os

import pytest
import torch

import tensorferry as ferry
from harness import Job

FULL = "FERRY_TEST_FULL" in os.environ
MODEL_FLOATS = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("nodes", [[0, 0], [0, 1], [0], [2, 0, 2], [1, 0, 1, 2, 1]], ids=str)
@pytest.mark.parametrize("flags", [(True, False), (False, False), (True, True)], ids=str)
def test_all_gather(cluster, nodes, flags):
    xs = torch.rand(len(nodes), 100, 200, generator=torch.Generator().manual_seed(0))

    def gather(group):
        for out in [], [torch.empty(100, 200) for _ in nodes], torch.empty(100 * len(nodes), 200):
            group.all_gather(out, xs[group.rank], *flags).wait()
            assert torch.equal(torch.cat(out) if isinstance(out, list) else out, xs.flatten(0, 1))

    with Job(cluster, nodes) as job:
        job.run(gather)


def test_move(client):
    source, destination = torch.ones(2, 3), torch.zeros(2, 3, dtype=torch.float16)
    client.move(source, destination)
    assert destination.sum() == 6 and source.numel() == 0


@pytest.mark.parametrize("target", [(1, 1, 1), (1, 2, 1), (1, 2, 2), (2, 1, 1)], ids=str)
def test_reshape(client, target):
    pp, tp, dp = target
    # A merged cell lists its files by pp, then tp, then dp; the target's dp ranks split that list.
    files = torch.arange(8).reshape(2, pp, 2 // pp, tp, 2 // tp)
    expected = files.permute(1, 3, 2, 4, 0).reshape(pp, tp, dp, -1).permute(2, 0, 1, 3)
    source, target = ferry.Topology(pp=2, tp=2, dp=2), ferry.Topology(pp=pp, tp=tp, dp=dp)
    assert client.can_reshape(source, target) and not client.can_reshape(target, source)
    assert client.plan_reshape(source, target) == expected.tolist()
    with pytest.raises(ferry.InvalidArgument):
        client.plan_reshape(target, source)


@pytest.mark.parametrize("count", [1, 100, 1000, 10_000, 100_000])
@pytest.mark.parametrize("dtype", MODEL_FLOATS, ids=str)
def test_intervals(client, dtype, count):
    generator = torch.Generator().manual_seed(count)
    whole = torch.randn(10**8 if FULL else 400_000, generator=generator).to(dtype)
    order, stride = torch.randperm(count, generator=generator), len(whole) // count
    intervals = torch.stack([order * stride, order * stride + stride // 2], dim=1)

    packed = client.slice_intervals(whole, intervals)
    assert torch.equal(packed, whole.view(count, stride)[order, : stride // 2].flatten())

    expected = whole.clone()
    expected.view(count, stride)[:, : stride // 2] *= -1
    client.set_intervals(-packed, whole, intervals.tolist())
    assert torch.equal(whole, expected)


@pytest.mark.parametrize("dtype", MODEL_FLOATS, ids=str)
def test_fp8(client, dtype):
    generator = torch.Generator().manual_seed(0)
    for head_size, block_size in itertools.product([64, 80, 96, 112, 128, 256], [8, 16, 32]):
        cache = torch.empty(1024 if FULL else 4, 8, head_size, block_size, dtype=dtype)
        cache.uniform_(-224, 224, generator=generator)
        encoded, decoded = torch.empty_like(cache, dtype=torch.uint8), torch.empty_like(cache)
        client.convert_fp8(cache, encoded)
        client.convert_fp8(encoded, decoded)
        assert torch.equal(encoded, cache.to(torch.float8_e4m3fn).view(torch.uint8))
        torch.testing.assert_close(decoded, cache, atol=0.001, rtol=0.1)
