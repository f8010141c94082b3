"""Ops on a local client's own arrays run in its process, and large reductions overlap staging."""

import numpy as np
import pytest
import torch

import tensorferry as ferry
from daemons import Fleet
from harness import MIB, Job, frozen, in_threads, same_bits

FP8 = torch.float8_e4m3fn


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def misaligned(tensor):
    memory = bytearray(tensor.nbytes + 1)
    moved = torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)
    moved.view(-1).view(torch.uint8).copy_(tensor.view(-1).view(torch.uint8))
    return moved


@pytest.mark.parametrize("form", [torch.clone, strided, misaligned])
def test_they_need_neither_the_daemons_time_nor_its_memory(form):
    values = torch.randn(2500, 2001, generator=torch.Generator().manual_seed(0)).bfloat16()
    scales = values.abs().amax(1).float() / 448
    codes = (values.float() / scales[:, None]).to(FP8)

    def blank(like):
        return form(torch.zeros_like(like.view(torch.uint8)).view(like.dtype))

    with Fleet(1, "--memory_limit=4MiB") as (daemon,), daemon.connect() as client:
        cast, plain, scaled, back = (blank(like) for like in (values.float(), codes, codes, values))
        quantized = blank(codes), blank(scales)
        with frozen(daemon.pid):
            client.move(form(values), cast)
            client.convert_fp8(form(values), plain)
            client.convert_fp8(form(values), scaled, scale=form(scales), axis=0)
            client.quantize_fp8(form(values), axis=0, out=quantized)
            client.dequantize_fp8(form(codes), form(scales), axis=0, out=back)
    for ours, right in [
        (cast, values.float()),
        (plain, values.to(FP8)),
        (scaled, codes),
        *zip(quantized, (codes, scales), strict=True),
        (back, (codes.float() * scales[:, None]).bfloat16()),
    ]:
        assert same_bits(ours.clone(memory_format=torch.contiguous_format), right)


def test_the_callers_floating_point_mode_changes_nothing_and_is_kept(client):
    tiny, wide = torch.tensor([1e-39]), torch.zeros(1, dtype=torch.float64)
    expected = tiny.double()
    try:
        torch.set_flush_denormal(True)
        client.move(tiny.clone(), wide)
        assert tiny.double() == 0
    finally:
        torch.set_flush_denormal(False)
    assert wide == expected > 0


def test_an_input_may_overlap_the_output(client):
    memory = torch.arange(3_000_000, dtype=torch.float32) % 16
    expected = memory.to(FP8)
    client.convert_fp8(memory, codes := memory.view(torch.uint8)[-len(memory) :])
    assert same_bits(codes.view(FP8), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda c, new: c.move(new(3), new(2)),
        lambda c, new: c.convert_fp8(new(2), new(2)),
        lambda c, new: c.convert_fp8(new(2), new(3, "uint8")),
        lambda c, new: c.convert_fp8(new(2), new(2, "uint8"), scale=-1),
        lambda c, new: c.convert_fp8(new(2), new(2, "uint8"), scale=new(2), axis=0),
        lambda c, new: c.convert_fp8(new(2), new(2, "uint8"), scale=new(2), axis=1),
        lambda c, new: c.quantize_fp8(new(2), axis=0, out=(new(2, "uint8"), new(3))),
        lambda c, new: c.dequantize_fp8(new(2, "int8"), new(1), out=new(2)),
    ],
)
def test_the_refusals_are_the_daemons(client, call):
    messages = []
    for make in np.zeros, client.zeros:
        with pytest.raises(ferry.InvalidArgument) as caught:
            call(client, lambda count, dtype="float32": make(count, dtype))  # noqa: B023
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_an_op_waits_for_a_collective_that_is_to_write_its_input(cluster):
    with Job(cluster, [0, 1]) as job:

        def rank(index):
            x, out = torch.ones(MIB), torch.zeros(MIB, dtype=torch.int8)
            job.groups[index].all_reduce(x, sync_op=False)
            job.clients[index].move(x, out)
            return out.unique().tolist()

        assert in_threads(rank, range(2)) == [[2], [2]]


@pytest.mark.parametrize("nodes", [[0, 0], [0, 1], [0, 1, 1, 2]])
def test_a_large_all_reduce_follows_its_staging(cluster, nodes):
    """Rank 0's slow strides keep the others waiting. The last rank stages nothing."""
    ramp = torch.arange(1777 * 3001, dtype=torch.int32).view(1777, 3001)
    with Job(cluster, nodes) as job:

        def rank(index):
            for step in 1, 2, 3:  # Later steps find the last one's bytes in the buffer.
                x = ramp * step + index
                x = x.T.contiguous().T if index == 0 else x
                x = job.clients[index].tensor(x).torch() if index == len(nodes) - 1 else x
                job.groups[index].all_reduce(x, sync_op=step == 2).wait()
                assert torch.equal(x, ramp * step * len(nodes) + sum(range(len(nodes))))

        in_threads(rank, range(len(nodes)))
