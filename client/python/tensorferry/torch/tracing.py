"""Learns a layout from a function that loads weights. docs/layouts.md has an example."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from tensorferry import _arguments
from tensorferry._arguments import refusal
from tensorferry._layout_builder import Tensors
from tensorferry._piece import Piece
from tensorferry._strided import Box, Coverage, covers
from tensorferry.errors import InvalidArgument
from tensorferry.layouts import Layout
from tensorferry.torch._lazy import Lazy, NeedsValues
from tensorferry.torch._recorder import Destination, Recorder, Write

LoadWeights = Callable[[Iterable[tuple[str, torch.Tensor]]], Any]
Destinations: TypeAlias = torch.nn.Module | Mapping[str, torch.Tensor]
Specs = dict[str, tuple[tuple[int, ...], torch.dtype]]

# Before the name of a tensor, it names the buffer in which that comes whole.
WHOLE = "whole:"


@dataclass(frozen=True)
class Trace:
    """What `trace` has learned.

    Attributes:
        layout: Of one rank. Its buffers are the destinations, "whole:NAME" for an untraced tensor,
            and "box N:NAME" for a part of one that goes through the function.
        untraced: The tensors that go whole through the function, and why.
        unused: The tensors that the function passes over, such as those of other ranks.
        unfilled: The destinations of which it leaves some elements, or all, as they were.
        boxes: For each tensor of which the function copies only some boxes, their offsets and
            shapes.
        result: What the function returned, or None if it could not be followed to its end.
    """

    layout: Layout
    untraced: dict[str, str]
    unused: list[str]
    unfilled: list[str]
    boxes: dict[str, list[Box]]
    result: Any
    _load_weights: LoadWeights = field(repr=False)
    _destinations: Destinations = field(repr=False)
    # For each traced destination, the boxes that are written. None for all of it.
    _written: dict[str, list[Box] | None] = field(repr=False)
    _shapes: dict[str, tuple[int, ...]] = field(repr=False)
    # What the function is given: of each tensor its global shape, and its boxes by buffer.
    _given: dict[str, tuple[tuple[int, ...], dict[str, Box]]] = field(repr=False)

    @torch.no_grad()
    def load(self, buffers: Mapping[str, Any]) -> None:
        """Has the effect of the function. `buffers` are the tensors of a fetch with `layout`."""
        given = {name: _as_torch(buffers, name, shape) for name, shape in self._shapes.items()}
        live = _named_tensors(self._destinations)
        for name in self._written:
            if name not in live or live[name].shape != given[name].shape:
                raise InvalidArgument(f"the destination {name!r} has changed; trace again")
        for name, boxes in self._written.items():
            if boxes is None:
                live[name].data.copy_(given[name])
            for box in boxes or ():
                live[name].data[box.slices()] = given[name][box.slices()]
        if self._given:
            self._load_weights((name, self._assemble(name, given)) for name in self._given)

    def _assemble(self, name: str, buffers: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """A copy, since buffers are read-only. The function does not read what is left unset."""
        shape, boxes = self._given[name]
        tensor = buffers[next(iter(boxes))].new_empty(shape)
        for buffer, box in boxes.items():
            tensor[box.slices()] = buffers[buffer]
        return tensor


def trace(
    load_weights: LoadWeights,
    tensors: Tensors,
    destinations: Destinations,
    *,
    direct: bool = True,
    whole: str | None = None,
) -> Trace:
    """Finds where a function puts each element, by giving it tensors that have no data.

    No destination changes. An error of the function's own, as for a name that it does not know,
    is raised.

    Args:
        load_weights: Takes an iterable of (name, tensor), and copies from those.
        tensors: The shape and the dtype of each, as `Client.describe` gives them.
        destinations: The module that the function loads, or the tensors that it writes by name.
        direct: If False, `load` writes only through the function. Of each traced tensor, still only
            the boxes that the function copies are fetched.
        whole: A reason for which all that the function uses must go whole through it.
    """
    if not isinstance(destinations, torch.nn.Module | Mapping):
        raise refusal("destinations", destinations, "give a module, or a dict of tensors")
    specs = _as_specs(tensors)
    targets = _distinct(_named_tensors(destinations))

    def finish(
        untraced: dict[str, str],
        writes: dict[str, list[Write]],
        unused: list[str],
        unfilled: list[str],
        boxes: dict[str, list[Box]],
        result: Any,
        indirect: Container[str] = (),
    ) -> Trace:
        given = {
            name: (shape, _buffers_for(name, shape, None if name in untraced else boxes.get(name)))
            for name, (shape, _) in specs.items()
            if name in untraced or name in indirect
        }
        layout = _layout_of(specs, targets, writes, {name: given[name][1] for name in given})
        written = {
            name: None if _covers(targets[name], own) else [write.place for write in own]
            for name, own in writes.items()
        }
        shapes = layout.buffers(0)
        return Trace(
            layout,
            untraced,
            unused,
            unfilled,
            boxes,
            result,
            load_weights,
            destinations,
            written,
            shapes,
            given,
        )

    try:
        recorder, result = _record(load_weights, specs, destinations, targets)
    except NeedsValues as stop:
        # Any later copy may depend on those values.
        return finish(dict.fromkeys(specs, str(stop)), {}, [], [], {}, None)
    for name, own in recorder.writes.items():
        if reason := _why_order_or_dtype_matters(targets[name], own, specs):
            recorder.make_opaque([Destination(name)], reason)
    opaque = recorder.opaque()
    writes = {n: own for n, own in recorder.writes.items() if Destination(n) not in opaque}
    used: dict[str, list[Box]] = {}
    for piece in (write.piece for own in writes.values() for write in own if write.piece):
        used.setdefault(piece.tensor, []).append(Box(piece.offset, piece.shape))
    boxes = {name: own for name, own in used.items() if not covers(specs[name][0], own)}
    untraced = {name: opaque[name] for name in specs if name in opaque}
    unused = [name for name in specs if name not in used and name not in untraced]
    unfilled = [
        name
        for name, tensor in targets.items()
        if name not in recorder.computed and not _covers(tensor, recorder.writes.get(name, []))
    ]

    if whole is None and direct and untraced and used:
        alone = {name: specs[name] for name in untraced}
        if not _loads_alike(load_weights, alone, destinations, targets, recorder, writes):
            whole = "the function loads the untraced tensors only together with the others"
    if whole is None and direct:
        return finish(untraced, writes, unused, unfilled, boxes, result)
    # What it passes over may be what makes it load the rest.
    needed = {name: spec for name, spec in specs.items() if name in used or name in untraced}
    if unused and not _loads_alike(load_weights, needed, destinations, targets, recorder, {}):
        needed = specs
    if whole is not None:
        untraced = {name: untraced.get(name, whole) for name in needed}
    return finish(untraced, {}, unused, unfilled, boxes, result, needed)


def _record(
    load_weights: LoadWeights,
    specs: Specs,
    destinations: Destinations,
    targets: dict[str, torch.Tensor],
) -> tuple[Recorder, Any]:
    recorder = Recorder(targets)

    def offer() -> Iterator[tuple[str, torch.Tensor]]:
        while lazies:
            recorder.loading = lazies[-1][0]
            yield lazies.pop()

    lazies = [(n, Lazy.named(recorder.census, n, *spec)) for n, spec in reversed(specs.items())]
    try:
        with _no_new_tensors(destinations), recorder.watching():
            result = load_weights(offer())
    except Exception as error:
        # A function may catch a stop, or raise another error for it.
        if recorder.stop is None and not recorder.census.has_escaped:
            vars(error).setdefault("__notes__", []).append(f"it took {recorder.loading!r} last")
            raise
    if recorder.stop is not None:
        raise recorder.stop
    if recorder.census.has_escaped:
        raise NeedsValues("the function uses a tensor on another thread")
    lazies.clear()
    if recorder.census.has_survivors():
        raise NeedsValues("the function keeps a tensor")
    return recorder, result


@contextlib.contextmanager
def _no_new_tensors(destinations: Destinations) -> Iterator[None]:
    """Undoes what a function assigns, as in `self.table = weight`, which no copy would repeat."""
    tables: list[Any] = [destinations] if isinstance(destinations, dict) else []
    if isinstance(destinations, torch.nn.Module):
        for module in destinations.modules():
            tables += vars(module), module._parameters, module._buffers
    before = [dict(table) for table in tables]
    assigned = []
    try:
        yield
    finally:
        for table, old in zip(tables, before, strict=True):
            for key in [k for k, v in table.items() if torch.is_tensor(v) and v is not old.get(k)]:
                assigned.append(key)
                del table[key]
            if assigned:
                table.update({key: value for key, value in old.items() if key not in table})
    if assigned:
        raise NeedsValues(f"the function assigns a tensor to {assigned[0]!r}")


def _loads_alike(
    load_weights: LoadWeights,
    specs: Specs,
    destinations: Destinations,
    targets: dict[str, torch.Tensor],
    first: Recorder,
    traced: dict[str, list[Write]],
) -> bool:
    """Whether with only these tensors, the function writes what it did beside `traced`."""
    try:
        second, _ = _record(load_weights, specs, destinations, targets)
    except Exception:
        return False
    expected = {name: own for name, own in first.writes.items() if name not in traced}
    return second.computed == first.computed and second.writes == expected


def _why_order_or_dtype_matters(
    target: torch.Tensor, writes: list[Write], specs: Specs
) -> str | None:
    pieces = [write.piece for write in writes if write.piece]
    if len({specs[piece.tensor][1] for piece in pieces}) > 1:
        return "the function fuses tensors of different dtypes"
    if len(writes) > 1:
        copied = Coverage(tuple(target.shape), (write.place for write in writes))
        for place, piece in dict.fromkeys(writes) if len(pieces) == len(writes) else writes:
            if copied.overlaps(place):
                return "the function overwrites what it has loaded"
            if piece is not None:
                copied.add(place)
    return None


def _covers(target: torch.Tensor, writes: list[Write]) -> bool:
    return covers(tuple(target.shape), [write.place for write in writes])


def _buffers_for(name: str, shape: tuple[int, ...], boxes: list[Box] | None) -> dict[str, Box]:
    if boxes is None:
        return {WHOLE + name: Box((0,) * len(shape), shape)}
    return {f"box {index}:{name}": box for index, box in enumerate(dict.fromkeys(boxes))}


def _layout_of(
    specs: Specs,
    targets: dict[str, torch.Tensor],
    writes: dict[str, list[Write]],
    given: dict[str, dict[str, Box]],
) -> Layout:
    buffers = {name: tuple(targets[name].shape) for name in writes}
    pieces = [w.piece for own in writes.values() for w in dict.fromkeys(own) if w.piece]
    for name, boxes in given.items():
        for buffer, box in boxes.items():
            buffers[buffer] = box.shape
            pieces.append(Piece(name, box.offset, box.shape, buffer=buffer))
    used = {piece.tensor for piece in pieces}
    return Layout.build({n: spec for n, spec in specs.items() if n in used}, [(buffers, pieces)])


def _as_specs(tensors: Tensors) -> Specs:
    try:
        listed = [(name, shape, dtype) for name, (shape, dtype) in tensors.items()]
    except (AttributeError, TypeError, ValueError):
        raise refusal("tensors", tensors, "give a dict of (shape, dtype) by name") from None
    return {
        name: (
            tuple(_arguments.integers("a shape", shape)),
            getattr(torch, _arguments.dtype(dtype).name),
        )
        for name, shape, dtype in listed
    }


def _named_tensors(destinations: Destinations) -> Mapping[str, torch.Tensor]:
    if not isinstance(destinations, torch.nn.Module):
        return destinations
    return {
        f"{prefix}.{name}" if prefix else name: tensor
        for prefix, module in destinations.named_modules()
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None
    }


def _distinct(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Tied tensors go by their first name."""
    first: dict[Any, tuple[str, torch.Tensor]] = {}
    for name, t in tensors.items():
        if not isinstance(t, torch.Tensor):
            raise refusal(f"the destination {name!r}", t, "give a torch.Tensor")
        if hasattr(t, "_local_tensor"):
            raise InvalidArgument(f"{name!r} is a DTensor; fetch with into=, which needs no trace")
        key = t.untyped_storage()._cdata, t.storage_offset(), t.shape, t.stride(), t.dtype
        first.setdefault(key, (name, t))
    return dict(first.values())


def _as_torch(buffers: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> torch.Tensor:
    buffer = buffers.get(name)
    if buffer is None or buffer.shape != shape:
        raise InvalidArgument(
            f"there is no buffer {name!r} of the shape {list(shape)}; fetch with the trace's layout"
        )
    return buffer if isinstance(buffer, torch.Tensor) else buffer.torch()
