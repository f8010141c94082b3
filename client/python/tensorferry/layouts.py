"""How frameworks spread a model over ranks. docs/layouts.md defines the terms."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorferry import _arguments, _native
from tensorferry._arguments import DTypeLike


def layout(
    hf_config: str | os.PathLike[str] | Mapping[str, Any] | Any,
    preset: str,
    *,
    dtype: DTypeLike = None,
    nodes: Sequence[int] | None = None,
    layers: Sequence[int] | None = None,
    **degrees: int,
) -> Layout:
    """The layout that a framework gives a model, with its ranks numbered as that framework does.

    Args:
        hf_config: The path of a config.json or of its folder, the name of a model in the Hugging
            Face cache, a dict, or transformers' object.
        preset: "hf", "fsdp2" (dp, tp), "zero3" (dp), "megatron" (tp, pp, ep, dp, etp,
            vocab_multiple) or "vllm" (tp, pp, ep). It may have its degrees, as in "vllm:tp=2".
        dtype: Of the weights. Default: the config's, and FP8 where it says so. A layout has no
            scales.
        nodes: Each rank's node, for plans. Default: all on node 0.
        layers: How many each pipeline stage has. Default: the framework's own rule.
    """
    options = [f"{name}={_arguments.integer(name, degree)}" for name, degree in degrees.items()]
    if layers is not None:
        options.append("layers=" + "+".join(map(str, _arguments.integers("layers", layers))))
    text = _arguments.text("preset", preset)
    if options:
        text += ("," if ":" in text else ":") + ",".join(options)
    spec = _native.LayoutSpec.parse(_arguments.text("preset", text))
    chosen = None if dtype is None else _arguments.dtype(dtype)
    made = _native.Layout.make(*_config(hf_config), spec, chosen)
    if nodes is not None:
        ranks, numbers = made.ranks, _arguments.integers("nodes", nodes)
        if len(numbers) != len(ranks) or min(numbers) < 0:
            remedy = f"give a number from 0 for each of the {len(ranks)} ranks"
            raise _arguments.refusal("nodes", nodes, remedy)
        for rank, number in zip(ranks, numbers, strict=True):
            rank.node = _arguments.integer("a node", number)
    return Layout(made, str(spec))


@dataclass(frozen=True)
class Piece:
    """A box of a global tensor, which lies in a rank's buffer from `position` on."""

    tensor: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    transposed: bool
    """The box's last two axes are swapped."""
    flat: tuple[int, int] | None
    """Only this range of the box's elements, in row-major order."""
    buffer: str
    position: tuple[int, ...]


class Layout:
    """Which elements of a model's tensors each rank has, and where. It never changes."""

    def __init__(self, made: _native.Layout, spec: str) -> None:
        """Use `layout`."""
        self._layout, self._ranks, self._spec = made, made.ranks, spec

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self._ranks)

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The shape of each global tensor. These are the parameters of transformers' model."""
        return _shapes(self._layout.tensors)

    def buffers(self, rank: int) -> dict[str, tuple[int, ...]]:
        """The shape of each of a rank's own tensors, by the framework's name for it."""
        return _shapes(self._rank(rank).buffers)

    def pieces(self, rank: int) -> list[Piece]:
        """What a rank's buffers hold. The rest of them is padding."""
        tensors, buffers = list(self.tensors), list(self.buffers(rank))
        return [
            Piece(
                tensors[piece.tensor],
                tuple(piece.box.offset),
                tuple(piece.box.shape),
                piece.transposed,
                piece.flat,
                buffers[piece.buffer],
                tuple(piece.position),
            )
            for piece in self._rank(rank).pieces
        ]

    def __repr__(self) -> str:
        return f"<tensorferry.Layout {self._spec}>"

    def _rank(self, rank: int) -> _native.RankLayout:
        if not 0 <= _arguments.integer("rank", rank) < self.size:
            raise _arguments.refusal("rank", rank, f"give 0 to {self.size - 1}")
        return self._ranks[rank]


def _shapes(specs: list[_native.TensorSpec]) -> dict[str, tuple[int, ...]]:
    return {spec.name: tuple(spec.shape) for spec in specs}


def _config(value: Any) -> tuple[bytes, bool]:
    """The path or the JSON, and whether it is the path."""
    if isinstance(value, str | os.PathLike) and b"\0" not in os.fsencode(value):
        return os.fsencode(value), True
    contents = value.to_dict() if hasattr(value, "to_dict") else value
    if not isinstance(contents, Mapping):
        raise _arguments.refusal("hf_config", value, "give the path of a config.json, or a dict")
    return json.dumps(dict(contents), default=_plain, skipkeys=True).encode(), False


def _plain(value: Any) -> Any:
    """For NumPy's numbers, and PyTorch's dtypes."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
