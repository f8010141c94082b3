"""Intervals, FP8 and casts, by turns with memcpy and with PyTorch, which is also the oracle."""

import ctypes
import math
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from rows import Row, by_turns
from settings import Settings

import tensorferry as ferry

CORES = sorted(os.sched_getaffinity(0))
FP8 = torch.float8_e4m3fn
BLOCK = 128


def bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def timed(call, out, expected, prepare=lambda: None):
    """`out` should then be copies of `expected`. Both may be tuples."""
    pairs = list(zip(out, expected, strict=True)) if isinstance(out, tuple) else [(out, expected)]

    def run():
        for result, _ in pairs:
            bits(result).zero_()
        prepare()
        time.sleep(0.02)  # PyTorch's threads spin for a while after their work.
        start = time.monotonic()
        call()
        seconds = time.monotonic() - start
        for result, right in pairs:
            for copy in bits(result).view(-1, right.numel()):
                assert np.array_equal(copy, bits(right).view(-1))
        return seconds

    return run


class Kernels:
    """The methods that give contenders work on `copies` of the same 10^8 elements."""

    def __init__(self, settings):
        self.settings, self.client = settings, ferry.connect(settings.addresses[0])
        self.count = settings.size(10**8)
        self.values = 50 * torch.randn(self.count, generator=torch.Generator().manual_seed(0))
        self.copiers = [
            ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, [core]))
            for core in CORES
        ]

    def compare(self, table, work, contenders, goals=None, repeats=9):
        if re.search(self.settings.only, f"{table}: {work}"):
            chosen = {k: v for k, v in contenders().items() if k == "ferry" or table != "tenfold"}
            Row.of(table, work, by_turns(chosen, self.settings.repeats(repeats)), goals).send()

    def empty(self, like, copies=1):
        """A daemon's tensor, as PyTorch sees it. The peers work on the same memory as we do."""
        return self.client.empty([copies * len(like), *like.shape[1:]], like.dtype).torch()

    def upload(self, tensor, copies=1):
        own = self.empty(tensor, copies)
        own.view(copies, *tensor.shape).copy_(tensor)
        return own

    def memcpy(self, source, out):
        """On every core, as the daemon's kernels are."""
        source = source.view(-1)[: out.numel()]
        share = -(-out.nbytes // len(CORES))
        parts = [
            (out.data_ptr() + at, source.data_ptr() + at, min(share, out.nbytes - at))
            for at in range(0, out.nbytes, share)
        ]

        def call():
            copies = zip(self.copiers, parts, strict=True)
            for copy in [thread.submit(ctypes.memmove, *part) for thread, part in copies]:
                copy.result()

        return timed(call, out, source)

    def intervals(self, kind, count, peer, copies=1):
        """Each is the first half of its stride, and they are shuffled."""
        stride = max(self.count // count, 2)
        starts = stride * np.random.default_rng(count).permutation(self.count // stride)[:count]
        pairs = np.stack([starts, starts + stride // 2], 1)
        values, spans = self.values.bfloat16(), pairs.tolist()
        packed = torch.cat([values[a:b] for a, b in spans])
        spread = torch.zeros_like(values)
        for a, b in spans:
            spread[a:b] = values[a:b]
        ready = np.concatenate([pairs + i * self.count for i in range(copies)])
        ready = ready if peer == "memcpy" else self.client.tensor(ready)
        if kind == "slice":
            source, out, expected = self.upload(values, copies), self.empty(packed, copies), packed
            ours = partial(self.client.slice_intervals, source, ready, out)
            memcpy = self.memcpy(source, out)

            def loop():
                torch.cat([source[a:b] for a, b in spans], out=out)
        else:
            source, out, expected = self.upload(packed, copies), self.empty(spread, copies), spread
            ours = partial(self.client.set_intervals, source, out, ready)
            memcpy = self.memcpy(source, out[: len(source)])

            def loop():
                for (a, b), part in zip(spans, source.split(stride // 2), strict=True):
                    out[a:b] = part

        theirs = memcpy if peer == "memcpy" else timed(loop, out, expected)
        return {"ferry": timed(ours, out, expected), peer: theirs}

    def fp8(self, kind, dtype, copies=1):
        """With a scale of 1, which PyTorch needs no pass for. Any other costs us the same."""
        codes = self.values.to(dtype).to(FP8)
        given, expected = (
            (self.values.to(dtype), codes) if kind == "encode" else (codes, codes.to(dtype))
        )
        source, out = self.upload(given, copies), self.empty(expected, copies)
        wide = self.upload(self.values.to(dtype))
        return {
            "ferry": timed(partial(self.client.convert_fp8, source, out), out, expected),
            "memcpy": self.memcpy(wide, self.empty(wide)),
            "PyTorch": timed(partial(out.copy_, source), out, expected),
        }

    def ordinary_fp8(self, kind):
        """On PyTorch's own memory, as the copy is."""
        wide = self.values.bfloat16()
        codes = wide.to(FP8)
        source, expected = (wide, codes) if kind == "encode" else (codes, codes.bfloat16())
        out = torch.empty_like(expected)
        return {
            "ferry": timed(partial(self.client.convert_fp8, source, out), out, expected),
            "memcpy": self.memcpy(wide, torch.empty_like(wide)),
        }

    def quantize(self, copies=1):
        side = math.isqrt(self.count) // BLOCK
        matrix = self.values[: (side * BLOCK) ** 2].bfloat16().view(side * BLOCK, -1)

        def eager(source, codes, scales):
            blocks = source.view(side, BLOCK, side, BLOCK)
            torch.div(blocks.abs().amax((1, 3)).float(), 448, out=scales)
            codes.view(blocks.shape).copy_(blocks / scales[:, None, :, None])

        expected = torch.empty_like(matrix, dtype=FP8), torch.empty(side, side)
        eager(matrix, *expected)
        source, out = self.upload(matrix, copies), tuple(self.empty(e, copies) for e in expected)
        ours = partial(self.client.quantize_fp8, source, (BLOCK, BLOCK), out=out)
        return {
            "ferry": timed(ours, out, expected),
            "PyTorch": timed(partial(eager, source, *out), out, expected),
        }

    def move(self, copies=1):
        expected, sources = self.values.bfloat16(), []
        out, kept = self.empty(expected, copies), self.upload(self.values)

        def refill():
            sources.append(self.client.empty(copies * self.count, "float32"))
            sources[0].torch().view(copies, -1).copy_(self.values)

        return {
            "ferry": timed(lambda: self.client.move(sources.pop(), out), out, expected, refill),
            "PyTorch": timed(partial(out.copy_, kept), out, expected),
        }


def measure(own):
    for kind in "slice", "set":
        for count in 1, 100, 10_000, 100_000:
            peer, goal = ("memcpy", 0.8) if count <= 10_000 else ("PyTorch", 20)
            work = f"{kind}_intervals, {count:,}"
            own.compare("goals", work, partial(own.intervals, kind, count, peer), {peer: goal})
    for kind, goal in ("encode", 2), ("decode", 8):
        for dtype in "float32", "float16", "bfloat16":
            contenders = partial(own.fp8, kind, getattr(torch, dtype))
            goals = {"memcpy": 0.85, "PyTorch": goal}
            own.compare("goals", f"FP8 {kind}, {dtype}", contenders, goals)
        work = f"FP8 {kind} of torch tensors, bfloat16"
        own.compare("goals", work, partial(own.ordinary_fp8, kind), {"memcpy": 0.85})
    own.compare("goals", "block FP8 quantize, bfloat16", own.quantize, {"PyTorch": 5})
    own.compare("goals", "move, float32 to bfloat16", own.move, {"PyTorch": 1})

    for name, contenders in [
        ("slice_intervals", partial(own.intervals, "slice", 10_000, "memcpy")),
        ("set_intervals", partial(own.intervals, "set", 10_000, "memcpy")),
        ("FP8 encode", partial(own.fp8, "encode", torch.bfloat16)),
        ("FP8 decode", partial(own.fp8, "decode", torch.bfloat16)),
        ("block FP8 quantize", own.quantize),
        ("move with a cast", own.move),
    ]:
        for copies, size in (1, "1e8"), (10, "1e9"):
            own.compare("tenfold", f"{name}, {size} elements", partial(contenders, copies), None, 3)


if __name__ == "__main__":
    torch.set_num_threads(len(CORES))
    measure(Kernels(Settings.read()))
