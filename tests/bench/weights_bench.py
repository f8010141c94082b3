"""Times weight sync beside gather-and-broadcast on Gloo, and torch.distributed.checkpoint.

Two trainers with FSDP2's shards feed two tensor-parallel readers. docs/performance.md gives the
method.
"""

import os
import shutil
import sys
import tempfile
import time
import warnings
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import tensorferry as ferry

WARM_UPS, REPEATS = 3, 11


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
    def __init__(self, rank, addresses, scratch):
        self.rank, self.own, self.is_trainer, self.scratch = rank, rank % 2, rank < 2, scratch
        self.client = ferry.connect(addresses[rank // 2])
        meshes = [DeviceMesh("cpu", ranks) for ranks in ([0, 1], [2, 3])]
        self.mesh, self.relay = meshes[rank // 2], dist.new_group([0, 2, 3])
        self.step = 0

    def make_model(self, name, shapes):
        self.name, self.shapes, self.serial = name, shapes, 0
        self.state, self.first, generator = {}, {}, torch.Generator().manual_seed(0)
        for key, (shape, axis) in shapes.items():
            whole = torch.randn(shape, generator=generator).bfloat16()
            axis = 0 if self.is_trainer else axis
            local = whole if axis is None else whole.chunk(2, axis)[self.own]
            self.first[key] = local.contiguous().view(torch.int16).clone()
            placement = Replicate() if axis is None else Shard(axis)
            self.state[key] = DTensor.from_local(
                torch.zeros_like(local).contiguous(), self.mesh, [placement]
            )
        self.locals = {key: value.to_local() for key, value in self.state.items()}
        self.whole = torch.zeros(
            max(torch.Size(shape).numel() for shape, _ in shapes.values())
        ).bfloat16()

    def expected(self, key, one_in):
        """Each step changes every element, or those whose first value is 0 modulo `one_in`."""
        first = self.first[key]
        change = self.step % 127 + 1
        return first ^ (change if one_in == 1 else (first % one_in == 0).short() * change)

    def by_ferry(self):
        if self.is_trainer:
            start = time.monotonic()
            self.client.publish(self.name, self.state, self.step, self.own, 2)
            return time.monotonic() - start
        with self.client.fetch(self.name, newer_than=self.serial, into=self.state) as got:
            self.serial = got.serial
            return got.bytes_received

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

    def by_checkpoint(self):
        folder, group = f"{self.scratch}/checkpoint", self.mesh.get_group()
        if self.is_trainer:
            writer = dcp.FileSystemWriter(folder, sync_files=False)
            dcp.save(self.state, storage_writer=writer, process_group=group)
        dist.barrier()
        if not self.is_trainer:
            dcp.load(self.state, checkpoint_id=folder, process_group=group)

    def sync(self, method, one_in=1):
        """Returns its seconds, a trainer's longest hold, and the bytes that readers received."""
        self.step += 1
        if self.rank == 0:
            shutil.rmtree(f"{self.scratch}/checkpoint", ignore_errors=True)
        if self.is_trainer:
            for key, local in self.locals.items():
                local.view(torch.int16).copy_(self.expected(key, one_in))
        dist.barrier()
        start = time.monotonic()
        figure = method() or 0
        own = torch.tensor([start, time.monotonic(), figure], dtype=torch.float64)
        each = [torch.empty_like(own) for _ in range(4)]
        dist.all_gather(each, own)
        for key, local in self.locals.items():
            assert torch.equal(local.view(torch.int16), self.expected(key, one_in)), key
        starts, ends, figures = torch.stack(each).T
        return (
            (ends.max() - starts.min()).item(),
            figures[:2].max().item(),
            figures[2:].sum().item(),
        )

    def time_memcpy(self):
        """Of each trainer's shard, with both at once, as they publish."""
        size = sum(local.nbytes for local in self.locals.values()) if self.is_trainer else 0
        source, copy, times = (
            torch.ones(size, dtype=torch.uint8).numpy(),
            torch.ones(size, dtype=torch.uint8).numpy(),
            [],
        )
        for _ in range(REPEATS):
            dist.barrier()
            start = time.monotonic()
            copy[:] = source
            times.append(torch.tensor(time.monotonic() - start))
            dist.all_reduce(times[-1], dist.ReduceOp.MAX)
        return median(times).item()


def summarize(runs):
    """The median of each figure, and the range of the times."""
    times, holds, wires = zip(*runs[WARM_UPS:], strict=True)
    return (
        median(times),
        median(holds),
        median(wires),
        f"{min(times) * 1e3:.0f}-{max(times) * 1e3:.0f}",
    )


def measure(rank, addresses, scratch):
    torch.set_num_threads(1)  # As torchrun does.
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=4)
    own, turns = Rank(rank, addresses, scratch), range(WARM_UPS + REPEATS)

    def show(label, seconds, hold=0, wire=0, spread="", note=""):
        if rank == 0:
            held, sent = (f"{hold * 1e3:.1f}", f"{wire / 1e6:.1f}") if hold else ("", "")
            print(
                f"  {label:34} {seconds * 1e3:8.1f} {spread:>10} {held:>8} {sent:>8}  {note}",
                flush=True,
            )

    own.make_model("real", real_shapes())
    methods = own.by_ferry, own.by_gloo, own.by_checkpoint
    runs = list(zip(*([own.sync(method) for method in methods] for _ in turns), strict=True))
    ours, gloo, checkpoint = map(summarize, runs)
    show("gather and broadcast on Gloo", *gloo)
    show("checkpoint on tmpfs", *checkpoint)
    show("ferry", *ours, f"{min(gloo[0], checkpoint[0]) / ours[0]:.2f}x the better; goal 3x")
    memcpy = own.time_memcpy()
    show(
        "memcpy of a trainer's shard", memcpy, note=f"the hold is {ours[1] / memcpy:.2f}x; goal 2x"
    )
    show("ferry, the first sync", *runs[0][0])
    sparse = summarize([own.sync(own.by_ferry, one_in=100) for _ in turns])
    show("ferry, 1% changed", *sparse, f"the wire has {sparse[2] / ours[2]:.1%}; goal 4%")

    own.make_model("small", small_shapes())
    runs = [own.sync(own.by_ferry) for _ in turns]
    small = summarize(runs)
    show(
        "ferry, 20,000 tensors",
        *small,
        f"{(small[0] - ours[0]) / 20_000 * 1e6:.1f} us more each; goal 10",
    )
    show("ferry, their first sync", *runs[0])
    dist.destroy_process_group()


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    cores = len(os.sched_getaffinity(0))
    print(f"# tensorferry {ferry.__version__}, PyTorch {torch.__version__}, {cores} cores")
    print(
        f"# 269 MB of bfloat16, from 2 ranks to 2. Medians of {REPEATS}; every result is checked."
    )
    print(f"# {'method':34} {'ms':>8} {'range':>10} {'hold ms':>8} {'wire MB':>8}")
    with (
        ferry.LocalCluster(nodes=2) as cluster,
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
    ):
        torch.multiprocessing.spawn(measure, (cluster.addresses, folder), 4)
