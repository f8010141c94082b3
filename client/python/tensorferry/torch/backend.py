"""The backend, as c10d's dispatcher calls it."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend as C10dBackend

from tensorferry.torch.operations import NAME, Operations


class Backend(Operations, C10dBackend):
    """Made by `init_process_group("ferry")`, `new_group` and `split_group`."""

    supports_coalescing = False
    supports_splitting = True

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        C10dBackend.__init__(self, rank, size)
        Operations.__init__(self, store, rank, size, timeout)

    @property
    def options(self) -> Any:
        return C10dBackend.Options(NAME, self._timeout)

    def split(self, store: dist.Store, ranks: list[int], options: Any) -> "Backend | None":
        if self.rank() not in ranks:
            return None
        return Backend(store, ranks.index(self.rank()), len(ranks), options._timeout)

    def eager_connect_single_device(self, device: torch.device) -> None:
        """The daemon makes a communicator for the first collective that needs one."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A new group needs nothing from the ranks outside it."""
