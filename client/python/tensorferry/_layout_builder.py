"""Checks a user's pieces, and hands them to the native layout."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from tensorferry import _arguments, _native, _strided
from tensorferry._arguments import DTypeLike, ShapeLike, integers, refusal, text
from tensorferry._piece import Piece
from tensorferry._strided import Axis, Box, Shape, Side
from tensorferry.errors import InvalidArgument

Tensors = Mapping[str, tuple[ShapeLike, DTypeLike]]
Rank = tuple[Mapping[str, ShapeLike], Iterable[Piece]]


def build(tensors: Tensors, ranks: Iterable[Rank]) -> _native.Layout:
    specs = [_tensor_spec(name, value) for name, value in _items("tensors", tensors)]
    by_name = {spec.name: (index, spec) for index, spec in enumerate(specs)}
    built = []
    for number, rank in enumerate(ranks):
        if not isinstance(rank, tuple | list) or len(rank) != 2:
            raise refusal(f"rank {number}", rank, "give its buffers' shapes, and its pieces")
        try:
            built.append(_build_rank(by_name, *rank))
        except InvalidArgument as error:
            raise InvalidArgument(f"rank {number}: {error}") from None
    if not built:
        raise refusal("ranks", ranks, "give at least one")
    return _native.Layout.build(specs, built)


def _items(what: str, mapping: Any) -> list[tuple[str, Any]]:
    if not isinstance(mapping, Mapping):
        raise refusal(what, mapping, "give a dict by name")
    return [(text(f"a key of {what}", name), value) for name, value in mapping.items()]


def _tensor_spec(name: str, value: Any) -> _native.TensorSpec:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise refusal(f"tensors[{name!r}]", value, "give its shape and its dtype")
    return _native.TensorSpec(name, _arguments.dtype(value[1]), integers("a shape", value[0]))


def _build_rank(
    tensors: dict[str, tuple[int, _native.TensorSpec]],
    buffers: Mapping[str, ShapeLike],
    pieces: Iterable[Piece],
) -> _native.RankLayout:
    shapes = {name: tuple(integers("a shape", shape)) for name, shape in _items("buffers", buffers)}
    index_of = {name: index for index, name in enumerate(shapes)}
    dtypes: dict[str, _native.DType] = {}
    places: dict[str, list[Box]] = {}
    made = []
    for given in pieces:
        if not isinstance(given, Piece):
            raise refusal("a piece", given, "give a tensorferry.Piece")
        buffer = given.buffer or given.tensor
        if given.tensor not in tensors or buffer not in shapes:
            kind, name = ("buffer", buffer) if given.tensor in tensors else ("tensor", given.tensor)
            raise InvalidArgument(f"a piece names the {kind} {name!r}; list it with the others")
        tensor, spec = tensors[given.tensor]
        dtypes.setdefault(buffer, spec.dtype)
        for piece in _plain_pieces(given, tuple(spec.shape), buffer, shapes[buffer]):
            places.setdefault(buffer, []).append(_strided.place_of(piece))
            made.append(
                _native.Piece(
                    tensor,
                    piece.offset,
                    piece.shape,
                    piece.transposed,
                    piece.flat,
                    index_of[buffer],
                    piece.position,
                )
            )
    for name, boxes in places.items():
        _check_apart(name, shapes[name], boxes)
    specs = [
        _native.TensorSpec(name, dtypes.get(name, _native.DType.float32), shape)
        for name, shape in shapes.items()
    ]
    return _native.RankLayout(0, specs, made)


def _plain_pieces(given: Piece, shape: Shape, buffer: str, buffer_shape: Shape) -> list[Piece]:
    def per_axis(what: str, values: Any, whole: Shape, least: int) -> Shape:
        numbers = tuple(integers(what, values))
        if len(numbers) != len(whole) or min(numbers, default=least) < least:
            remedy = f"give a number from {least} for each axis of {list(whole)}"
            raise refusal(f"the {what} of a piece of {given.tensor!r}", values, remedy)
        return numbers

    if given.transposed and len(shape) < 2:
        raise InvalidArgument(f"a piece transposes {given.tensor!r}, which has fewer than two axes")
    flat: Any = given.flat and tuple(integers("flat", given.flat))
    if flat is not None and len(flat) != 2:
        raise refusal("flat", given.flat, "give a start and an end")
    piece = dataclasses.replace(
        given,
        offset=per_axis("offset", given.offset, shape, 0),
        shape=per_axis("shape", given.shape, shape, 0),
        transposed=bool(given.transposed),
        flat=flat,
        buffer=buffer,
        position=per_axis("position", given.position or [0] * len(buffer_shape), buffer_shape, 0),
    )
    if piece.steps is None and piece.strides is None:
        return [piece]  # The native layout checks its bounds.
    if piece.flat is not None or (piece.transposed and piece.strides is not None):
        raise InvalidArgument(
            f"a piece of {piece.tensor!r} has steps or strides and is flat, or has strides and is "
            "transposed; say it with strides alone"
        )
    steps = per_axis("steps", piece.steps or [1] * len(shape), shape, 1)
    if 0 in piece.shape:
        return []
    last = [size - 1 for size in piece.shape]
    start = _strided.flat_index(piece.position, _strided.dense_strides(buffer_shape))
    if piece.strides is None:
        strides = _strided.strides_in_buffer(piece, buffer_shape)
        place = _strided.place_of(piece)
        fits = math.prod(place.shape) == math.prod(piece.shape) and _fits(place, buffer_shape)
    else:
        strides = per_axis("strides", piece.strides, shape, 1)
        fits = _fits(Box(piece.position, (1,) * len(buffer_shape)), buffer_shape)
        fits &= start + _strided.flat_index(last, strides) < math.prod(buffer_shape)
    spans = tuple(n * step + 1 for n, step in zip(last, steps, strict=True))
    if not fits or not _fits(Box(piece.offset, spans), shape):
        raise InvalidArgument(
            f"{given} does not fit in its tensor of {list(shape)} and its buffer of "
            f"{list(buffer_shape)}; check its steps and strides"
        )
    dense = _strided.dense_strides(shape)
    return _strided.to_pieces(
        Side(piece.tensor, shape, _strided.flat_index(piece.offset, dense)),
        Side(buffer, buffer_shape, start),
        (Axis(n, k * s, t) for n, k, s, t in zip(piece.shape, steps, dense, strides, strict=True)),
    )


def _fits(box: Box, shape: Shape) -> bool:
    return all(at + size <= whole for at, size, whole in zip(*box, shape, strict=True))


def _check_apart(name: str, shape: Shape, boxes: list[Box]) -> None:
    if len(boxes) < 2:
        return
    coverage = _strided.Coverage(shape, boxes)
    for box in boxes:
        if coverage.overlaps(box):
            raise InvalidArgument(
                f"two pieces overlap in the buffer {name!r}, from {list(box.offset)} on; "
                "give each its own position"
            )
        coverage.add(box)
