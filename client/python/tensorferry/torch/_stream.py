"""Keeps one rank's share of tensors that come one at a time."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tensorferry._arguments import refusal
from tensorferry.errors import InvalidArgument
from tensorferry.tensor import Shard

Stream = Iterable[tuple[str, Any]] | Mapping[str, Any]


class StreamShare:
    """Each tensor is copied as it comes, since its producer may free or reuse the memory."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._buffers: dict[str, torch.Tensor] = {}

    @torch.no_grad()
    def collect(self, stream: Stream) -> dict[str, Any]:
        """All ranks must see the same whole tensors. The result is valid until the next call."""
        earlier, self._buffers = self._buffers, {}
        state: dict[str, Any] = {}
        for entry in stream.items() if isinstance(stream, Mapping) else stream:
            if not isinstance(entry, tuple | list) or len(entry) != 2:
                raise refusal("an entry of the stream", type(entry), "give (name, tensor) pairs")
            name, value = entry
            if name in state:
                raise InvalidArgument(f"the stream has {name!r} twice; give each tensor once")
            if hasattr(value, "_local_tensor"):
                state[name] = value.clone()
                continue
            shard = self._share_of(name, value)
            local: Any = shard.local
            buffer = earlier.pop(name, None)
            if buffer is None or (buffer.shape, buffer.dtype) != (local.shape, local.dtype):
                buffer = torch.empty(local.shape, dtype=local.dtype, device="cpu")
            self._buffers[name] = buffer.copy_(local)
            state[name] = Shard(buffer, shard.global_shape, shard.offset)
        return state

    def _share_of(self, name: str, value: Any) -> Shard:
        if not isinstance(value.local if isinstance(value, Shard) else value, torch.Tensor):
            raise refusal(f"the stream's {name!r}", value, "give a tensor, a DTensor or a Shard")
        if isinstance(value, Shard):
            return value
        offset = [0] * value.dim()
        if not offset or len(value) < self._size:
            return Shard(value, value.shape, offset)
        offset[0], end = (len(value) * r // self._size for r in (self._rank, self._rank + 1))
        return Shard(value[offset[0] : end], value.shape, offset)
