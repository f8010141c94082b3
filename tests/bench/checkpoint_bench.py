"""Saves and loads of training state, beside DCP's own writer and reader on tmpfs.

Two ranks have SmolLM2-135M in float32 with Adam's two moments, as FSDP2 shards them.
"""

import re
import shutil
import time
import warnings
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rows import Row, by_turns
from settings import Settings
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from weights_bench import real_shapes

import tensorferry as ferry
from tensorferry.torch import CheckpointReader, CheckpointWriter

PEER = "DCP on tmpfs"


class Rank:
    def __init__(self, rank, settings):
        self.client, self.step = ferry.connect(settings.addresses[rank]), 0
        self.folder, mesh = f"{settings.scratch}/checkpoint", DeviceMesh("cpu", [0, 1])
        shapes = list(real_shapes().items())[slice(1, 12) if settings.quick else slice(None)]
        self.locals = []

        def sharded(rows, *rest):
            self.locals.append(torch.zeros(rows // 2, *rest))
            return DTensor.from_local(self.locals[-1], mesh, [Shard(0)])

        self.state = {
            name: {kind: sharded(*shape) for kind in ("weight", "exp_avg", "exp_avg_sq")}
            | {"step": torch.zeros(())}
            for name, (shape, _) in shapes
        } | {"rng": torch.get_rng_state()}

    def timed(self, work):
        dist.barrier()
        start = time.monotonic()
        work()
        dist.barrier()
        return time.monotonic() - start

    def save_and_load(self, is_ours):
        """Returns the seconds of each."""
        self.step += 1
        if is_ours:
            writer = CheckpointWriter("bench", self.step, client=self.client)
            reader = CheckpointReader("bench", client=self.client)
        else:
            writer = dcp.FileSystemWriter(self.folder, sync_files=False)
            reader = dcp.FileSystemReader(self.folder)
        for index, local in enumerate(self.locals):
            local.fill_(self.step + index)
        saving = self.timed(partial(dcp.save, self.state, storage_writer=writer))
        for local in self.locals:
            local.zero_()
        loading = self.timed(partial(dcp.load, self.state, storage_reader=reader))
        for index, local in enumerate(self.locals):
            assert local.aminmax() == (self.step + index,) * 2
        if dist.get_rank() == 0:
            shutil.rmtree(self.folder, ignore_errors=True)
        return saving, loading


def measure(rank, settings):
    works = [f"checkpoint {verb}, 1.6 GB, 2 ranks" for verb in ("save", "load")]
    if not any(re.search(settings.only, f"goals: {work}") for work in works):
        return
    torch.set_num_threads(1)  # As torchrun does.
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{settings.scratch}/store", rank=rank, world_size=2)
    own = Rank(rank, settings)
    contenders = {
        "ferry": partial(own.save_and_load, True),
        PEER: partial(own.save_and_load, False),
    }
    runs = by_turns(contenders, settings.repeats(5), warm_ups=3)
    for index, work in enumerate(works if rank == 0 else []):
        samples = {name: [run[index] for run in each] for name, each in runs.items()}
        Row.of("goals", work, samples, {PEER: 3}, busy_processes=2).send()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(measure, (Settings.read(),), 2)
