"""torch.distributed's collectives, each as one call of a `Group`."""

import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tensorferry.client import Client
from tensorferry.errors import Error, InvalidArgument
from tensorferry.task import Task
from tensorferry.torch import rendezvous
from tensorferry.torch.entry import untraced, with_shorthands
from tensorferry.torch.work import Backlog, Work

NAME = "ferry"
DEVICES = ["cpu", "cuda"]

Item = TypeVar("Item")
Options = Any  # One of PyTorch's classes, such as AllreduceOptions. None stands for the defaults.

_REDUCTIONS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "band",
    "BOR": "bor",
    "BXOR": "bxor",
}


class ProcessGroupFerry(dist.ProcessGroup):
    """Made by `init_process_group("ferry")` and `new_group`. PyTorch fixes the methods' names."""

    def __init__(self, options: Any, backend_options: object = None) -> None:
        rank, size = options.group_rank, options.group_size
        try:
            super().__init__(options.store, rank, size)
        except TypeError:  # Older releases let no subclass have a store.
            super().__init__(rank, size)
        self._timeout: timedelta = options.timeout
        self._name: str = options.group_id
        self._description = ""
        self._coalesced: list[Work] | None = None
        self._collectives, self._messages = Backlog(), Backlog()
        self._placeholder = _register_placeholder(self)
        self._client: Client | None
        self._client, self._group, self.ferry_group_name = rendezvous.join(
            options.store, rank, size, self._timeout
        )

    # Collectives.

    @with_shorthands
    def allreduce(self, tensors: list[Tensor], opts: Options) -> Work:
        return self.allreduce_coalesced([self._only(tensors)], opts)

    @untraced
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Options = None) -> Work:
        op, scaled = self._reduction(opts, tensors)
        tasks = [self._group.all_reduce(x, op, **self._manner(opts)) for x in scaled]
        return self._work_in_place(tasks, tensors, scaled)

    @with_shorthands
    def reduce(self, tensors: list[Tensor], opts: Options) -> Work:
        op, scaled = self._reduction(opts, [self._only(tensors)])
        is_root = opts.rootRank == self.rank()
        task = self._group.reduce(scaled[0], opts.rootRank, op, **self._manner(opts))
        return self._work_in_place([task], tensors, scaled if is_root else tensors)

    @with_shorthands
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options
    ) -> Work:
        op, scaled = self._reduction(opts, self._only(inputs))
        task = self._group.reduce_scatter(self._only(outputs), scaled, op, **self._manner(opts))
        return self._work([task], outputs)

    @untraced
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @untraced
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = None
    ) -> Work:
        op, scaled = self._reduction(opts, inputs)
        tasks = [
            self._group.reduce_scatter(out, x, op, **self._manner(opts))
            for out, x in self._pairs(outputs, scaled)
        ]
        return self._work(tasks, outputs)

    @with_shorthands
    def broadcast(self, tensors: list[Tensor], opts: Options) -> Work:
        task = self._group.broadcast(self._only(tensors), opts.rootRank, **self._manner(opts))
        return self._work([task], tensors)

    @with_shorthands
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work:
        parts = tuple(self._only(outputs))  # An empty list would be given new tensors.
        task = self._group.all_gather(parts, self._only(inputs), **self._manner(opts))
        return self._work([task], parts)

    @untraced
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options = None
    ) -> Work:
        """`outputs` is by rank, and then by input."""
        tasks = [
            self._group.all_gather(parts, x, **self._manner(opts))
            for parts, x in self._pairs(list(zip(*outputs, strict=False)), inputs)
        ]
        return self._work(tasks, [part for parts in outputs for part in parts])

    @untraced
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @untraced
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options = None
    ) -> Work:
        tasks = [
            self._group.all_gather(out, x, **self._manner(opts))
            for out, x in self._pairs(outputs, inputs)
        ]
        return self._work(tasks, outputs)

    @with_shorthands
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work:
        parts = tuple(self._only(outputs)) if opts.rootRank == self.rank() else ()
        task = self._group.gather(parts, self._only(inputs), opts.rootRank, **self._manner(opts))
        return self._work([task], parts)

    @untraced
    def gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        task = self._group.gather(output, input, opts.rootRank, **self._manner(opts))
        return self._work([task], [output])

    @with_shorthands
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options) -> Work:
        parts = self._only(inputs) if opts.rootRank == self.rank() else None
        task = self._group.scatter(self._only(outputs), parts, opts.rootRank, **self._manner(opts))
        return self._work([task], outputs)

    @with_shorthands
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options) -> Work:
        return self._work([self._group.all_to_all(outputs, inputs, **self._manner(opts))], outputs)

    @with_shorthands
    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Options,
    ) -> Work:
        manner = self._manner(opts)
        task = self._group.all_to_all(output, input, output_splits, input_splits, **manner)
        return self._work([task], [output])

    @with_shorthands
    def barrier(self, opts: Options) -> Work:
        return self._work([self._group.barrier(**self._manner(opts))])

    @untraced
    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self._group.barrier(timeout=timeout)  # Every timeout names the ranks that are late.

    # Sends and receives.

    @untraced
    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> Work:
        tasks = [self._group.send(x, dst, tag, **self._manner()) for x in tensors]
        return self._work(tasks, backlog=self._messages)

    @untraced
    def recv(self, tensors: list[Tensor], src: int | None, tag: int = 0) -> Work:
        tasks = [self._group.recv(x, src, tag, **self._manner()) for x in tensors]
        return self._work(tasks, tensors, backlog=self._messages)

    @untraced
    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    # Names by which other releases, or PyTorch's C++, call the above.

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    all_to_all_single = alltoall_base
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    recvAnysource = recv_anysource
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # The rest of a process group. PyTorch's own versions need a backend that is written in C++.

    supports_coalescing = False
    supports_splitting = False

    def _get_backend(self, device: torch.device) -> dist.ProcessGroup:
        return self

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Work.merge(self._messages, works)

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
        self._timeout = timeout

    def shutdown(self) -> None:
        self._collectives.finish()  # Not the receives, which may never be met.
        self.abort()

    def abort(self) -> None:
        self._group.close()
        self._collectives.clear()
        self._messages.clear()
        self._client = None

    def _manner(self, opts: Options = None) -> dict[str, Any]:
        timeout = getattr(opts, "timeout", timedelta(0))
        return {
            "sync_op": not getattr(opts, "asyncOp", True),
            "timeout": timeout if timeout > timedelta(0) else self._timeout,
        }

    def _work(
        self,
        tasks: Sequence[Task[Any]],
        outputs: Sequence[Tensor] = (),
        backlog: Backlog | None = None,
    ) -> Work:
        work = Work(backlog or self._collectives, tasks, outputs)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _work_in_place(
        self, tasks: Sequence[Task[Any]], outputs: list[Tensor], results: list[Tensor]
    ) -> Work:
        """Results in scaled copies are awaited and copied back now, for later calls to see."""
        for task, output, result in zip(tasks, outputs, results, strict=True):
            if result is not output:
                with contextlib.suppress(Error):  # The work reports it.
                    task.wait()
                    output.data.copy_(result)
        return self._work(tasks, outputs)

    def _reduction(self, opts: Options, inputs: list[Tensor]) -> tuple[str, list[Tensor]]:
        """The reduction's name, and the inputs, or for PREMUL_SUM scaled copies of them."""
        with self._group._checking:
            op = getattr(opts, "reduceOp", dist.ReduceOp.SUM)
            name = getattr(op, "op", op).name
            if name == "PREMUL_SUM":
                if not all(x.is_floating_point() for x in inputs):
                    raise InvalidArgument("PREMUL_SUM needs floating tensors; scale, and use SUM")
                factor = float(op.__getstate__()[1])
                self._collectives.finish()  # They may be writing to the inputs.
                inputs = [x.detach() * factor for x in inputs]
            return _REDUCTIONS[name], inputs

    def _only(self, items: Sequence[Item]) -> Item:
        with self._group._checking:
            if len(items) != 1:
                raise InvalidArgument(f"the call has {len(items)} tensors a rank; give one")
            return items[0]

    def _pairs(self, outputs: list[Item], inputs: list[Tensor]) -> list[tuple[Item, Tensor]]:
        with self._group._checking:
            if len(outputs) != len(inputs):
                raise InvalidArgument(
                    f"there are {len(outputs)} outputs for {len(inputs)} inputs; give one for each"
                )
            return list(zip(outputs, inputs, strict=True))


class _Placeholder(torch._C._distributed_c10d.Backend):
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
