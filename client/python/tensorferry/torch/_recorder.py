"""Watches a function that is given lazy tensors, and writes down what it would have written."""

import contextlib
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorferry import _strided
from tensorferry._piece import Piece
from tensorferry._strided import Axis, Box, Side
from tensorferry.torch._lazy import Census, Lazy, NeedsValues, aten, derive, on_meta, run_on_meta

# They read only a tensor's shape and dtype.
_FACTORIES = {
    aten.empty_like,
    aten.full_like,
    aten.new_empty,
    aten.new_full,
    aten.new_ones,
    aten.new_zeros,
    aten.ones_like,
    aten.zeros_like,
}

# They reach a tensor's values without an aten op.
_RAW_READS = {"__array__", "__dlpack__", "numpy", "tolist"}
_RAW_ADDRESSES = {"data_ptr", "storage"}


class Destination(NamedTuple):
    """As an origin. The origin of a given tensor is its name."""

    name: str


class Write(NamedTuple):
    place: Box
    piece: Piece | None  # None for zeros.


class Recorder(TorchDispatchMode):
    """No destination changes while this is active.

    Whatever meets in one op is in one *group*. A group is *opaque* once any of its ops is more than
    a copy, and then only the function itself can load it.
    """

    def __init__(self, destinations: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.census = Census()
        self.writes: dict[str, list[Write]] = {}
        self.computed: set[str] = set()
        """The destinations that have had any other write."""
        self.stop: NeedsValues | None = None
        """Kept, since the function may catch it."""
        self.loading: str | None = None
        """The tensor that the function took last."""
        self._in_storage: dict[int, list[tuple[str, torch.Tensor]]] = {}
        for name, tensor in destinations.items():
            self._in_storage.setdefault(_storage_of(tensor), []).append((name, tensor))
        # By storage, other tensors that should have been written. Holding one keeps its key unique.
        self._skipped: dict[int, tuple[torch.Tensor, frozenset[Hashable]]] = {}
        self._read_first: set[str] = set()
        self._parents: dict[Hashable, Hashable] = {}
        self._reasons: list[tuple[Hashable, str, str | None]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), _RawAccessGuard(self), self:
            yield

    def check_raw_access(self, func: Any, args: Any) -> None:
        name = getattr(func, "__name__", "")
        if name == "__set__" and func.__self__.__name__ == "data":
            if any(map(self._origins_of, args)):
                raise self._stopped("the function assigns to a tensor's .data")
        elif name in _RAW_READS or (name in _RAW_ADDRESSES and isinstance(args[0], Lazy)):
            origins: Any = self._origins_of(args[0])
            if not all(map(self._is_untouched, origins)):
                raise self._stopped(f"the function reaches a tensor's memory through {name}")
            self._read_first.update(origin.name for origin in origins)

    def make_opaque(self, origins: Iterable[Hashable], reason: str) -> None:
        self._reasons.append((self._join(origins), reason, self.loading))

    def opaque(self) -> dict[Hashable, str]:
        """Each member of an opaque group, and the group's first reason."""
        with_tensors = {self._root(key) for key in list(self._parents) if isinstance(key, str)}
        for member, _, loading in self._reasons:
            # Or nothing would make the function run those ops again.
            if self._root(member) not in with_tensors and loading is not None:
                self._join([member, loading])
        reasons = {self._root(member): reason for member, reason, _ in reversed(self._reasons)}
        roots = {key: self._root(key) for key in list(self._parents)}
        return {key: reasons[root] for key, root in roots.items() if root in reasons}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # There ops such as `narrow` come undecomposed.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(isinstance(tensor, Lazy) for tensor in tensors):
            if torch.Tag.inplace_view in func.tags:
                op = func.overloadpacket.__name__
                raise self._stopped(f"the function changes a tensor's shape in place, by {op}")
            if (result := derive(func, args, kwargs)) is not None:
                return result
            if func is aten.copy_.default and self._record_copy(*args[:2]):
                return args[0]
        elif func.is_view or func.overloadpacket in _FACTORIES:
            return func(*args, **kwargs)
        elif _writes_zeros(func, args) and self._record_zeros(args[0]):
            return args[0]
        written = list(_written_by(func, args, kwargs))
        origins = {origin for tensor in tensors for origin in self._origins_of(tensor)}
        if all(map(self._is_untouched, origins)) and not any(map(self._origins_of, written)):
            return self._run_for_real(func, args, kwargs, origins)
        return self._skip(func, args, kwargs, written, frozenset(origins))

    def _record_copy(self, target: torch.Tensor, source: Any) -> bool:
        if not isinstance(source, Lazy) or source.parts is None or isinstance(target, Lazy):
            return False
        if target.numel() == 0:
            return True
        buffer = self._buffer_around(target)
        if buffer is None or (source.is_rounded and source.dtype != target.dtype):
            return False
        if source.shape != target.shape:
            on_meta(source).expand(target.shape)  # A misfit is the function's own error.
        try:
            pieces = list(source.pieces_in(target, buffer))
        except RuntimeError:
            return False
        self._add(buffer.name, [Write(_strided.place_of(piece), piece) for piece in pieces])
        self._join([Destination(buffer.name), *source.origins])
        return True

    def _record_zeros(self, target: torch.Tensor) -> bool:
        if (buffer := self._buffer_around(target)) is None:
            return 0 in target.shape
        own = buffer._replace(start=target.storage_offset() - buffer.start)
        try:
            pieces = _strided.to_pieces(own, own, map(Axis, target.shape, *[target.stride()] * 2))
        except RuntimeError:
            return False
        self._add(buffer.name, [Write(_strided.place_of(piece), None) for piece in pieces])
        return True

    def _add(self, name: str, writes: list[Write]) -> None:
        self._check_not_read(name)
        self.writes.setdefault(name, []).extend(writes)

    def _check_not_read(self, name: str) -> None:
        if name in self._read_first:
            raise self._stopped(f"the function reads {name!r} before it writes it")

    def _run_for_real(self, func: Any, args: Any, kwargs: Any, origins: set[Any]) -> Any:
        """Such as a look-up in a buffer that maps experts to ranks."""
        self._read_first.update(origin.name for origin in origins)
        if any(isinstance(a, torch.Tensor) and a.is_meta for a in args) and origins:
            raise self._stopped(f"the function reads {min(origins).name!r}, which has no data")
        return func(*args, **kwargs)

    def _skip(
        self, func: Any, args: Any, kwargs: Any, written: list[Any], origins: frozenset[Hashable]
    ) -> Any:
        op = func.overloadpacket.__name__
        self.make_opaque(origins, _reason(op, args, written, self._destinations_at))
        for tensor in written:
            if isinstance(tensor, Lazy):
                continue
            names = self._destinations_at(tensor)
            for name in names:
                self._check_not_read(name)
            self.computed.update(names)
            if not names:
                self._skipped[_storage_of(tensor)] = tensor, origins
        if written and func._schema.returns and func._schema.returns[0].alias_info is not None:
            return written[0] if len(func._schema.returns) == 1 else tuple(written)
        try:
            result = run_on_meta(func, args, kwargs)
        except Exception as error:
            names = sorted(origin for origin in origins if isinstance(origin, str))
            what = repr(names[0]) if names else "a tensor that it has loaded"
            raise self._stopped(f"the function needs the values of {what} for {op}") from error
        return tree_map_only(
            torch.Tensor, lambda like: Lazy(self.census, like, origins, None), result
        )

    def _stopped(self, reason: str) -> NeedsValues:
        self.stop = self.stop or NeedsValues(reason)
        return self.stop

    def _is_untouched(self, origin: Hashable) -> bool:
        return (
            isinstance(origin, Destination)
            and origin.name not in self.writes
            and origin.name not in self.computed
        )

    def _origins_of(self, tensor: torch.Tensor) -> frozenset[Hashable]:
        if isinstance(tensor, Lazy):
            return tensor.origins
        if skipped := self._skipped.get(_storage_of(tensor)):
            return skipped[1]
        return frozenset(map(Destination, self._destinations_at(tensor)))

    def _destinations_at(self, view: torch.Tensor) -> list[str]:
        """Those whose bytes the view's may overlap."""
        start, end = _extent_of(view)
        return [
            name
            for name, tensor in self._in_storage.get(_storage_of(view), ())
            if start < _extent_of(tensor)[1] and _extent_of(tensor)[0] < end
        ]

    def _buffer_around(self, view: torch.Tensor) -> Side | None:
        """The dense destination that the view is a part of, if no other shares those bytes."""
        names = self._destinations_at(view)
        if len(names) != 1:
            return None
        whole = dict(self._in_storage[_storage_of(view)])[names[0]]
        (start, end), (first, last) = _extent_of(view), _extent_of(whole)
        if not whole.is_contiguous() or whole.dtype != view.dtype or start < first or last < end:
            return None
        return Side(names[0], tuple(whole.shape), whole.storage_offset())

    def _root(self, key: Hashable) -> Hashable:
        while (parent := self._parents.setdefault(key, key)) != key:
            self._parents[key] = self._parents[parent]
            key = parent
        return key

    def _join(self, keys: Iterable[Hashable]) -> Hashable:
        first, *others = map(self._root, keys)
        for other in others:
            self._parents[other] = first
        return first


class _RawAccessGuard(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._recorder.check_raw_access(func, args)
        return func(*args, **kwargs or {})


def _storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _extent_of(tensor: torch.Tensor) -> tuple[int, int]:
    """In bytes of its storage."""
    last = _strided.flat_index([size - 1 for size in tensor.shape], tensor.stride())
    count = last + 1 if tensor.numel() else 0
    start, width = tensor.storage_offset(), tensor.element_size()
    return start * width, (start + count) * width


def _writes_zeros(func: Any, args: Any) -> bool:
    is_fill = func is aten.fill_.Scalar and args[1] == 0 and math.copysign(1, args[1]) > 0
    return is_fill or func is aten.zero_.default


def _written_by(func: Any, args: Any, kwargs: Any) -> Iterator[torch.Tensor]:
    for index, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            yield from (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))


def _reason(op: str, args: Any, written: list[Any], destinations_at: Any) -> str:
    if op != "copy_" or not isinstance(args[1], Lazy) or isinstance(written[0], Lazy):
        return f"the function applies {op}"
    if not destinations_at(written[0]):
        return "the function copies into a tensor that is no destination"
    return "the function makes a copy that strides and one cast do not describe"
