"""A job under FSDP2 loses a rank, and resumes to the very losses that it would have had.

    torchrun --nproc-per-node 2 --max-restarts 1 resume_training.py [STEP_TO_DIE_AT]

The weights, Adam's state, and each rank's random numbers wait in the daemons.
"""

import os
import signal
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import tensorferry
from tensorferry.torch import CheckpointReader, CheckpointWriter

dist.init_process_group("ferry")
rank, fatal_step = dist.get_rank(), int(sys.argv[1]) if sys.argv[1:] else None
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1))
fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
torch.manual_seed(1 + rank)


def training_state(step: int) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "rng": torch.get_rng_state(), "step": step}


last_step, reader = 0, CheckpointReader("resume-training")
if reader.find() is not None:
    dcp.load(state := training_state(0), storage_reader=reader)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    torch.set_rng_state(state["rng"])
    last_step = state["step"]

for step in range(last_step + 1, 13):
    if step == fatal_step and rank == 1 and last_step == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    x = torch.randn(16, 8)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    os.write(1, f"step {step} rank {rank} loss {loss.item()}\n".encode())
    if step % 4 == 0:
        dcp.save(training_state(step), storage_writer=CheckpointWriter("resume-training", step))

if rank == 0:
    with tensorferry.connect() as client:
        client.drop("resume-training")
dist.destroy_process_group()
