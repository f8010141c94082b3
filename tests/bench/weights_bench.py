"""Weight sync, by turns with gather-and-broadcast on Gloo and with torch.distributed.checkpoint.

Two trainers with FSDP2's shards feed two tensor-parallel readers. The argument names the rows.
"""

import contextlib
import re
import shutil
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from statistics import median
from subprocess import PIPE

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rows import Row, by_turns
from settings import Settings
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import tensorferry as ferry
from tensorferry.torch import Publisher

PEER = "Gloo or checkpoint"
FLOOR = Path(__file__).parents[2] / ".dev/bazel-bin/tests/bench/sync_floor"
BUCKET_ELEMENTS = 12_500_000  # 25 MB, as in DDP.


def real_shapes():
    """Those of SmolLM2-135M, each with the axis that tensor parallelism splits."""
    layer = {"q": (576, 576), "k": (192, 576), "v": (192, 576), "o": (576, 576)}
    layer |= {"gate": (1536, 576), "up": (1536, 576), "down": (576, 1536)}
    shapes = {"embed_tokens.weight": ((49152, 576), 0), "norm.weight": ((576,), None)}
    for i in range(30):
        for name, shape in layer.items():
            shapes[f"layers.{i}.{name}_proj.weight"] = shape, int(name in ("o", "down"))
        shapes |= {f"layers.{i}.{name}_norm.weight": ((576,), None) for name in ("in", "post")}
    return shapes


def small_shapes():
    """As many bytes, of which as many are split by columns."""
    return {
        f"layers.{i // 100}.experts.{i % 100}.proj.weight": ((58, 116), int(i % 15 < 4))
        for i in range(20_000)
    }


