"""Strided copies between two dense tensors, and the plain pieces that say the same.

A plain piece is a box that keeps its axes, swaps the last two, or lies in one row. For example, a
copy of every second row of an 8 by 4 tensor into a 4 by 4 buffer is four plain pieces, one a row.
"""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorferry._piece import Piece
from tensorferry.errors import InvalidArgument

Shape = tuple[int, ...]

# The limit for one strided copy. A layout has room for 128 times as many.
MOST_PIECES = 1 << 16


class Box(NamedTuple):
    offset: Shape
    shape: Shape

    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.offset, self.shape, strict=True))

    def intersect(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offset, other.offset))
        ends = map(min, _add(*self), _add(*other))
        shape = tuple(map(operator.sub, ends, starts))
        return Box(starts, shape) if all(size > 0 for size in shape) else None


class Axis(NamedTuple):
    size: int
    tensor_stride: int
    buffer_stride: int


class Side(NamedTuple):
    """A dense tensor or buffer, and the element of it at which a copy starts."""

    name: str
    shape: Shape
    start: int


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def flat_index(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(map(operator.mul, index, strides))


def to_pieces(tensor: Side, buffer: Side, axes: Iterable[Axis]) -> list[Piece]:
    """Requires a copy that stays within both sides."""
    listed = list(axes)
    if any(axis.size == 0 for axis in listed):
        return []
    split = _split(_merge(listed), tensor.shape, buffer.shape)
    pieces = list(itertools.islice(_lower(tensor, buffer, split), MOST_PIECES + 1))
    if len(pieces) > MOST_PIECES:
        raise InvalidArgument(
            f"the strides of {tensor.name!r} take more than {MOST_PIECES} boxes to describe; "
            "take it whole"
        )
    return pieces


def place_of(piece: Piece) -> Box:
    """The box of its buffer that a plain piece fills."""
    stored = list(piece.shape)
    if piece.flat is not None:
        stored = [piece.flat[1] - piece.flat[0]]
    elif piece.transposed:
        stored[-2:] = stored[-1], stored[-2]
    count = len(piece.position)
    return Box(piece.position, tuple(([1] * count + stored)[len(stored) :]))


def strides_in_buffer(piece: Piece, buffer_shape: Shape) -> Shape:
    """For each axis of a piece that `to_pieces` has made."""
    count = len(piece.shape)
    stored = list(piece.shape)
    if piece.transposed:
        stored[-2:] = stored[-1], stored[-2]
    whole = dense_strides(stored if piece.flat else buffer_shape)
    strides = ([0] * count + list(whole))[len(whole) :]
    if piece.transposed:
        strides[-2:] = strides[-1], strides[-2]
    return tuple(strides)


def boxes_of_range(shape: Shape, start: int, end: int) -> Iterator[Box]:
    """In order, the boxes that hold the elements [start, end) of a dense tensor."""
    if not shape and start < end:
        yield Box((), ())
    strides = dense_strides(shape)
    while shape and start < end:
        axis = next(i for i, s in enumerate(strides) if start % s == 0 and s <= end - start)
        index = _unravel(start, shape)
        count = min((end - start) // strides[axis], shape[axis] - index[axis])
        yield Box(index, (1,) * axis + (count, *shape[axis + 1 :]))
        start += count * strides[axis]


class Coverage:
    """Which elements of a buffer have been written, on the coarsest grid that `boxes` allow."""

    def __init__(self, shape: Shape, boxes: Iterable[Box]) -> None:
        edges = [{0, size} for size in shape]
        for box in boxes:
            for own, start, size in zip(edges, *box, strict=True):
                own.update((start, start + size))
        self._cells = [{edge: i for i, edge in enumerate(sorted(own))} for own in edges]
        self._written = np.zeros([len(own) - 1 for own in edges], bool)

    def add(self, box: Box) -> None:
        self._written[self._index(box)] = True

    def overlaps(self, box: Box) -> bool:
        return bool(self._written[self._index(box)].any())

    def is_full(self) -> bool:
        return bool(self._written.all())

    def _index(self, box: Box) -> tuple[slice, ...]:
        return tuple(
            slice(cells[start], cells[start + size])
            for cells, start, size in zip(self._cells, *box, strict=True)
        )


def covers(shape: Shape, boxes: list[Box]) -> bool:
    if len(boxes) < 2:
        return sum(math.prod(box.shape) for box in boxes) == math.prod(shape)
    coverage = Coverage(shape, boxes)
    for box in boxes:
        coverage.add(box)
    return coverage.is_full()


def _add(first: Shape, second: Shape) -> Shape:
    return tuple(map(operator.add, first, second))


def _unravel(flat: int, shape: Shape) -> Shape:
    return tuple(flat // s % size for s, size in zip(dense_strides(shape), shape, strict=True))


def _merge(axes: list[Axis]) -> list[Axis]:
    """In the buffer's order, with one axis for each run that is dense on both sides."""
    merged: list[Axis] = []
    for axis in sorted((a for a in axes if a.size > 1), key=lambda a: -a.buffer_stride):
        spans = axis.size * axis.tensor_stride, axis.size * axis.buffer_stride
        if merged and merged[-1][1:] == spans:
            axis = axis._replace(size=axis.size * merged.pop().size)
        merged.append(axis)
    return merged


def _split(axes: list[Axis], tensor_shape: Shape, buffer_shape: Shape) -> list[Axis]:
    """Cuts each axis that runs through several of the tensor's or the buffer's."""
    edges = dense_strides(tensor_shape), dense_strides(buffer_shape)
    done: list[Axis] = []
    pending = axes[::-1]
    while pending:
        size, *strides = axis = pending.pop()
        lengths = [
            edge // stride
            for stride, own in zip(strides, edges, strict=True)
            for edge in own
            if stride > 0 and edge % stride == 0
        ]
        inner = max((n for n in lengths if 1 < n < size and size % n == 0), default=0)
        if inner:
            outer = Axis(size // inner, strides[0] * inner, strides[1] * inner)
            pending += axis._replace(size=inner), outer
        else:
            done.append(axis)
    return done


def _lower(tensor: Side, buffer: Side, axes: list[Axis]) -> Iterator[Piece]:
    """Keeps the axes that make the largest plain piece, and loops over the other axes."""
    if (piece := _as_piece(tensor, buffer, axes)) is not None:
        yield piece
        return
    choices = (
        kept
        for count in range(len(axes))
        for kept in itertools.combinations(range(len(axes)), count)
    )
    kept = max(
        (kept for kept in choices if _as_piece(tensor, buffer, [axes[i] for i in kept])),
        key=lambda kept: math.prod(axes[i].size for i in kept),
    )
    others = [axis for i, axis in enumerate(axes) if i not in kept]
    for index in itertools.product(*(range(axis.size) for axis in others)):
        in_tensor = tensor.start + flat_index(index, [axis.tensor_stride for axis in others])
        in_buffer = buffer.start + flat_index(index, [axis.buffer_stride for axis in others])
        yield from _lower(
            tensor._replace(start=in_tensor),
            buffer._replace(start=in_buffer),
            [axes[i] for i in kept],
        )


def _walked_axes(side: Side, runs: list[tuple[int, int]]) -> list[int] | None:
    """For each (size, stride), the side's axis that it walks along, counted from the last."""
    index, strides = _unravel(side.start, side.shape), dense_strides(side.shape)
    axis_of = {stride: axis for axis, stride in enumerate(strides) if side.shape[axis] > 1}
    found = []
    for size, stride in runs:
        axis = axis_of.pop(stride, None)
        if axis is None or index[axis] + size > side.shape[axis]:
            return None
        found.append(len(side.shape) - 1 - axis)
    return found


def _as_piece(tensor: Side, buffer: Side, axes: list[Axis]) -> Piece | None:
    in_tensor = _walked_axes(tensor, [(axis.size, axis.tensor_stride) for axis in axes])
    if in_tensor is None:
        return None
    shape = [1] * len(tensor.shape)
    for from_last, axis in zip(in_tensor, axes, strict=True):
        shape[-1 - from_last] = axis.size
    offset, position = _unravel(tensor.start, tensor.shape), _unravel(buffer.start, buffer.shape)

    in_buffer = _walked_axes(buffer, [(axis.size, axis.buffer_stride) for axis in axes])
    count = math.prod(shape)
    is_row = (
        tuple(axis.buffer_stride for axis in axes) == dense_strides([axis.size for axis in axes])
        and bool(position)
        and position[-1] + count <= buffer.shape[-1]
    )
    for flat in None, (0, count):
        for transposed in (False, True) if len(shape) > 1 else (False,):
            order = [1 - axis if transposed and axis < 2 else axis for axis in in_tensor]
            if (is_row and order == sorted(order, reverse=True)) if flat else order == in_buffer:
                return Piece(
                    tensor.name, offset, tuple(shape), transposed, flat, buffer.name, position
                )
    return None
