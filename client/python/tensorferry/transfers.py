"""Plans that move a model from one layout to another."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import _arguments, _native, _operands
from tensorferry.layouts import Layout


@dataclass(frozen=True)
class Place:
    """Where the elements of a box lie in a rank's buffer. Offset and strides count elements.

    Attributes:
        rank: In its layout.
        buffer: The buffer's name.
        offset: Of the box's first element.
        shape: The box's.
        strides: For each of the box's axes.
    """

    rank: int
    buffer: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self, buffer: Any) -> Any:
        """Those elements of the buffer, which is a contiguous tensor of PyTorch or NumPy."""
        is_torch = _operands.is_torch(buffer)
        flat = None
        if is_torch and buffer.is_contiguous():
            flat = buffer.view(-1)
        elif isinstance(buffer, np.ndarray) and buffer.flags.c_contiguous:
            flat = buffer.reshape(-1)
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        if flat is None or self.offset + reach >= len(flat):
            remedy = f"give rank {self.rank}'s {self.buffer}, as a contiguous tensor or array"
            raise _arguments.refusal("buffer", buffer, remedy)
        if is_torch:
            return flat[self.offset :].as_strided(self.shape, self.strides)
        steps = [step * flat.itemsize for step in self.strides]
        return np.lib.stride_tricks.as_strided(flat[self.offset :], self.shape, steps)

    def intervals(self) -> NDArray[np.int64]:
        """The place as intervals for `slice_intervals` or `set_intervals`; many if transposed."""
        axes, run = list(zip(self.shape, self.strides, strict=True)), 1
        while axes and (axes[-1][0] == 1 or axes[-1][1] == run):
            run *= axes.pop()[0]
        starts = np.array(self.offset, np.int64)
        for size, step in axes:
            starts = np.add.outer(starts, np.arange(size) * step)
        return np.add.outer(starts.ravel(), [0, run])


@dataclass(frozen=True)
class Transfer:
    """Reads a box of a global tensor once, and writes it to the places on a node that want it.

    Attributes:
        tensor: The global tensor's name.
        offset: Where the box starts in that tensor.
        shape: The box's.
        source: Where it is read.
        destinations: Where it is written.
    """

    tensor: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    source: Place
    destinations: tuple[Place, ...]


def plan_transfer(src: Layout, dst: Layout, node: int | None = None) -> list[Transfer]:
    """The transfers that write each element of `dst` exactly once, and none of its padding.

    They prefer a source on the same node, and bring no element to a node twice. With `node`, they
    are only those that it receives.
    """
    return plan_through(None, src, dst, node)


def plan_through(
    client: _native.Client | None, src: Layout, dst: Layout, node: int | None
) -> list[Transfer]:
    for name, value in ("src", src), ("dst", dst):
        if not isinstance(value, Layout):
            raise _arguments.refusal(name, value, "give what tensorferry.layout returns")
    only = None if node is None else _arguments.integer("node", node)
    tensors, source_of, destination_of = list(dst.tensors), _places_in(src), _places_in(dst)
    transfers = []
    for share in _native.plan_transfer(client, src._layout, dst._layout, only):
        for made in share.transfers:
            offset, shape = tuple(made.box.offset), tuple(made.box.shape)
            source = source_of(made.source, shape)
            destinations = tuple(destination_of(place, shape) for place in made.destinations)
            transfers.append(Transfer(tensors[made.tensor], offset, shape, source, destinations))
    return transfers


def _places_in(layout: Layout) -> Callable[[_native.BufferPlace, tuple[int, ...]], Place]:
    names_of = functools.cache(lambda rank: list(layout.buffers(rank)))
    return lambda place, shape: Place(
        place.rank, names_of(place.rank)[place.buffer], place.offset, shape, tuple(place.strides)
    )
