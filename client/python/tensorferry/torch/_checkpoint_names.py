"""Says where a model's weights lie in its checkpoint, by tracing what `save_pretrained` does.

transformers 5 renames some weights when it loads them, and stacks the experts. Engines load the
checkpoint's form.
"""

import importlib
import math
import re
from collections.abc import Iterator
from typing import Any

import torch

from tensorferry import _strided
from tensorferry._piece import Piece
from tensorferry._strided import Axis, Box, Shape, Side
from tensorferry.errors import InvalidArgument
from tensorferry.layouts import Layout
from tensorferry.torch._lazy import Lazy, NeedsValues
from tensorferry.torch._local_weights import Block, LocalWeight
from tensorferry.torch._recorder import Recorder


def saved_weights(model: Any, weights: list[LocalWeight]) -> list[LocalWeight]:
    """Without those that a checkpoint leaves out, such as a head that is tied to the embedding."""
    twins = getattr(model, "all_tied_weights_keys", None) or {}
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    kept: dict[Any, LocalWeight] = {}
    for weight in sorted(weights, key=lambda weight: weight.name in twins):
        if weight.name not in unsaved:
            # Other models than transformers' have all their names in a state dict.
            kept.setdefault(weight.identity if _is_transformers(model) else weight.name, weight)
    return list(kept.values())


def float32_patterns(model: Any, weights: list[LocalWeight]) -> list[str]:
    """Of the weights that a cast must leave alone."""
    declared = [
        f"*{name}*"
        for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for name in sorted(getattr(model, attribute, None) or ())
    ]
    wide = [weight for weight in weights if weight.local.dtype == torch.float32]
    if 2 * _element_count(wide) >= _element_count(weights):
        return declared
    # Among narrower weights, these are in float32 on purpose.
    names = [weight.name for weight in wide if len(weight.shape) > 1]
    series = {re.sub(r"\.\d+\.", ".*.", name) for name in names}
    return declared + sorted(series)


def checkpoint_layout(model: Any, weights: list[LocalWeight], rank: int, size: int) -> Layout:
    """Its tensors are the checkpoint's, and this rank's buffers are the local weights."""
    by_name = {weight.name: weight for weight in weights}
    tensors = {}
    pieces: list[Piece] = []
    for name, lazy in _as_saved(model, weights).items():
        shape = tuple(lazy.shape)
        tensors[name] = shape, lazy.dtype
        for piece in _sources_of(name, lazy):
            weight = by_name[piece.tensor]
            for block in weight.blocks:
                pieces += _own_pieces(piece, shape, weight, block)
    used = {piece.buffer for piece in pieces}
    own = {w.name: tuple(w.local.shape) for w in weights if w.name in used}, pieces
    return Layout.build(tensors, [own if other == rank else ({}, []) for other in range(size)])


def _is_transformers(model: Any) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def _element_count(weights: list[LocalWeight]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def _as_saved(model: Any, weights: list[LocalWeight]) -> dict[str, Any]:
    recorder = Recorder({})
    lazies = {w.name: Lazy.named(recorder.census, w.name, w.shape, w.local.dtype) for w in weights}
    if not _is_transformers(model):
        return lazies
    try:
        loading = importlib.import_module("transformers.core_model_loading")
    except ModuleNotFoundError:
        raise InvalidArgument("Publisher needs transformers 5; upgrade transformers") from None
    try:
        with recorder.watching():
            return dict(loading.revert_weight_conversion(model, lazies))
    except NeedsValues as stop:
        raise _computed_error("some tensors") from stop


def _sources_of(name: str, lazy: Any) -> list[Piece]:
    """Pieces of the model's weights, whose buffer is the checkpoint's tensor."""
    if not isinstance(lazy, Lazy) or lazy.parts is None or lazy.is_rounded:
        raise _computed_error(repr(name))
    whole = torch.empty(lazy.shape, device="meta")
    try:
        return list(lazy.pieces_in(whole, Side(name, tuple(lazy.shape), 0)))
    except RuntimeError as error:
        raise _computed_error(repr(name)) from error


def _own_pieces(piece: Piece, shape: Shape, weight: LocalWeight, block: Block) -> Iterator[Piece]:
    """Turns the part of a piece that is in a block around: from the checkpoint to the block."""
    shared = block.box.intersect(Box(piece.offset, piece.shape))
    if shared is None:
        return

    def start(offset: Shape, strides: Shape) -> int:
        return _strided.flat_index(shared.offset, strides) - _strided.flat_index(offset, strides)

    strides = _strided.strides_in_buffer(piece, shape)
    origin = _strided.flat_index(piece.position, _strided.dense_strides(shape))
    local_start = block.start + start(block.box.offset, block.strides)
    yield from _strided.to_pieces(
        Side(piece.buffer, shape, origin + start(piece.offset, strides)),
        Side(weight.name, tuple(weight.local.shape), local_start),
        map(Axis, shared.shape, strides, block.strides),
    )


def _computed_error(what: str) -> InvalidArgument:
    return InvalidArgument(
        f"transformers computes {what} of this model's checkpoint, which shards cannot do; give "
        "publish the checkpoint's tensors as a stream, with tensors="
    )
