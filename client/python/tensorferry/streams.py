"""The CUDA stream with which ops on a GPU are ordered."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import Context, ContextVar, copy_context
from typing import SupportsIndex

from tensorferry import _arguments

_chosen: ContextVar[int | None] = ContextVar("stream", default=None)
# By GPU: the streams of the thread that has handed work to this one.
_inherited: ContextVar[list[int] | None] = ContextVar("streams", default=None)


@contextlib.contextmanager
def use_stream(handle: SupportsIndex) -> Iterator[None]:
    """Orders this thread's ops with a `cudaStream_t`, such as the `ptr` of a CuPy stream.

    Otherwise they follow PyTorch's current stream, or without PyTorch the default stream.
    """
    address = _arguments.integer("the stream", handle, bits=64)
    if address < 0:
        raise _arguments.refusal("the stream", handle, "give a cudaStream_t as an integer")
    token = _chosen.set(address)
    try:
        yield
    finally:
        _chosen.reset(token)


def current(gpu: int) -> int:
    if (chosen := _chosen.get()) is not None:
        return chosen
    if (inherited := _inherited.get()) is not None:
        return inherited[gpu]
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    return int(torch.cuda.current_stream(gpu).cuda_stream)


def context() -> Context:
    """In it, another thread's ops follow this thread's streams."""
    copy, torch = copy_context(), sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        copy.run(_inherited.set, [current(gpu) for gpu in range(torch.cuda.device_count())])
    return copy
