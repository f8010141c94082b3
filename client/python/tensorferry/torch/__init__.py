"""Importing this makes "ferry" a backend of torch.distributed.

import tensorferry.torch

torch.distributed.init_process_group("ferry")

It also has `Publisher`, for trainers; `CheckpointWriter` and `CheckpointReader`, for
torch.distributed.checkpoint; and `trace`, which learns an engine's layout.
"""

import importlib
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from tensorferry.torch import backend, process_group
from tensorferry.torch.operations import DEVICES, NAME
from tensorferry.torch.publisher import Publisher
from tensorferry.torch.tracing import Trace, trace

if TYPE_CHECKING:
    from tensorferry.torch.checkpoint import CheckpointReader, CheckpointWriter

__all__ = [
    "CheckpointReader",
    "CheckpointWriter",
    "Publisher",
    "Trace",
    "register",
    "trace",
]


def __getattr__(name: str) -> Any:
    """torch.distributed.checkpoint takes long to import, so only its users wait for it."""
    if name not in ("CheckpointReader", "CheckpointWriter"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("tensorferry.torch.checkpoint"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def register() -> None:
    """Tells PyTorch of the backend. Importing this module has done so already."""
    make = backend.Backend if torch.__version__ >= "2.16" else process_group.ProcessGroup
    dist.Backend.register_backend(NAME, make, devices=DEVICES)


register()
