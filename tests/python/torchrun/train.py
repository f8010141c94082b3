"""Under torchrun: trains a small transformer on Gloo, and then on each placement of the ranks.

The argument is a JSON list of placements, each a daemon's address for each rank. Rank 0 prints the
losses as JSON.
"""

import itertools
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import tensorferry.torch  # noqa: F401

VOCABULARY, WIDTH, STEPS = 37, 32, 20  # The embedding does not divide among four ranks.


def transformer():
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


def replicated():
    model = transformer()
    if dist.get_rank() > 0:
        nn.init.zeros_(model[0].weight)  # DDP must broadcast rank 0's.
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.02)


def sharded(*mesh_shape, **options):
    names = ("replicate", "shard")[-len(mesh_shape) :]
    model, mesh = transformer(), init_device_mesh("cpu", mesh_shape, mesh_dim_names=names)
    for module in model[1], model[2], model:
        fully_shard(module, mesh=mesh, **options)
    return model


def losses_of(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    generator = torch.Generator().manual_seed(dist.get_rank())
    losses = []
    for _ in range(STEPS):
        tokens = torch.randint(VOCABULARY, (8, 12), generator=generator)
        loss = nn.functional.cross_entropy(model(tokens).float().mT, (3 * tokens + 1) % VOCABULARY)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss := loss.detach())
        losses.append(loss.item() / dist.get_world_size())
    return losses


def check_redistribution():
    mesh, whole = init_device_mesh("cpu", (2, 2)), torch.arange(7 * 9.0).reshape(7, 9)
    layouts = list(itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2))
    for source, target in itertools.product(layouts, repeat=2):
        moved = distribute_tensor(whole, mesh, source).redistribute(mesh, target)
        wanted = distribute_tensor(whole, mesh, target, src_data_rank=None)
        assert torch.equal(moved.to_local(), wanted.to_local()), (source, target)
    for target in layouts:
        partial = DTensor.from_local(whole * 2 ** dist.get_rank(), mesh, [Partial(), Partial()])
        assert torch.equal(partial.redistribute(mesh, target).full_tensor(), whole * 15), target


def experiment(backend):
    dist.init_process_group(backend)
    assert dist.get_backend() == backend
    mixed = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    losses = {
        "ddp": losses_of(replicated()),
        "fsdp2": losses_of(sharded(4)),
        "hsdp": losses_of(sharded(2, 2)),
        "fsdp2 in bfloat16": losses_of(sharded(4, mp_policy=mixed)),
    }
    check_redistribution()
    dist.destroy_process_group()
    return losses


if __name__ == "__main__":
    rank, results = int(os.environ["RANK"]), [experiment("gloo")]
    for addresses in json.loads(sys.argv[1]):
        os.environ["FERRY_ADDRESS"] = addresses[rank]
        results.append(experiment("ferry"))
    if rank == 0:
        print(json.dumps(results))
