"""An ordinary DDP script. Only the import and the backend's name are Tensorferry's.

torchrun --nproc-per-node 2 train_ddp.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import tensorferry.torch  # noqa: F401

dist.init_process_group("ferry")
torch.manual_seed(dist.get_rank())
model = DistributedDataParallel(torch.nn.Linear(3, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

for _ in range(50):
    x = torch.randn(64, 3)
    y = x @ torch.tensor([[1.0], [2.0], [3.0]])
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()

if dist.get_rank() == 0:
    print("learnt", [round(weight, 2) for weight in model.module.weight[0].tolist()])
dist.destroy_process_group()
