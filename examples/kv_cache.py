"""Converts a paged KV cache to FP8, and sends one request's blocks to another node.

A prefill node and a decode node have caches of one shape, and each has its own block table. Two
daemons on this machine stand in for the nodes.
"""

from concurrent.futures import ThreadPoolExecutor

import torch

import tensorferry as ferry

# Keys and values; blocks; tokens of a block; heads; the size of a head.
SHAPE = (2, 64, 16, 8, 128)
BLOCK_AXIS, HEAD_AXIS = 1, 3
PREFILL_BLOCKS, DECODE_BLOCKS = [7, 8, 9, 42], [3, 60, 0, 1]


def prefill(address: str, cache: torch.Tensor) -> None:
    with ferry.connect(address) as client, client.group("kv", rank=0, size=2) as group:
        # An engine has these from its calibration: a scale for each head, for keys and for values.
        scales = cache.abs().amax(dim=(1, 2, 4)).float() / 448
        codes = torch.empty(SHAPE, dtype=torch.float8_e4m3fn)
        for half in range(2):
            client.convert_fp8(cache[half], codes[half], scale=scales[half], axis=HEAD_AXIS - 1)
        blocks = ferry.block_intervals(SHAPE, PREFILL_BLOCKS, axis=BLOCK_AXIS)
        group.send(scales, dst=1)
        group.send(client.slice_intervals(codes, blocks), dst=1)


def decode(address: str) -> torch.Tensor:
    with ferry.connect(address) as client, client.group("kv", rank=1, size=2) as group:
        codes = torch.zeros(SHAPE, dtype=torch.float8_e4m3fn)
        blocks = ferry.block_intervals(SHAPE, DECODE_BLOCKS, axis=BLOCK_AXIS)
        scales = torch.empty(2, SHAPE[HEAD_AXIS])
        packed = torch.empty(int((blocks[:, 1] - blocks[:, 0]).sum()), dtype=codes.dtype)
        group.recv(scales, src=0)
        group.recv(packed, src=0)
        client.set_intervals(packed, codes, blocks)
        # An engine's attention reads the codes as they are. This is only to check them.
        cache = torch.empty(SHAPE, dtype=torch.bfloat16)
        for half in range(2):
            client.convert_fp8(codes[half], cache[half], scale=scales[half], axis=HEAD_AXIS - 1)
        return cache


def main() -> None:
    torch.manual_seed(0)
    cache = (torch.randn(SHAPE) * torch.logspace(-3, 3, SHAPE[HEAD_AXIS])[:, None]).bfloat16()
    with ferry.LocalCluster(nodes=2) as cluster, ThreadPoolExecutor() as threads:
        sending = threads.submit(prefill, cluster.addresses[0], cache)
        received = decode(cluster.addresses[1])[:, DECODE_BLOCKS].float()
        sending.result()
    sent = cache[:, PREFILL_BLOCKS].float()
    errors = (received - sent).norm(dim=-1) / sent.norm(dim=-1)
    print(f"sent {len(PREFILL_BLOCKS)} blocks; the largest error of a head is {errors.max():.1%}")


if __name__ == "__main__":
    main()
