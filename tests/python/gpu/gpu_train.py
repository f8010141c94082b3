"""Under torchrun: DDP and FSDP2 must learn what one process learns from both ranks' batches.

The arguments are "cuda" or "cpu", and a daemon's address for each rank.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensorferry.torch  # noqa: F401


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(9, 33), nn.Tanh(), nn.Linear(33, 1)).to(device)


def predictions_of(model, batches, share):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        (model(batch[share]) - batch[share].sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        return model(batches[0])


def main(kind, *addresses):
    rank = int(os.environ["RANK"])
    os.environ["FERRY_ADDRESS"] = addresses[rank]
    if kind == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("ferry")
    batches = torch.randn(6, 8, 9, generator=torch.Generator().manual_seed(1)).to(kind)
    expected = predictions_of(network(kind), batches, slice(None))

    sharded, mesh = network(kind), init_device_mesh(kind, (2,))
    for module in sharded[0], sharded:
        fully_shard(module, mesh=mesh)
    for model in nn.parallel.DistributedDataParallel(network(kind)), sharded:
        learnt = predictions_of(model, batches, slice(rank, None, 2))
        torch.testing.assert_close(learnt, expected, rtol=1e-4, atol=1e-5)
    dist.destroy_process_group()
    if rank == 0:
        print("learnt")


if __name__ == "__main__":
    main(*sys.argv[1:])
