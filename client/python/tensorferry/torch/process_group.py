"""The backend before PyTorch 2.16, whose c10d `Backend` Python cannot subclass."""

import functools
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from tensorferry.torch.operations import DEVICES, NAME, Operations
from tensorferry.torch.work import untraced


def _forward(operation: str, short_form: str = "", defaults: Any = None) -> Callable[..., Any]:
    """A method that calls `operation`, with `defaults()` if the caller gives no options.

    PyTorch's own method `short_form` fills in a call such as `group.broadcast(tensor, 0)`, and
    calls this again.
    """

    def call(group: "ProcessGroup", *args: Any, **kwargs: Any) -> Any:
        group._warn_of_other_backends()
        if list(kwargs) == ["opts"]:
            args = (*args, kwargs.pop("opts"))
        if not (args and hasattr(args[-1], "timeout")):
            if short_form:
                return getattr(dist.ProcessGroup, short_form)(group, *args, **kwargs)
            if defaults is not None:
                args = (*args, defaults())
        return getattr(group._operations, operation)(*args, **kwargs)

    return untraced(call)


class ProcessGroup(dist.ProcessGroup):
    """It stands in for the whole group, so its calls do not pass c10d's dispatcher."""

    supports_coalescing = False
    supports_splitting = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        try:
            super().__init__(store, rank, size)
        except TypeError:  # Older releases let no subclass have a store.
            super().__init__(rank, size)
        _keep_works_of_join()
        self._name = self._description = ""
        self._is_checked = False
        self._placeholder = _register_placeholder(self)
        self._operations: Operations = Operations(store, rank, size, timeout)
        self.ferry_group_name = self._operations.ferry_group_name

    allgather = _forward("allgather", "allgather")
    allreduce = _forward("allreduce", "allreduce")
    alltoall = _forward("alltoall", "alltoall")
    alltoall_base = all_to_all_single = _forward("all_to_all_single", "alltoall_base")
    barrier = _forward("barrier", "barrier")
    broadcast = _forward("broadcast", "broadcast")
    gather = _forward("gather", "gather")
    reduce = _forward("reduce", "reduce")
    reduce_scatter = _forward("reduce_scatter", "reduce_scatter")
    scatter = _forward("scatter", "scatter")

    allgather_coalesced = _forward("allgather_coalesced", defaults=c10d.AllgatherOptions)
    allreduce_coalesced = _forward("allreduce_coalesced", defaults=c10d.AllreduceCoalescedOptions)
    gather_single = _forward("gather_single")
    _allgather_base = all_gather_single = _forward(
        "all_gather_single", defaults=c10d.AllgatherOptions
    )
    allgather_into_tensor_coalesced = all_gather_single_coalesced = _forward(
        "all_gather_single_coalesced", defaults=c10d.AllgatherOptions
    )
    _reduce_scatter_base = reduce_scatter_single = _forward(
        "reduce_scatter_single", defaults=c10d.ReduceScatterOptions
    )
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced = _forward(
        "reduce_scatter_single_coalesced", defaults=c10d.ReduceScatterOptions
    )

    send = _forward("send")
    recv = _forward("recv")
    recv_anysource = recvAnysource = _forward("recv_anysource")

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        options = c10d.BarrierOptions()
        options.timeout = timeout
        self._operations.monitored_barrier(options)

    def _get_backend(self, device: torch.device) -> dist.ProcessGroup:
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        self._operations.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        return self._operations.end_coalescing()

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def set_timeout(self, timeout: timedelta) -> None:
        self._operations.set_timeout(timeout)

    def shutdown(self) -> None:
        self._operations.shutdown()

    def abort(self) -> None:
        self._operations.abort()

    def _warn_of_other_backends(self) -> None:
        """PyTorch records a group's backends only after it has made the group."""
        if self._is_checked:
            return
        self._is_checked = True
        config = dist.distributed_c10d._world.pg_backend_config.get(self, NAME)
        if any(not entry.endswith(NAME) for entry in config.split(",")):
            warnings.warn(
                f"PyTorch {torch.__version__} sends all devices of {config!r} through {NAME}; use "
                "PyTorch 2.16, or make a group for each backend",
                stacklevel=2,
            )


@functools.cache
def _keep_works_of_join() -> None:
    """DDP's `join` gives its reducer a work and drops it, so C++ would wait for half an object."""
    kept: weakref.WeakKeyDictionary[Any, dist.Work] = weakref.WeakKeyDictionary()
    give = c10d.Reducer._set_forward_pass_work_handle

    def keep_and_give(reducer: Any, work: dist.Work, use_static_world_size: bool) -> None:
        kept[reducer] = work
        give(reducer, work, use_static_world_size)

    c10d.Reducer._set_forward_pass_work_handle = keep_and_give


class _Placeholder(c10d.Backend):
    """PyTorch asks a group's backend for its name and its devices. This one can run nothing."""

    def getBackendName(self) -> str:
        return NAME


def _register_placeholder(group: dist.ProcessGroup) -> _Placeholder | None:
    """The caller must keep the result, because PyTorch keeps only its C++ half."""
    try:
        placeholder = _Placeholder(group.rank(), group.size())
    except TypeError:  # The releases that cannot make one do not need one.
        placeholder = None
    custom = dist.ProcessGroup.BackendType.CUSTOM
    group._set_default_backend(custom)
    for device in DEVICES:
        group._register_backend(torch.device(device), custom, placeholder)
    return placeholder
