"""One rank of a job that checks a cluster with a collective and a weight sync.

Start one on each node, with RANK and WORLD_SIZE set, and FERRY_ADDRESS naming that node's daemon.
"""

import os
import sys
import uuid

import numpy as np

import tensorferry as ferry

ROWS, COLUMNS = 256, 1024


def main(rank: int, size: int) -> None:
    with ferry.connect() as client, client.group("cluster-check", rank, size) as group:
        total = np.full(1 << 18, rank + 1, dtype=np.int64)
        group.all_reduce(total)
        if not (total == size * (size + 1) // 2).all():
            sys.exit(f"rank {rank}: all_reduce is wrong")

        # No launcher names this job, so rank 0 does.
        nonce = np.frombuffer(uuid.uuid4().bytes, np.uint8).copy()
        group.broadcast(nonce, 0)
        run = nonce.tobytes().hex()

        # Each rank publishes its rows, and fetches everyone's.
        whole = np.arange(size * ROWS * COLUMNS, dtype=np.int64).reshape(-1, COLUMNS)
        own = ferry.Shard(whole[rank * ROWS : (rank + 1) * ROWS], whole.shape, (rank * ROWS, 0))
        client.publish("cluster-check", {"w": own}, version=1, rank=rank, size=size, run=run).wait()
        fetched = np.zeros_like(whole)
        with client.fetch("cluster-check", into={"w": fetched}, group=group) as got:
            received = got.bytes_received
        if not (fetched == whole).all():
            sys.exit(f"rank {rank}: the weights are wrong")

        group.barrier()
        if rank == 0:
            client.drop("cluster-check")
        print(f"rank {rank} of {size}: all is right; {received} bytes came from other nodes")


if __name__ == "__main__":
    main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
