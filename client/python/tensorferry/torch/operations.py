"""torch.distributed's collectives, each as one call of a `Group`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from tensorferry.client import Client
from tensorferry.errors import Error, InvalidArgument
from tensorferry.task import Task
from tensorferry.torch import rendezvous
from tensorferry.torch.sparse import SparseSums
from tensorferry.torch.work import Method, ProfiledSpan, Step, Work, untraced

NAME = "ferry"
DEVICES = ["cpu", "cuda"]

Item = TypeVar("Item")
Options = Any  # One of PyTorch's classes, such as AllreduceOptions.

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


def _operation(title: str, inputs_at: int | None = 0) -> Callable[[Method], Method]:
    """Shows the call to the profiler, with the shapes of its argument at `inputs_at`."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(self: "Operations", *args: Any, **kwargs: Any) -> Work:
            if torch.autograd._profiler_enabled():
                inputs = () if inputs_at is None else args[inputs_at : inputs_at + 1]
                with ProfiledSpan(f"{NAME}:{title}", inputs) as span:
                    work = span.follow(method(self, *args, **kwargs))
            else:
                work = method(self, *args, **kwargs)
            if self._coalesced is not None:
                self._coalesced.append(work)
            return work

        return untraced(cast(Method, call))

    return decorate


class Operations:
    """One rank of a process group. The methods have the names and arguments of c10d's `Backend`."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._timeout = timeout
        self._coalesced: list[Work] | None = None
        self._collectives = 0
        self._last_collective: Step | None = None
        self._client: Client | None
        self._client, self._group, self.ferry_group_name = rendezvous.join(
            store, rank, size, timeout
        )
        self._sparse = SparseSums(self._client, self._group, self.ferry_group_name)

    # Collectives.

    @_operation("all_reduce")
    def allreduce(self, tensors: list[Tensor], opts: Options) -> Work:
        if self._only(tensors).is_sparse:
            return self._all_reduce_sparse(tensors, opts)
        return self._all_reduce(tensors, opts)

    @_operation("all_reduce")
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Options) -> Work:
        return self._all_reduce(tensors, opts)

    @_operation("sparse_all_reduce")
    def allreduce_sparse(self, tensors: list[Tensor], opts: Options) -> Work:
        return self._all_reduce_sparse(tensors, opts)

    @_operation("reduce")
    def reduce(self, tensors: list[Tensor], opts: Options) -> Work:
        op, scaled = self._reduction(opts, [self._only(tensors)])
        task = self._group.reduce(scaled[0], opts.rootRank, op, **self._manner(opts))
        return self._in_place([task], tensors, scaled if self._is_root(opts) else tensors)

    @_operation("reduce_scatter", inputs_at=1)
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options
    ) -> Work:
        op, scaled = self._reduction(opts, self._only(inputs))
        task = self._group.reduce_scatter(self._only(outputs), scaled, op, **self._manner(opts))
        return self._collective([task], outputs)

    @_operation("reduce_scatter_tensor", inputs_at=1)
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        return self._reduce_scatter([output], [input], opts)

    @_operation("reduce_scatter_tensor", inputs_at=1)
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options
    ) -> Work:
        return self._reduce_scatter(outputs, inputs, opts)

    @_operation("broadcast")
    def broadcast(self, tensors: list[Tensor], opts: Options) -> Work:
        task = self._group.broadcast(self._only(tensors), opts.rootRank, **self._manner(opts))
        return self._collective([task], tensors)

    @_operation("all_gather", inputs_at=1)
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work:
        parts = tuple(self._only(outputs))  # An empty list would be given new tensors.
        return self._collective(self._all_gather([parts], [self._only(inputs)], opts), parts)

    @_operation("all_gather", inputs_at=1)
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options
    ) -> Work:
        """`outputs` is by rank, and then by input."""
        tasks = self._all_gather(list(zip(*outputs, strict=False)), inputs, opts)
        return self._collective(tasks, [part for parts in outputs for part in parts])

    @_operation("all_gather", inputs_at=1)
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        return self._collective(self._all_gather([output], [input], opts), [output])

    @_operation("all_gather", inputs_at=1)
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Options
    ) -> Work:
        return self._collective(self._all_gather(outputs, inputs, opts), outputs)

    @_operation("gather", inputs_at=1)
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Options) -> Work:
        parts = tuple(self._only(outputs)) if self._is_root(opts) else ()
        task = self._group.gather(parts, self._only(inputs), opts.rootRank, **self._manner(opts))
        return self._collective([task], parts)

    @_operation("gather", inputs_at=1)
    def gather_single(self, output: Tensor, input: Tensor, opts: Options) -> Work:
        task = self._group.gather(output, input, opts.rootRank, **self._manner(opts))
        return self._collective([task], [output])

    @_operation("scatter", inputs_at=1)
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Options) -> Work:
        parts = self._only(inputs) if self._is_root(opts) else None
        task = self._group.scatter(self._only(outputs), parts, opts.rootRank, **self._manner(opts))
        return self._collective([task], outputs)

    @_operation("all_to_all", inputs_at=1)
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options) -> Work:
        task = self._group.all_to_all(outputs, inputs, **self._manner(opts))
        return self._collective([task], outputs)

    @_operation("all_to_all", inputs_at=1)
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Options,
    ) -> Work:
        manner = self._manner(opts)
        task = self._group.all_to_all(output, input, output_splits, input_splits, **manner)
        return self._collective([task], [output])

    @_operation("barrier", inputs_at=None)
    def barrier(self, opts: Options) -> Work:
        self._sparse.finish()  # They end beside the group's collectives, not in their order.
        return self._collective([self._group.barrier(**self._manner(opts))], [])

    @untraced
    def monitored_barrier(self, opts: Options, wait_all_ranks: bool = False) -> None:
        self._group.barrier(timeout=opts.timeout)  # Every timeout names the ranks that are late.

    # Sends and receives.

    @_operation("send")
    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> Work:
        return Work([self._group.send(x, dst, tag, **self._manner()) for x in tensors], [])

    @_operation("recv")
    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> Work:
        return Work([self._group.recv(x, src, tag, **self._manner()) for x in tensors], tensors)

    @_operation("recvAnySource")
    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return Work([self._group.recv(x, None, tag, **self._manner()) for x in tensors], tensors)

    # The rest of a backend.

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Work.merge(works)

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0, so there is nothing to agree on."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def shutdown(self) -> None:
        self._finish_collectives()  # Not the receives, which may never be met.
        self._sparse.finish()
        self.abort()

    def abort(self) -> None:
        self._group.close()
        self._sparse.close()
        self._client = self._last_collective = None

    def _all_reduce(self, tensors: list[Tensor], opts: Options) -> Work:
        op, scaled = self._reduction(opts, tensors)
        tasks = [self._group.all_reduce(x, op, **self._manner(opts)) for x in scaled]
        return self._in_place(tasks, tensors, scaled)

    def _all_reduce_sparse(self, tensors: list[Tensor], opts: Options) -> Work:
        x = self._only(tensors)
        with self._group._checking:
            if (name := _reduction_name(opts)) != "SUM":
                raise InvalidArgument(f"sparse tensors cannot be reduced by {name}; use SUM")
        manner = self._manner(opts)
        work = self._collective([self._sparse.start(x, manner["timeout"])], tensors)
        if manner["sync_op"]:
            work.wait()
        return work

    def _reduce_scatter(self, outputs: list[Tensor], inputs: list[Tensor], opts: Options) -> Work:
        op, scaled = self._reduction(opts, inputs)
        tasks = [
            self._group.reduce_scatter(out, x, op, **self._manner(opts))
            for out, x in self._pairs(outputs, scaled)
        ]
        return self._collective(tasks, outputs)

    def _all_gather(self, outputs: list[Any], inputs: list[Tensor], opts: Options) -> list[Step]:
        return [
            self._group.all_gather(out, x, **self._manner(opts))
            for out, x in self._pairs(outputs, inputs)
        ]

    def _manner(self, opts: Options = None) -> dict[str, Any]:
        timeout = getattr(opts, "timeout", timedelta(0))
        return {
            "sync_op": not getattr(opts, "asyncOp", True),
            "timeout": timeout if timeout > timedelta(0) else self._timeout,
        }

    def _is_root(self, opts: Options) -> bool:
        return bool(opts.rootRank == self._group.rank)

    def _collective(self, steps: Sequence[Step], outputs: Sequence[Tensor]) -> Work:
        self._collectives += 1
        if steps:
            self._last_collective = steps[-1]
        return Work(steps, outputs)

    def _finish_collectives(self) -> None:
        """A group's collectives end in order. Their errors are left for their own `wait`."""
        if (last := self._last_collective) is not None:
            with contextlib.suppress(Error):
                last.wait()

    def _in_place(
        self, tasks: Sequence[Task[Any]], outputs: list[Tensor], results: list[Tensor]
    ) -> Work:
        """Results in scaled copies are awaited and copied back now, for later calls to see."""
        for task, output, result in zip(tasks, outputs, results, strict=True):
            if result is not output:
                with contextlib.suppress(Error):  # The work reports it.
                    task.wait()
                    output.data.copy_(result)
        return self._collective(tasks, outputs)

    def _reduction(self, opts: Options, inputs: list[Tensor]) -> tuple[str, list[Tensor]]:
        """The reduction's name, and the inputs, or for PREMUL_SUM scaled copies of them."""
        with self._group._checking:
            name = _reduction_name(opts)
            if name == "PREMUL_SUM":
                if not all(x.is_floating_point() for x in inputs):
                    raise InvalidArgument("PREMUL_SUM needs floating tensors; scale, and use SUM")
                factor = float(opts.reduceOp.__getstate__()[1])
                self._finish_collectives()  # They may be writing to the inputs.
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


def _reduction_name(opts: Options) -> str:
    return str(opts.reduceOp.op.name)
