"""Which part of its global tensor a DTensor has on this rank."""

from typing import Any

from tensorferry import _native
from tensorferry.errors import InvalidArgument

Ranges = list[tuple[int, int]]

_MOST_REMEMBERED = 1 << 17


class Places:
    """Remembers the answers, since a training loop asks the same at every step."""

    def __init__(self) -> None:
        self._by_spec: dict[int, tuple[Any, Any, _native.Placement | None]] = {}
        self._by_value: dict[Any, _native.Placement | None] = {}

    def find(self, spec: Any) -> _native.Placement | None:
        """Takes a DTensor's `_spec`. None if this rank is not in its mesh."""
        known = self._by_spec.get(id(spec))
        if known is not None and known[1] is spec.tensor_meta:
            return known[2]
        if len(self._by_spec) >= _MOST_REMEMBERED:
            self._by_spec, self._by_value = {}, {}
        key = spec.mesh, spec.placements, spec.shape
        place = self._by_value[key] = self._by_value.get(key) or _place_on_mesh(*key)
        # Holding the spec keeps its id from being reused.
        self._by_spec[id(spec)] = spec, spec.tensor_meta, place
        return place


def _place_on_mesh(
    mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]
) -> _native.Placement | None:
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    axes: list[Ranges] = [[(0, size)] for size in shape]
    for mesh_axis, placement in enumerate(placements):
        if placement.is_replicate():
            continue
        if placement.is_partial() or not hasattr(placement, "dim"):
            raise InvalidArgument(f"it is {placement}; redistribute it to Shard or Replicate")
        # A strided shard is one whose axis a later placement splits first.
        groups = getattr(placement, "split_factor", 1)
        axes[placement.dim] = _join(
            [
                part
                for group in range(groups)
                for part in _chunk(
                    _chunk(axes[placement.dim], groups, group),
                    mesh.size(mesh_axis),
                    coordinate[mesh_axis],
                )
            ]
        )
    offset = [ranges[0][0] if len(ranges) == 1 else 0 for ranges in axes]
    stripes = {axis: ranges for axis, ranges in enumerate(axes) if len(ranges) > 1}
    return _native.Placement(_native.Shard(shape, offset), list(map(_length, axes)), stripes)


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
