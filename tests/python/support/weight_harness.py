"""Publishing with a line, and scaled FP8 in plain PyTorch."""

import re
from pathlib import Path

import numpy as np
import torch

import tensorferry as ferry
from harness import PATIENCE, same_bits


def shards_of(state, rank, size, axis=0):
    """Uneven, as torch.tensor_split cuts. Tensors that lack the axis are whole."""

    def part(whole):
        if whole.dim() <= axis:
            return whole
        parts, offset = whole.tensor_split(size, axis), [0] * whole.dim()
        offset[axis] = sum(part.shape[axis] for part in parts[:rank])
        return ferry.Shard(parts[rank], whole.shape, offset)

    return {name: part(whole) for name, whole in state.items()}


def publish(clients, model, state, version, axis=0, run="job", **options):
    """One rank for each client, and waits for the commit."""
    size = len(clients)
    tasks = [
        client.publish(
            model, shards_of(state, rank, size, axis), version, rank, size, run=run, **options
        )
        for rank, client in enumerate(clients)
    ]
    for task in tasks:
        task.wait(PATIENCE)


def filled(version, count=1000):
    """A model whose every element tells its version and its index."""
    return {"w": torch.arange(count) * 1000 + version}


def as_torch(got):
    return {name: tensor.torch() for name, tensor in got.tensors.items()}


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert same_bits(actual[name], expected[name]), name


def assert_has(client, model, version, count=1000, /, **options):
    with client.fetch(model, **options) as got:
        assert got.version == version
        assert np.array_equal(got.tensors["w"], filled(version, count)["w"])
        return got


def held(client, field):
    return int(client.status()["weights"][field])


def used_bytes(client):
    return int(client.status()["memory"][0]["used_bytes"])


def quantized(name, weight, kind="fp8_block"):
    """The codes and the scales of one matrix, or of a stack of them."""
    *stack, rows, columns = weight.shape
    high, wide = (128, 128) if kind == "fp8_block" else (rows, columns)
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % wide, 0, -rows % high))
    blocks = padded.view(*stack, -1, high, padded.shape[-1] // wide, wide)
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    scales = torch.where(scales > 0, scales, 1)
    codes = (blocks / scales).clamp(-448, 448).view(padded.shape)[..., :rows, :columns]
    codes, scales = codes.to(torch.float8_e4m3fn), scales[..., 0, :, 0]
    if kind == "fp8_block":
        return {name: codes, name + "_scale_inv": scales}
    return {name: codes, name + "_scale": scales[..., 0, 0]}


def quantized_in_parts(name, weight, rows):
    """As vLLM loads a fused matrix, or a stack of them: with a scale for each run of `rows`."""
    parts = [quantized(name, part, "fp8") for part in weight.split(rows, -2)]
    scales = torch.stack([part[name + "_scale"] for part in parts], -1)
    codes = torch.cat([part[name].view(torch.uint8) for part in parts], -2)
    is_one_per_expert = weight.dim() == 3 and len(parts) == 1
    return {
        name: codes.view(torch.float8_e4m3fn),
        name + "_scale": scales[:, 0] if is_one_per_expert else scales,
    }


def damage(pid, pattern):
    """Flips a bit of the one place in a daemon's arenas that has these bytes."""
    found = []
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if "ferry-arena" in line:
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                memory.seek(start)
                found += [
                    start + at.start()
                    for at in re.finditer(re.escape(pattern), memory.read(end - start))
                ]
    (address,) = found
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        memory.seek(address)
        memory.write(bytes([pattern[0] ^ 1]))
