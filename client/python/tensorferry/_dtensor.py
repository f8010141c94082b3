"""Which part of its global tensor a DTensor has on this rank."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorferry import _native
from tensorferry._strided import Box
from tensorferry.errors import InvalidArgument

Ranges = list[tuple[int, int]]

_MOST_REMEMBERED = 1 << 17


class Cut(NamedTuple):
    """A mesh axis cuts each of `groups` chunks of a tensor's axis into `parts`, and takes one."""

    parts: int
    part: int
    groups: int


class Places:
    """Caches each DTensor's placement, since a training loop asks again at every step."""

    def __init__(self) -> None:
        self._by_spec: dict[int, tuple[Any, Any, _native.Placement]] = {}
        self._by_value: dict[Any, _native.Placement] = {}

    def find(self, spec: Any, local: Any) -> _native.Placement | None:
        """Takes a DTensor's `_spec` and local part. None if this rank is not in its mesh."""
        known = self._by_spec.get(id(spec))
        if known is not None and known[1] is spec.tensor_meta:
            return known[2]
        if len(self._by_spec) >= _MOST_REMEMBERED:
            self._by_spec, self._by_value = {}, {}
        if (coordinate := spec.mesh.get_coordinate()) is None:
            return None
        key = spec.mesh.shape, tuple(coordinate), spec.placements, spec.shape, local.shape
        place = self._by_value[key] = self._by_value.get(key) or _place_on_mesh(*key)
        # Holding the spec keeps its id from being reused.
        self._by_spec[id(spec)] = spec, spec.tensor_meta, place
        return place


def local_boxes(spec: Any, local: Any) -> list[tuple[Box, tuple[int, ...]]]:
    """Each box that this rank has, and its position in the local part."""
    if (coordinate := spec.mesh.get_coordinate()) is None:
        return []
    axes = _ranges_on_mesh(spec.mesh.shape, coordinate, spec.placements, spec.shape, local.shape)
    lengths = list(map(_length, axes))
    if lengths != list(local.shape) and (local.numel() > 0 or 0 not in lengths):
        raise InvalidArgument(
            f"its local part has the shape {list(local.shape)}, where its placements give {lengths}"
        )
    runs = [[(a, b - a, _length(own[:i])) for i, (a, b) in enumerate(own)] for own in axes]
    return [
        (Box(tuple(r[0] for r in box), tuple(r[1] for r in box)), tuple(r[2] for r in box))
        for box in itertools.product(*runs)
    ]


def _place_on_mesh(
    mesh_shape: tuple[int, ...],
    coordinate: tuple[int, ...],
    placements: tuple[Any, ...],
    shape: tuple[int, ...],
    local_shape: tuple[int, ...],
) -> _native.Placement:
    axes = _ranges_on_mesh(mesh_shape, coordinate, placements, shape, local_shape)
    offset = [ranges[0][0] if len(ranges) == 1 else 0 for ranges in axes]
    stripes = {axis: ranges for axis, ranges in enumerate(axes) if len(ranges) > 1}
    return _native.Placement(_native.Shard(shape, offset), list(map(_length, axes)), stripes)


def _ranges_on_mesh(
    mesh_shape: Sequence[int],
    coordinate: Sequence[int],
    placements: Sequence[Any],
    shape: Sequence[int],
    local_shape: Sequence[int],
) -> list[Ranges]:
    cuts: list[list[Cut]] = [[] for _ in shape]
    for mesh_axis, placement in enumerate(placements):
        if placement.is_replicate():
            continue
        if placement.is_partial() or not hasattr(placement, "dim"):
            raise InvalidArgument(f"it is {placement}; redistribute it to Shard or Replicate")
        groups = getattr(placement, "split_factor", 1)
        cuts[placement.dim].append(Cut(mesh_shape[mesh_axis], coordinate[mesh_axis], groups))
    lengths = local_shape if len(local_shape) == len(shape) else [0] * len(shape)
    return list(map(_own_ranges, shape, cuts, lengths))


def _own_ranges(size: int, cuts: list[Cut], local_length: int) -> Ranges:
    """PyTorch gives strided placements two meanings, which differ where the cuts are uneven.

    fully_shard cuts the rows that tp has left each rank. distribute_tensor cuts in the mesh's
    order. Nothing but the local length tells them apart, and fully_shard's is the usual one.
    """
    nested = _nested_ranges(size, cuts)
    if _length(nested) == local_length or all(cut.groups == 1 for cut in cuts):
        return nested
    # Refuse if some rank has the same length under both meanings: it would pick the wrong one.
    for indices in itertools.product(*(range(cut.parts) for cut in cuts)):
        theirs = [cut._replace(part=index) for cut, index in zip(cuts, indices, strict=True)]
        one, other = _nested_ranges(size, theirs), _ranges(size, theirs)
        if one != other and _length(one) == _length(other):
            raise InvalidArgument(
                "its strided placements cut it unevenly, and not as fully_shard does; "
                "redistribute it to Shard or Replicate"
            )
    return _ranges(size, cuts)


def _nested_ranges(size: int, cuts: Sequence[Cut]) -> Ranges:
    """Applies a cut with N groups after the later cuts that make N parts, if there are any."""
    ordered: list[Cut] = []
    for cut in reversed(cuts):
        parts = list(itertools.accumulate((c.parts for c in ordered), operator.mul, initial=1))
        if cut.groups not in parts:
            return _ranges(size, cuts)
        ordered.insert(parts.index(cut.groups), cut._replace(groups=1))
    return _ranges(size, ordered)


def _ranges(size: int, cuts: Sequence[Cut]) -> Ranges:
    ranges = [(0, size)] if size else []
    for count, index, groups in cuts:
        in_groups = [_chunk(ranges, groups, group) for group in range(groups)]
        ranges = _join([part for group in in_groups for part in _chunk(group, count, index)])
    return ranges


def _length(ranges: Ranges) -> int:
    return sum(end - start for start, end in ranges)


def _chunk(ranges: Ranges, count: int, index: int) -> Ranges:
    """One of the parts into which `torch.chunk` would cut these indices."""
    size = -(-_length(ranges) // count)
    skip, parts = index * size, []
    for start, end in ranges:
        first, last = max(start, start + skip), min(end, start + skip + size)
        if first < last:
            parts.append((first, last))
        skip -= end - start
    return parts


def _join(ranges: Ranges) -> Ranges:
    joined: Ranges = []
    for start, end in ranges:
        adjoins = joined and joined[-1][1] == start
        joined.append((joined.pop()[0] if adjoins else start, end))
    return joined
