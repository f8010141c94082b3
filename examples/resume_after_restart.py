"""A job loses a rank, torchrun starts it again, and it goes on from its last published weights.

    torchrun --nproc-per-node 2 --max-restarts 1 resume_after_restart.py

Nothing is written to a disk: the weights wait in the daemon, which outlives the job.
"""

import contextlib
import os
import signal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tensorferry as ferry
import tensorferry.torch  # noqa: F401

dist.init_process_group("ferry")
rank, size = dist.get_rank(), dist.get_world_size()
client = ferry.connect()
ranks = client.group("resume", rank, size)
model = torch.nn.Linear(3, 1, bias=False)
torch.nn.init.zeros_(model.weight)

# With `group`, all ranks get the same version.
last_step = 0
with contextlib.suppress(ferry.NotFound):
    last_step = client.fetch("resume", into=model.state_dict(), group=ranks).version
    if rank == 0:
        print("resuming after step", last_step, flush=True)

replica = DistributedDataParallel(model)
optimizer = torch.optim.SGD(replica.parameters(), lr=0.02)  # It has no state to publish.
for step in range(last_step + 1, 41):
    if step == 26 and rank == size - 1 and last_step == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    x = torch.randn(64, 3, generator=torch.Generator().manual_seed(step * size + rank))
    y = x @ torch.tensor([[1.0], [2.0], [3.0]])
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(replica(x), y).backward()
    optimizer.step()
    if step % 10 == 0:
        client.publish("resume", model.state_dict(), step, rank, size).wait()

if rank == 0:
    print("learnt", [round(weight, 4) for weight in model.weight[0].tolist()])
    client.drop("resume")
dist.destroy_process_group()
