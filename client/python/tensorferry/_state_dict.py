"""State dicts on their way to the C++ client, each entry with its place in its global tensor."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tensorferry import _arguments, _native, _operands
from tensorferry._dtensor import Places
from tensorferry.errors import InvalidArgument
from tensorferry.tensor import Shard


class BoundState(dict[str, Any]):
    """A state dict that is converted once, to be published many times.

    It keeps no tensor alive, so its owner must see that each is still where it was.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        super().__init__()
        self.converted = convert("state_dict", state, Places(), written=False)
        self.converted.release_borrowed()


class Shards(list[Shard]):
    """As a state dict's value: all of a rank's parts of one global tensor."""


def convert(what: str, state: Mapping[str, Any], places: Places, written: bool) -> _native.State:
    if isinstance(state, BoundState):
        return state.converted
    if not isinstance(state, Mapping):
        raise _arguments.refusal(what, state, "give a dict of tensors by name")
    torch = sys.modules.get("torch")
    plain = () if torch is None else (torch.Tensor, torch.nn.Parameter)
    export: Any = torch and torch.utils.dlpack.to_dlpack
    converted = _native.State(len(state))
    # There may be 100,000 entries, so the usual ones take as few steps as they can.
    for name, value in state.items():
        if isinstance(name, str) and "_extra_state" in name and _is_extra_state(name):
            continue
        place = None
        try:
            if (spec := getattr(value, "_spec", None)) is not None:  # A DTensor.
                if (place := places.find(spec, value._local_tensor)) is not None:
                    value = value._local_tensor
                elif spec.shape:  # This rank is not in its mesh.
                    value = _empty_shard(spec.shape, value.dtype)
                else:
                    continue
            try:
                if type(value) in plain and not value.is_neg():
                    if converted.borrow(name, value, export(value), value.storage_offset(), place):
                        continue
            except (BufferError, RuntimeError, TypeError):
                pass
            parts = [_checked(part, place) for part in _local_parts(value)]
            operands = [(_operands.operand("it", part, written), at) for part, at in parts]
        except InvalidArgument as error:
            raise InvalidArgument(f"{what}[{name!r}]: {error}") from None
        for operand, at in operands:
            converted.add(_arguments.text(f"a key of {what}", name), operand, at)
    return converted


def _is_extra_state(name: str) -> bool:
    """What a module's get_extra_state returns may be anything, and is no weight."""
    return name.rpartition(".")[2].startswith("_extra_state")


def _empty_shard(global_shape: Sequence[int], dtype: Any) -> Shard:
    nothing = [0] * len(global_shape)
    return Shard(
        sys.modules["torch"].empty(nothing, dtype=dtype, device="cpu"), global_shape, nothing
    )


def _local_parts(value: Any) -> list[Any]:
    """The value's local shards. A ShardedTensor, as in FSDP1, may have any number."""
    if isinstance(value, Shards):
        return value
    module = sys.modules.get("torch.distributed._shard.sharded_tensor.api")
    if module is None or not isinstance(value, module.ShardedTensorBase):
        return [value]
    whole = value.metadata()
    parts = []
    for shard in value.local_shards():
        if type(shard.tensor) is type(value) or hasattr(shard.tensor, "_spec"):
            raise InvalidArgument("its shards are sharded again; give a DTensor, or a Shard")
        parts.append(Shard(shard.tensor, whole.size, shard.metadata.shard_offsets))
    return parts or [_empty_shard(whole.size, whole.tensor_properties.dtype)]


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
