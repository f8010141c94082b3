"""Importing this makes "ferry" a backend of torch.distributed.

import tensorferry.torch

torch.distributed.init_process_group("ferry")
"""

import torch.distributed as dist

from tensorferry.torch.process_group import DEVICES, NAME, ProcessGroupFerry

__all__ = ["ProcessGroupFerry", "register"]


def register() -> None:
    """Tells PyTorch of the backend. Importing this module has done so already."""
    dist.Backend.register_backend(NAME, ProcessGroupFerry, extended_api=True, devices=DEVICES)


register()
