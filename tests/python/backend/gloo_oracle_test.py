"""Each call is made twice, on Gloo and on ferry, and must leave the same values everywhere."""

import pytest
import torch
import torch.distributed as dist

from harness import COMPLEX, DTYPES, same_bits
from workers import ferry_group

SIZE = 4
REDUCTIONS = ["SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"]


class Tensors:
    """Makes a call's tensors, alike for both backends, and keeps them for the comparison."""

    def __init__(self, dtype):
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(dist.get_rank())
        self.made = []

    def __call__(self, *shape):
        # Sums and products of four of these are exact in any order, in all types that Gloo has.
        low = 0 if self._dtype == "bool" or self._dtype.startswith("u") else -3
        parts = torch.randint(low, 4, (2, *shape), generator=self._generator)
        parts[parts == 0] = int(self._dtype != "bool")  # The sign of a zero may differ.
        values = parts[0] + 1j * parts[1] if self._dtype in COMPLEX else parts[0]
        self.made.append(values.to(getattr(torch, self._dtype)))
        return self.made[-1]

    def each(self, *shape):
        return [self(*shape) for _ in range(SIZE)]


def all_reduce(new, rank, **options):
    return dist.all_reduce(new(3, 67), **options)


def reduce(new, rank, **options):
    x = new(3, 67)
    if rank != 1:
        new.made.clear()  # Gloo uses the other ranks' tensors as scratch space.
    return dist.reduce(x, dst=1, **options)


def reduce_scatter(new, rank, **options):
    return dist.reduce_scatter(new(2, 35), new.each(2, 35), **options)


def reduce_scatter_tensor(new, rank, **options):
    return dist.reduce_scatter_tensor(new(2, 35), new(2 * SIZE, 35), **options)


def broadcast(new, rank, **options):
    return dist.broadcast(new(5, 9), src=3, **options)


def all_gather(new, rank, **options):
    return dist.all_gather(new.each(5, 9), new(5, 9), **options)


def all_gather_into_tensor(new, rank, **options):
    return dist.all_gather_into_tensor(new(5 * SIZE, 9), new(5, 9), **options)


def gather(new, rank, **options):
    return dist.gather(new(5, 9), new.each(5, 9) if rank == 2 else None, dst=2, **options)


def scatter(new, rank, **options):
    return dist.scatter(new(5, 9), new.each(5, 9) if rank == 1 else None, src=1, **options)


def all_to_all(new, rank, **options):
    return dist.all_to_all(new.each(7, 3), new.each(7, 3), **options)


def all_to_all_single(new, rank, **options):
    return dist.all_to_all_single(new(2 * SIZE, 9), new(2 * SIZE, 9), **options)


def all_to_all_uneven(new, rank, **options):
    sent = [(rank + 2 * other) % 3 for other in range(SIZE)]
    received = [(other + 2 * rank) % 3 for other in range(SIZE)]
    out, x = new(sum(received), 9), new(sum(sent), 9)
    return dist.all_to_all_single(out, x, received, sent, **options)


def send_and_recv(new, rank, group, async_op):
    sending = dist.isend(new(5, 9), (rank + 1) % SIZE, group, tag=7)
    dist.recv(new(5, 9), (rank - 1) % SIZE, group, tag=7)
    return sending


REDUCING = [all_reduce, reduce, reduce_scatter, reduce_scatter_tensor]
COPYING = [broadcast, all_gather, all_gather_into_tensor, gather, scatter, send_and_recv]
COPYING += [all_to_all, all_to_all_single, all_to_all_uneven]


def outcome(call, dtype, **options):
    tensors = Tensors(dtype)
    work = call(tensors, dist.get_rank(), **options)
    if work is not None:
        work.wait()
    return tensors.made


def compare(call):
    """Returns the cases that Gloo supports."""
    compared = []
    with ferry_group() as group:
        for dtype in DTYPES:
            for op in REDUCTIONS if call in REDUCING else [None]:
                if op == "AVG" and "float" not in dtype and dtype not in COMPLEX:
                    continue  # Gloo fails only once it has communicated.
                options = {"op": getattr(dist.ReduceOp, op)} if op else {}
                try:
                    expected = outcome(call, dtype, group=None, async_op=False, **options)
                except (RuntimeError, ValueError, TypeError):
                    continue
                for async_op in False, True:
                    actual = outcome(call, dtype, group=group, async_op=async_op, **options)
                    assert len(actual) == len(expected)
                    assert all(map(same_bits, actual, expected)), (dtype, op, actual, expected)
                compared.append((dtype, op))
    return compared


@pytest.mark.parametrize("nodes", [[0, 0, 0, 0], [1, 0, 1, 2]], ids=["one node", "three nodes"])
@pytest.mark.parametrize("call", REDUCING + COPYING)
def test_leaves_what_gloo_leaves(cluster, workers, call, nodes):
    compared = workers.run([cluster.addresses[node] for node in nodes], compare, call)[0]
    op = "SUM" if call in REDUCING else None
    for dtype in "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64":
        assert (dtype, op) in compared
