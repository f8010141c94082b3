"""One rank of a job that gathers weights while it computes, in the daemon's own memory.

python overlap.py RANK SIZE
"""

import sys

import torch

import tensorferry as ferry

rank, size = map(int, sys.argv[1:])
with ferry.connect() as client, client.group("overlap", rank=rank, size=size) as group:
    # A view of a daemon's tensor is an ordinary torch tensor, which ops use with no staging.
    shard = client.empty((2, 1024), torch.bfloat16).torch().fill_(rank)
    gathering = group.all_gather_shared(shard, sync_op=False)

    activations = torch.ones(1024, dtype=torch.bfloat16)

    weights = gathering.wait()  # One copy on each node, however many ranks it has.
    print((weights.flatten(0, 1) @ activations).tolist())
