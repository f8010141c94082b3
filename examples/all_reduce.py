"""Three processes add up their arrays. The first to connect starts this user's daemon."""

from multiprocessing import Process

import numpy as np

import tensorferry as ferry


def work(rank: int) -> None:
    with ferry.connect() as client, client.group("example", rank=rank, size=3) as group:
        gradients = np.full(4, rank + 1, dtype=np.float32)
        group.all_reduce(gradients)
        if rank == 0:
            print(gradients)


if __name__ == "__main__":
    for rank in range(3):
        Process(target=work, args=[rank]).start()
