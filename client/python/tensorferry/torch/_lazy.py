"""Tensors with no data, which remember which elements of which named tensor they stand for.

`derive` follows the ops that only select, reorder, join or cast elements. It works on aten's ops,
below autograd, where all of Python's many spellings have become a few.
"""

import gc
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorferry import _strided
from tensorferry._piece import Piece
from tensorferry._strided import Axis, Side

aten = torch.ops.aten

# These pick elements by their indices. as_strided goes by addresses, which a clone has changed.
_VIEWS = {
    aten.diagonal,
    aten.expand,
    aten.permute,
    aten.select,
    aten.slice,
    aten.split,
    aten.split_with_sizes,
    aten.squeeze,
    aten.t,
    aten.transpose,
    aten.unbind,
    aten.unfold,
    aten.unsqueeze,
}
_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default}
_COPIES = {aten.alias, aten.clone, aten.detach, aten._to_copy}


class NeedsValues(Exception):
    """What follows depends on the values of a tensor, so a trace cannot go on."""


class Census:
    """The lazy tensors of one trace."""

    def __init__(self) -> None:
        self.tensors: list[weakref.ref[Lazy]] = []
        self.has_escaped = False
        """An op has met one of them where no recorder watched, as on another thread."""

    def has_survivors(self) -> bool:
        if any(ref() is not None for ref in self.tensors):
            gc.collect()
        return any(ref() is not None for ref in self.tensors)


class Part(NamedTuple):
    """A lazy tensor, narrowed by each (axis, start, length), has the elements of `view`.

    They are in the same row-major order, though the shapes may differ.
    """

    name: str
    shape: tuple[int, ...]  # Of the whole named tensor.
    view: torch.Tensor  # Of that tensor, on the meta device.
    narrowings: tuple[tuple[int, int, int], ...] = ()


class Lazy(torch.Tensor):
    census: Census
    origins: frozenset[Hashable]
    """All that its values depend on."""
    parts: list[Part] | None
    """None if its elements have been computed."""
    is_rounded: bool
    """A cast to its present dtype may have changed its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(
        cls: type["Lazy"],
        census: Census,
        like: torch.Tensor,
        origins: frozenset[Hashable],
        parts: list[Part] | None,
        is_rounded: bool = False,
    ) -> "Lazy":
        geometry = like.shape, like.stride(), like.storage_offset()
        with torch.inference_mode(False):  # Or it could not be a view of an earlier one.
            self: Lazy = cls._make_wrapper_subclass(cls, *geometry, dtype=like.dtype, device="cpu")
        self.origins, self.parts, self.is_rounded = origins, parts, is_rounded
        self.census = census
        census.tensors.append(weakref.ref(self))
        return self

    @classmethod
    def named(cls, census: Census, name: str, shape: Sequence[int], dtype: torch.dtype) -> "Lazy":
        whole = torch.empty(tuple(shape), dtype=dtype, device="meta")
        return cls(census, whole, frozenset([name]), [Part(name, tuple(shape), whole)])

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)} of {sorted(map(str, self.origins))}>"

    def __format__(self, specification: str) -> str:
        return repr(self)

    def item(self) -> "Lazy":
        # As a tensor, the number can be followed, as into `parameter.fill_(weight.item())`.
        scalar: Lazy = self.reshape(())
        return scalar

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Lazy):
                leaf.census.has_escaped = True
        raise RuntimeError("a traced tensor has no data, and was used outside its trace")

    def pieces_in(self, target: torch.Tensor, buffer: Side) -> Iterator[Piece]:
        """What `target.copy_(self)` would write. `buffer.start` is its offset in its storage.

        Raises:
            RuntimeError: No strides describe the copy.
        """
        assert self.parts is not None
        for name, shape, view, narrowings in self.parts:
            place = on_meta(target)
            if place.shape != self.shape:  # It is broadcast.
                if narrowings:
                    raise RuntimeError("a concatenation is broadcast")
                view = view.view(self.shape).expand(place.shape)
            for narrowing in narrowings:
                place = place.narrow(*narrowing)
            if place.numel() == 0:
                continue
            place = place.view(view.shape)
            yield from _strided.to_pieces(
                Side(name, shape, view.storage_offset()),
                buffer._replace(start=place.storage_offset() - buffer.start),
                map(Axis, view.shape, view.stride(), place.stride()),
            )


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with the same shape, strides and offset, and no memory."""
    empty = torch.empty(0, dtype=tensor.dtype, device="meta")
    return empty.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def run_on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, on_meta, (args, kwargs))
    if "device" in kwargs:
        kwargs |= {"device": torch.device("meta"), "pin_memory": None}
    return func(*args, **kwargs)


def derive(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of an op that computes nothing. None for any other."""
    if func is aten.cat.default:
        return _concatenate(*args, **kwargs)
    if func is aten.stack.default:
        axis = args[1] if len(args) > 1 else kwargs.get("dim", 0)
        return _concatenate([derive(aten.unsqueeze.default, (t, axis), {}) for t in args[0]], axis)
    first = args[0]
    if not isinstance(first, Lazy) or first.parts is None:
        return None
    if func.overloadpacket in _COPIES:
        return _copy(first, run_on_meta(func, args, kwargs))
    if len(first.parts) > 1 or not (func in _RESHAPES or func.overloadpacket in _VIEWS):
        return None

    def made(like: torch.Tensor, view: torch.Tensor) -> Lazy:
        return Lazy(first.census, like, first.origins, [part._replace(view=view)], first.is_rounded)

    (part,), result = first.parts, run_on_meta(func, args, kwargs)
    if part.narrowings:
        return None
    if func in _RESHAPES:
        return made(result, part.view)
    try:
        views = func(part.view.view(first.shape), *args[1:], **kwargs)
    except RuntimeError:  # A reshape has copied, and no strides give its shape.
        return None
    return made(result, views) if torch.is_tensor(result) else list(map(made, result, views))


def _copy(source: Lazy, like: torch.Tensor) -> Lazy | None:
    if like.dtype == source.dtype:
        return Lazy(source.census, like, source.origins, source.parts, source.is_rounded)
    if source.is_rounded or not (like.is_floating_point() and source.is_floating_point()):
        return None
    is_exact = like.dtype.itemsize > source.dtype.itemsize and like.dtype.itemsize >= 4
    return Lazy(source.census, like, source.origins, source.parts, not is_exact)


def _concatenate(tensors: Sequence[Any], dim: int = 0) -> Lazy | None:
    if not all(isinstance(one, Lazy) and one.parts is not None for one in tensors):
        return None
    if len({(one.dtype, one.is_rounded, one.dim()) for one in tensors}) > 1:
        return None
    parts, start = [], 0
    for one in tensors:
        own = dim, start, one.shape[dim]
        parts += [part._replace(narrowings=(own, *part.narrowings)) for part in one.parts]
        start += one.shape[dim]
    origins = frozenset().union(*(one.origins for one in tensors))
    like = torch.cat(list(map(on_meta, tensors)), dim)
    return Lazy(tensors[0].census, like, origins, parts, tensors[0].is_rounded)
