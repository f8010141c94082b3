"""State dicts on their way to the C++ client, each entry with its place in its global tensor."""

import sys
from collections.abc import Mapping
from typing import Any

from tensorferry import _arguments, _native, _operands
from tensorferry._dtensor import Places
from tensorferry.errors import InvalidArgument
from tensorferry.tensor import Shard


def convert(what: str, state: Mapping[str, Any], places: Places, written: bool) -> _native.State:
    if not isinstance(state, Mapping):
        raise _arguments.refusal(what, state, "give a dict of tensors by name")
    torch = sys.modules.get("torch")
    plain = () if torch is None else (torch.Tensor, torch.nn.Parameter)
    export: Any = torch and torch.utils.dlpack.to_dlpack
    converted = _native.State(len(state))
    # There may be 100,000 entries, so the usual ones take as few steps as they can.
    for name, value in state.items():
        place = None
        try:
            if (spec := getattr(value, "_spec", None)) is not None:  # A DTensor.
                if (place := places.find(spec)) is None:
                    continue
                value = value._local_tensor
            try:
                if type(value) in plain and not value.is_neg():
                    if converted.borrow(name, export(value), value.storage_offset(), place):
                        continue
            except (BufferError, RuntimeError, TypeError):
                pass
            value, place = _checked(value, place)
            operand = _operands.operand("it", value, written)
        except InvalidArgument as error:
            raise InvalidArgument(f"{what}[{name!r}]: {error}") from None
        converted.add(_arguments.text(f"a key of {what}", name), operand, place)
    return converted


def _checked(value: Any, place: _native.Placement | None) -> tuple[Any, _native.Placement | None]:
    if isinstance(value, Shard):
        shard = _native.Shard(
            _arguments.integers("global_shape", value.global_shape),
            _arguments.integers("offset", value.offset),
        )
        return value.local, _native.Placement(shard, None, {})
    shape = None if place is None else place.local_shape
    if shape is None or list(value.shape) == shape:
        return value, place
    if value.numel() == 0 and 0 in shape:  # PyTorch gives an empty shard any shape.
        return value.new_empty(shape), place
    raise InvalidArgument(
        f"its local part has the shape {list(value.shape)}, where its placements give {shape}; "
        "give a Shard, with its offset"
    )
