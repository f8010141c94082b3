"""How frameworks spread a model over ranks. docs/layouts.md defines the terms."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorferry import _arguments, _layout_builder, _native
from tensorferry._arguments import DTypeLike, PathLike
from tensorferry._piece import Piece
from tensorferry.errors import InvalidArgument

__all__ = ["Layout", "Piece", "layout"]

_QUANTIZATION = "quantization_config"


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
    config, is_path = _config(hf_config)
    made = _native.Layout.make(config, is_path, spec, chosen)
    if nodes is not None:
        ranks, numbers = made.ranks, _arguments.integers("nodes", nodes)
        if len(numbers) != len(ranks) or min(numbers) < 0:
            remedy = f"give a number from 0 for each of the {len(ranks)} ranks"
            raise _arguments.refusal("nodes", nodes, remedy)
        for rank, number in zip(ranks, numbers, strict=True):
            rank.node = _arguments.integer("a node", number)
    if not any(tensor.dtype.name.startswith("float8") for tensor in made.tensors):
        return Layout(made, str(spec))
    given = json.loads(_native.Layout.config_text(config) if is_path else config)
    nested = given.get("text_config") or {}
    return Layout(made, str(spec), given.get(_QUANTIZATION) or nested.get(_QUANTIZATION))


class Layout:
    """Which elements of a model's tensors each rank has, and where. It never changes."""

    def __init__(self, made: _native.Layout, spec: str, quantization: Any = None) -> None:
        """Use `layout`, `Layout.build`, `Layout.join` or `Layout.load`."""
        self._layout, self._ranks, self._spec = made, made.ranks, spec
        self._quantization = quantization

    @staticmethod
    def build(tensors: _layout_builder.Tensors, ranks: Iterable[_layout_builder.Rank]) -> Layout:
        """A layout of any model, from its pieces.

        Args:
            tensors: The shape and the dtype of each global tensor, as `Client.describe` gives them.
            ranks: For each, the shapes of its buffers by name, and its pieces. A piece with steps
                or strides becomes as many plain ones as it takes.
        """
        return Layout(_layout_builder.build(tensors, ranks), "from pieces")

    @staticmethod
    def join(layouts: Iterable[Layout]) -> Layout:
        """One layout with the ranks of all these, in order."""
        tensors: dict[str, tuple[tuple[int, ...], str]] = {}
        ranks = []
        for one in layouts:
            if not isinstance(one, Layout):
                raise _arguments.refusal("a layout", one, "give a tensorferry.Layout")
            for spec in one._layout.tensors:
                own = tuple(spec.shape), spec.dtype.name
                if (first := tensors.setdefault(spec.name, own)) != own:
                    raise InvalidArgument(
                        f"{spec.name!r} is both {first} and {own}; join layouts of one model"
                    )
            ranks += [(one.buffers(rank), one.pieces(rank)) for rank in range(one.size)]
        return Layout.build(tensors, ranks)

    @staticmethod
    def load(path: PathLike) -> Layout:
        """Reads what `save` has written."""
        return Layout(_native.Layout.read(_arguments.path("path", path)), os.fsdecode(path))

    def save(self, path: PathLike) -> None:
        """Writes it as JSON, whole or not at all. The CLI takes a path that ends in .json."""
        target = Path(os.fsdecode(_arguments.path("path", path)))
        with tempfile.TemporaryDirectory(prefix=".layout-", dir=target.parent) as folder:
            partial = Path(folder, "partial")
            partial.write_text(self._layout.to_json() + "\n", encoding="utf-8")
            partial.replace(target)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self._ranks)

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The shape of each global tensor. A preset's are the parameters of transformers' model."""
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

    def _check_allows(self, quantize: str) -> None:
        """Checks that any `quantization_config` describes what `quantize` makes."""
        config = self._quantization or {}
        made = {
            "weight_block_size": [128, 128] if quantize == "fp8_block" else None,
            "activation_scheme": config.get("activation_scheme") and "dynamic",
            "scale_fmt": config.get("scale_fmt") and "float",
        }
        for key, value in made.items():
            if config and config.get(key) != value:
                raise InvalidArgument(
                    f"the layout's quantization_config has the {key} {config.get(key)!r}, and "
                    f"{quantize!r} gives {value!r}; fetch without quantize, or change the config"
                )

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
