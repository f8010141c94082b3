"""One rank under mpirun, which runs collectives by turns on ferry, Open MPI and PyTorch's Gloo."""

import contextlib
import copy
import importlib
import os
import re
import sys
import time
from functools import partial

import mpi4py
import numpy as np
import torch
import torch.distributed as dist
from rows import Row, by_turns
from settings import MIB, Settings

import tensorferry as ferry
import tensorferry.torch

mpi4py.rc.thread_level = "funneled"  # By default it takes locks.
MPI = importlib.import_module("mpi4py.MPI")
WORLD = MPI.COMM_WORLD
CORES = sorted(os.sched_getaffinity(0))


def describe(size):
    return f"{size // MIB} MiB" if size >= MIB else f"{size // 1024} KiB"


class Rank:
    def __init__(self, settings):
        self.settings, self.rank, self.size = settings, WORLD.rank, WORLD.size
        os.environ["FERRY_ADDRESS"] = settings.addresses[self.rank]
        store = f"file://{settings.scratch}/store"
        dist.init_process_group("gloo", store, rank=self.rank, world_size=self.size)
        self.backend = dist.new_group(backend="ferry")
        self.client = ferry.connect()
        self.group = self.client.group("bench", self.rank, self.size)
        nodes = settings.node_count
        self.place = (
            f"{self.size} ranks" if nodes == 1 else f"{nodes} nodes of {self.size // nodes}"
        )

    def time(self, call, prepare, is_right, calls=1, manner=contextlib.nullcontext):
        """From the first rank's start to the last one's end. The barriers sleep, and MPI's spin."""
        prepare()
        with manner():
            dist.barrier()
            start = time.monotonic()
            for _ in range(calls):
                call()
            span = torch.tensor([-start, time.monotonic()], dtype=torch.float64)
        dist.all_reduce(span, dist.ReduceOp.MAX)
        assert is_right()
        return span.sum().item() / calls

    @contextlib.contextmanager
    def bound(self):
        """As mpirun binds ranks, unless there are too many."""
        os.sched_setaffinity(0, [CORES[self.rank]] if self.size <= len(CORES) else CORES)
        yield
        os.sched_setaffinity(0, CORES)

    def compare(self, table, name, contenders, goals=None, repeats=11):
        """`contenders` makes them, so that a row that is left out costs nothing."""
        work = f"{name}, {self.place}"
        if not re.search(self.settings.only, f"{table}: {work}"):
            return
        samples = by_turns(contenders(), self.settings.repeats(repeats))
        if self.rank == 0:
            Row.of(table, work, samples, goals, busy_processes=self.size).send()

    def inputs(self, size):
        """Every rank's. Their sums are exact in any order."""
        ramp = np.resize(np.arange(1, 1010, dtype=np.float32), self.settings.size(size) // 4)
        return ramp + 1024 * np.arange(self.size, dtype=np.float32)[:, None]

    def calls_for(self, size):
        return self.settings.repeats(min(max(8 * MIB // size, 1), 300))

    def all_gather(self, size, peers, ours="all_gather"):
        inputs = self.inputs(size)
        # NumPy's memory has huge pages, as the daemon's has.
        x, out = inputs[self.rank].copy(), np.empty_like(inputs)
        tx, tout, parts = torch.from_numpy(x), torch.from_numpy(out), list(torch.from_numpy(out))
        own_x, own_out = self.client.tensor(x), self.client.empty(inputs.shape, "float32")
        flat, results = tout.view(-1), []

        def timed(call, view=out, **options):
            is_right = partial(np.array_equal, view, inputs)
            calls = self.calls_for(size)
            return partial(self.time, call, partial(view.fill, 0), is_right, calls, **options)

        def gather_shared():
            """Touches each page, since the result is of no use until those are mapped."""
            results.append(self.group.all_gather_shared(own_x).numpy())
            results[0].reshape(-1)[::1024].max()

        def shared_is_right():
            return np.array_equal(results.pop(), inputs + own_x.numpy()[0] - x[0])

        def change_the_input():  # Its result cannot be cleared.
            own_x.numpy()[:] += 1

        ways = {
            "all_gather": timed(partial(self.group.all_gather, own_out, own_x), own_out.numpy()),
            "staged": timed(partial(dist.all_gather_into_tensor, flat, tx, self.backend)),
            "shared": partial(
                self.time,
                gather_shared,
                change_the_input,
                shared_is_right,
            ),
        }
        others = {
            "Open MPI": timed(partial(WORLD.Allgather, x, out), manner=self.bound),
            "Gloo/list": timed(partial(dist.all_gather, parts, tx)),
            "Gloo/tensor": timed(partial(dist.all_gather_into_tensor, flat, tx)),
        }
        return {"ferry": ways[ours]} | {k: v for k, v in others.items() if k.startswith(peers)}

    def all_reduce(self, size, peers, ours="all_reduce"):
        inputs, calls = self.inputs(size), self.calls_for(size)
        x, own = inputs[self.rank].copy(), self.client.tensor(inputs[self.rank])
        # Repeated sums would overflow, and repeated maxima do not.
        op = "sum" if calls == 1 else "max"
        expected, torch_op = getattr(inputs, op)(0), getattr(dist.ReduceOp, op.upper())

        def timed(call, view=x, **options):
            prepare = partial(np.copyto, view, inputs[self.rank])
            is_right = partial(np.array_equal, view, expected)
            return partial(self.time, call, prepare, is_right, calls, **options)

        by_torch = partial(dist.all_reduce, torch.from_numpy(x), torch_op)
        by_mpi = partial(WORLD.Allreduce, MPI.IN_PLACE, x, getattr(MPI, op.upper()))
        ways = {
            "all_reduce": timed(partial(self.group.all_reduce, own, op), own.numpy()),
            "staged": timed(partial(by_torch, self.backend)),
        }
        others = {"Open MPI": timed(by_mpi, manner=self.bound), "Gloo": timed(by_torch)}
        return {"ferry": ways[ours]} | {k: v for k, v in others.items() if k.startswith(peers)}

    def many_async_gathers(self):
        """Each has an input and an output of its own."""
        count = 20 if self.settings.quick else 1000
        inputs = self.inputs(1024) + 4096 * np.arange(count, dtype=np.float32)[:, None, None]
        own = [
            (self.client.zeros(x.shape, "float32"), self.client.tensor(x[self.rank]))
            for x in inputs
        ]
        views, outs = [out.numpy() for out, _ in own], np.empty_like(inputs)
        theirs = [
            (torch.from_numpy(out).view(-1), torch.tensor(x[self.rank]))
            for out, x in zip(outs, inputs, strict=True)
        ]

        def timed(start, pairs, results):
            def call():
                for task in [start(out, x) for out, x in pairs]:
                    task.wait()

            def clear():
                for result in results:
                    result.fill(0)

            return partial(self.time, call, clear, partial(np.array_equal, results, inputs))

        return {
            "ferry": timed(partial(self.group.all_gather, sync_op=False), own, views),
            "Gloo": timed(partial(dist.all_gather_into_tensor, async_op=True), theirs, outs),
        }

    def ddp_steps(self):
        """The batch is small, so that the gradients' exchange is much of a step."""
        torch.manual_seed(0)
        width = 64 if self.settings.quick else 1024
        layers = [(torch.nn.Linear(width, width), torch.nn.Tanh()) for _ in range(29)]
        model = torch.nn.Sequential(*sum(layers, ()))
        batches = torch.randn(self.size, 8, width)
        expected = copy.deepcopy(model)
        for batch in batches:
            (expected(batch).square().sum() / self.size).backward()

        def timed(group):
            replica = torch.nn.parallel.DistributedDataParallel(
                copy.deepcopy(model), process_group=group, gradient_as_bucket_view=True
            )
            optimizer = torch.optim.SGD(replica.parameters(), lr=0)  # So that `expected` holds.

            def step():
                optimizer.zero_grad(set_to_none=False)
                replica(batches[self.rank]).square().sum().backward()
                optimizer.step()

            def is_right():
                pairs = zip(replica.parameters(), expected.parameters(), strict=True)
                return all(torch.allclose(a.grad, b.grad, 1e-4, 1e-30) for a, b in pairs)

            return partial(self.time, step, lambda: None, is_right)

        return {"ferry": timed(self.backend), "Gloo": timed(None)}


BOTH = "Open MPI", "Gloo"


def measure(own):
    def row(table, op, size, goals=None, ours=None, peers=BOTH, repeats=11):
        name = {"shared": "all_gather_shared", "staged": f"{op} of torch tensors"}.get(ours, op)
        contenders = partial(getattr(own, op), size, peers, ours or op)
        own.compare(table, f"{name}, {describe(size)}", contenders, goals, repeats)

    if sys.argv[1:] == ["encrypted"]:
        contenders = partial(own.all_reduce, 64 * MIB, "Gloo")
        own.compare("others", "all_reduce, 64 MiB, encrypted (Gloo's is not)", contenders)
        return
    shape = own.settings.node_count, own.size
    if shape == (1, 2):
        for size in 16 * MIB, 64 * MIB:
            row("goals", "all_gather", size, {"Open MPI": 1, "Gloo": 10})
        row("goals", "all_gather", 1024, {"Gloo": 1.3})
        own.compare("goals", "1,000 async all_gathers, 1 KiB", own.many_async_gathers, {"Gloo": 5})
        own.compare("goals", "DDP step, 30M parameters", own.ddp_steps, {"Gloo": 1})
    elif shape == (1, 4):
        for size in 16 * MIB, 64 * MIB:
            row("goals", "all_gather", size, {"Open MPI": 2}, peers="Open MPI")
            row("goals", "all_gather", size, {"Open MPI": 5}, "shared", "Open MPI")
    elif shape == (2, 2):
        row("goals", "all_gather", 64 * MIB, {"Open MPI": 1.2, "Gloo": 2.5})
        row("goals", "all_reduce", 64 * MIB, {"Gloo": 1.2})
        row("goals", "all_reduce", 16 * MIB, {"Gloo": 1}, "staged", "Gloo")
    else:
        # Without Open MPI, which would use TCP within a node too.
        row("goals", "all_gather", 16 * MIB, {"Gloo": 4}, peers="Gloo")
    if shape[0] == 1:
        row("goals", "all_reduce", 64 * MIB, {"Open MPI": 4, "Gloo": 4})
    elif own.size > 2:
        row("others", "all_reduce", 64 * MIB, peers="Gloo")
    if own.size > 2:
        return
    for op in "all_gather", "all_reduce":
        for size in 1024, 16 * MIB:
            if (shape, op, size) != ((2, 2), "all_reduce", 16 * MIB):
                row("others", op, size, ours="staged", peers="Gloo")
        for size in 64 * MIB, 640 * MIB:
            row("tenfold", op, size, peers=(), repeats=5)
    for power in range(10, 24, 2):
        row("sizes", "all_gather", 1 << power, {"Gloo": 1.5} if shape[0] == 2 else None, repeats=7)


if __name__ == "__main__":
    torch.set_num_threads(1)  # As torchrun does.
    measure(Rank(Settings.read()))
    dist.destroy_process_group()
