"""Importing this makes "ferry" a backend of torch.distributed.

import tensorferry.torch

torch.distributed.init_process_group("ferry")

It also has `Publisher`, for trainers, and `trace`, which learns an engine's layout.
"""

import torch.distributed as dist

from tensorferry.torch.process_group import DEVICES, NAME, ProcessGroupFerry
from tensorferry.torch.publisher import Publisher
from tensorferry.torch.tracing import Trace, trace

__all__ = ["ProcessGroupFerry", "Publisher", "Trace", "register", "trace"]


def register() -> None:
    """Tells PyTorch of the backend. Importing this module has done so already."""
    dist.Backend.register_backend(NAME, ProcessGroupFerry, extended_api=True, devices=DEVICES)


register()