class Rank:
    def __init__(self, rank, settings, mesh, model="bench"):
        self.rank, self.own, self.is_trainer, self.settings = rank, rank % 2, rank < 2, settings
        self.client = ferry.connect(settings.addresses[rank])
        self.model, self.mesh, self.all = model, mesh, self.client.group(model, rank, 4)
        self.folder = f"{settings.scratch}/checkpoint"
        self.step = self.serial = 0

    def make_model(self, shapes, copies=1):
        self.shapes, self.state, self.first = {}, {}, {}
        generator = torch.Generator().manual_seed(0)
        for name, (shape, axis) in list(shapes.items())[
            slice(1, 12) if self.settings.quick else slice(None)
        ]:
            whole = torch.randn(shape, generator=generator).bfloat16()
            axis = 0 if self.is_trainer else axis
            local = whole if axis is None else whole.chunk(2, axis)[self.own]
            first = local.contiguous().view(torch.int16).clone()
            placement = Replicate() if axis is None else Shard(axis)
            for copy in range(copies):
                key = f"{copy}.{name}"
                self.shapes[key], self.first[key] = (shape, axis), (first, copy << 7)
                zeros = torch.zeros(local.shape, dtype=local.dtype)
                self.state[key] = DTensor.from_local(zeros, self.mesh, [placement])
        self.locals = {key: value.to_local() for key, value in self.state.items()}
        self.buckets, counts = [[]], [0]
        for key, (shape, _) in self.shapes.items():
            if counts[-1] > BUCKET_ELEMENTS:
                self.buckets, counts = [*self.buckets, []], [*counts, 0]
            self.buckets[-1].append(key)
            counts[-1] += torch.Size(shape).numel()
        self.whole = torch.zeros(max(counts), dtype=torch.bfloat16)
        self.half = torch.zeros(max(counts) // 2, dtype=torch.bfloat16)

    def make_publisher(self):
        """A module for each tensor, as in transformers."""
        root = torch.nn.Module()
        for key, value in self.state.items():
            module, (*path, name) = root, key.split(".")
            for part in path:
                module = module._modules.setdefault(part, torch.nn.Module())
            module.register_parameter(name, torch.nn.Parameter(value, requires_grad=False))
        self.publisher = Publisher(root, self.model, client=self.client)

    def expected(self, key, one_in):
        """Each step changes every element, or those whose first value is 0 modulo `one_in`."""
        first, mark = self.first[key]
        change = self.step % 127 + 1 + mark
        return first ^ (change if one_in == 1 else (first % one_in == 0).short() * change)

    def by_ferry(self):
        if self.is_trainer:
            start = time.monotonic()
            self.client.publish(self.model, self.state, self.step, self.own, 2, keep=self.keep)
            return time.monotonic() - start
        with self.client.fetch(self.model, newer_than=self.serial, into=self.state) as got:
            self.serial = got.serial
            return got.bytes_received

    def by_publisher(self):
        if not self.is_trainer:
            return self.by_ferry()
        start = time.monotonic()
        self.publisher.publish(self.step)
        return time.monotonic() - start

    def by_floor(self):
        """Rank 0 has tests/bench/sync_floor.cc sync as many bytes, while the others sleep."""
        self.all.barrier()
        seconds = 0
        if self.rank == 0:
            print(file=self.floor.stdin, flush=True)
            seconds = float(self.floor.stdout.readline())
        self.all.barrier()
        return seconds, 0, 0

    def by_gloo(self):
        for key, (shape, axis) in self.shapes.items():
            whole = self.whole[: torch.Size(shape).numel()].view(shape)
            if self.is_trainer:
                parts = list(whole.chunk(2)) if self.rank == 0 else None
                dist.gather(self.locals[key], parts, 0, self.mesh.get_group())
            if self.rank != 1:
                dist.broadcast(whole, 0, self.relay)
            if not self.is_trainer:
                self.locals[key].copy_(whole if axis is None else whole.chunk(2, axis)[self.own])

    def by_gloo_in_buckets(self):
        """Few messages, at the price of a copy on the trainers."""
        for bucket in self.buckets:
            sizes = [torch.Size(self.shapes[key][0]).numel() // 2 for key in bucket]
            halves = self.whole[: 2 * sum(sizes)].view(2, -1)
            if self.is_trainer:
                half = self.half[: sum(sizes)]
                torch.cat([self.locals[key].view(-1) for key in bucket], out=half)
                dist.gather(
                    half, list(halves) if self.rank == 0 else None, 0, self.mesh.get_group()
                )
            if self.rank != 1:
                dist.broadcast(halves, 0, self.relay)
            for key, both in zip(bucket, halves.split(sizes, 1), strict=True):
                if not self.is_trainer:
                    (rows, *rest), axis = self.shapes[key]
                    both = both.unflatten(1, [rows // 2, *rest])
                    own = both if axis is None else both.chunk(2, 2 * axis)[self.own]
                    self.locals[key].view(own.shape).copy_(own)

    def by_checkpoint(self):
        group = self.mesh.get_group()
        if self.is_trainer:
            writer = dcp.FileSystemWriter(self.folder, sync_files=False)
            dcp.save(self.state, storage_writer=writer, process_group=group)
        dist.barrier()
        if not self.is_trainer:
            dcp.load(self.state, checkpoint_id=self.folder, process_group=group)

    def sync(self, method, one_in=1):
        """Returns its seconds, a trainer's longest hold, and the bytes that readers received."""
        self.step += 1
        if self.is_trainer:
            for key, local in self.locals.items():
                local.view(torch.int16).copy_(self.expected(key, one_in))
        self.all.barrier()
        start = time.monotonic()
        figure = method() or 0
        own = torch.tensor([start, time.monotonic(), figure], dtype=torch.float64)
        each = [torch.empty_like(own) for _ in range(4)]
        self.all.all_gather(each, own)
        if self.rank == 0:
            shutil.rmtree(self.folder, ignore_errors=True)
        if not self.is_trainer:
            for key, local in self.locals.items():
                assert torch.equal(local.view(torch.int16), self.expected(key, one_in)), key
        starts, ends, figures = torch.stack(each).T
        return (
            (ends.max() - starts.min()).item(),
            figures[:2].max().item(),
            figures[2:].sum().item(),
        )

    def sparse_sync(self):
        self.sync(self.by_ferry, one_in=100)  # Its base.
        return self.sync(self.by_ferry, one_in=100)

    def name_row(self, table, name):
        """None if it has not been asked for."""
        nodes = self.settings.node_count
        work = f"weight sync, {name}, {'1 node' if nodes == 1 else f'{nodes} nodes'}"
        return work if re.search(self.settings.only, f"{table}: {work}") else None

    def report(self, table, work, runs, goals, note=""):
        _, hold, wire = map(median, zip(*runs["ferry"], strict=True))
        note = f"holds the trainer for {hold * 1e3:,.0f} ms and sends {wire / 1e6:,.1f} MB{note}"
        samples = {name: [run[0] for run in own] for name, own in runs.items()}
        if self.rank == 0:
            Row.of(table, work, samples, goals, busy_processes=4, note=note).send()

    def compare(self, table, name, model, contenders, goals=None, repeats=9, keep=2):
        if not (work := self.name_row(table, name)):
            return
        self.make_model(*model)
        self.keep = keep
        with contextlib.ExitStack() as stack:
            if "floor" in contenders and self.rank == 0:
                size = 2 * sum(local.nbytes for local in self.locals.values())
                command = [FLOOR, str(self.settings.node_count), str(size)]
                command += ["encrypted"] * name.endswith("encrypted")
                self.floor = stack.enter_context(
                    subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True)
                )
            first, *_ = [self.sync(self.by_ferry) for _ in range(keep)]
            runs = by_turns(contenders, self.settings.repeats(repeats), warm_ups=1)
        self.report(table, work, runs, goals, f"; the first sync takes {first[0] * 1e3:,.0f} ms")
        if name == "270 MB":  # The first of these processes, and of their daemons.
            cold = {name: own for name, own in runs.items() if name != "floor"} | {"ferry": [first]}
            self.report(table, work.replace(name, f"{name}, the first"), cold, {PEER: 1.5})
        if self.rank == 0:
            self.client.drop(self.model)
        self.all.barrier()


def through_publisher(rank, settings):
    """The trainers are a world of their own here, since `Publisher` takes its ranks from that."""
    store = f"file://{settings.scratch}/store{rank // 2}"
    dist.init_process_group("gloo", store, rank=rank % 2, world_size=2)
    many, few = (Rank(rank, settings, DeviceMesh("cpu", [0, 1]), name) for name in ("many", "few"))
    if not (work := many.name_row("goals", "270 MB in 20,000 tensors, by Publisher")):
        return
    for own, shapes in (many, small_shapes()), (few, real_shapes()):
        own.make_model(shapes)
        if own.is_trainer:
            own.make_publisher()
    contenders = {
        "ferry": partial(many.sync, many.by_publisher),
        "272 tensors": partial(few.sync, few.by_publisher),
    }
    runs = by_turns(contenders, settings.repeats(9), warm_ups=3)
    many.report("goals", work, runs, {"272 tensors": 1 / 2})


def beside_peers(rank, settings, rows):
    dist.init_process_group("gloo", f"file://{settings.scratch}/store", rank=rank, world_size=4)
    own = Rank(rank, settings, [DeviceMesh("cpu", pair) for pair in ([0, 1], [2, 3])][rank // 2])
    own.relay = dist.new_group([0, 2, 3])
    ours = {"ferry": partial(own.sync, own.by_ferry)}
    everyone = ours | {
        f"{PEER}/Gloo": partial(own.sync, own.by_gloo),
        f"{PEER}/Gloo in buckets": partial(own.sync, own.by_gloo_in_buckets),
        f"{PEER}/checkpoint": partial(own.sync, own.by_checkpoint),
        "floor": own.by_floor,
    }
    goals = {PEER: 8 if settings.node_count == 1 else 3.5}
    if rows == "small":
        own.compare("goals", "270 MB", [real_shapes()], everyone, goals)
        own.compare("others", "270 MB in 20,000 tensors", [small_shapes()], ours)
    elif rows == "large":
        own.compare("goals", "2.7 GB", [real_shapes(), 10], everyone, goals, repeats=3, keep=1)
    elif rows == "encrypted":
        both = ours | {"floor": own.by_floor}
        own.compare(
            "goals", "270 MB, encrypted", [real_shapes()], both, {"floor": round(1 / 1.3, 3)}
        )
    else:
        both = {"ferry": own.sparse_sync, "our full sync": ours["ferry"]}
        name = "270 MB, 1% changed, 1 Gbit/s"
        own.compare("goals", name, [real_shapes()], both, {"our full sync": 8}, repeats=3)


def measure(rank, settings, rows):
    torch.set_num_threads(1)  # As torchrun does.
    warnings.simplefilter("ignore")
    through_publisher(rank, settings) if rows == "publisher" else beside_peers(rank, settings, rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(measure, (Settings.read(), sys.argv[1]), 4)
