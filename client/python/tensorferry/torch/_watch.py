"""Notices that a model's modules or tensors have changed, in about a microsecond for each.

There may be 100,000 tensors, which a training step has pushed out of the CPU's caches. So the loops
stay in C, and all of them run over one batch of modules before any goes on to the next.
"""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

_BATCH_MODULES = 128
_PLACE = (
    torch.Tensor.data_ptr,
    operator.attrgetter("dtype"),
    torch.Tensor.numel,
    torch.Tensor.is_contiguous,
)


class Slot(NamedTuple):
    """Where a module keeps a weight."""

    table: dict[str, Any]  # Its parameters or its buffers.
    key: str
    local_of: Callable[[Any], torch.Tensor] | None  # For a wrapper such as a DTensor.


def places(tensors: list[Any]) -> list[Any]:
    """Changes if any of the tensors is cast, resized, transposed, or given other memory."""
    return [list(map(get, tensors)) for get in _PLACE]


class Watch:
    """It keeps no tensor alive."""

    def __init__(self, modules: list[torch.nn.Module], slots: Iterable[Slot]) -> None:
        by_table: dict[int, list[Slot]] = {}
        for slot in slots:
            by_table.setdefault(id(slot.table), []).append(slot)
        starts = range(0, len(modules), _BATCH_MODULES)
        self._batches = [_Batch(modules[at : at + _BATCH_MODULES], by_table) for at in starts]

    def has_changed(self) -> bool:
        return any(map(_Batch.has_changed, self._batches))


class _Batch:
    def __init__(self, modules: list[torch.nn.Module], by_table: dict[int, list[Slot]]) -> None:
        tables: list[Any] = [t for m in modules for t in (m._modules, m._parameters, m._buffers)]
        self._empty = [table for table in tables if not table]
        self._tables = [table for table in tables if table]
        # Or a new module could take the id of one that it has replaced.
        self._children = [list(module.children()) for module in modules]
        self._slots: dict[Callable[[Any], Any] | None, tuple[list[Any], list[str]]] = {}
        for table in self._tables:
            for slot in by_table.get(id(table), ()):
                own_tables, keys = self._slots.setdefault(slot.local_of, ([], []))
                own_tables.append(table)
                keys.append(slot.key)
        self._seen = self._look()

    def has_changed(self) -> bool:
        return any(self._empty) or self._look() != self._seen

    def _look(self) -> list[Any]:
        values = itertools.chain.from_iterable(map(dict.values, self._tables))
        seen: list[Any] = [list(map(id, values))]
        for local_of, (tables, keys) in self._slots.items():
            found = map(dict.__getitem__, tables, keys)
            seen += places(list(found if local_of is None else map(local_of, found)))
        return seen
