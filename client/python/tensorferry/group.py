"""Collectives, sends and receives."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, Literal, TypeGuard, overload

import numpy as np

from tensorferry import _arguments, _native, _operands
from tensorferry._arguments import Seconds, integer
from tensorferry._operands import PartsLike, operand, parts
from tensorferry.errors import Error
from tensorferry.task import Task
from tensorferry.tensor import Tensor, TensorLike

_DEFAULT_OPTIONS = _native.Options(sync_op=True, use_calc_stream=False, timeout=None)
_UNUSED_OPERAND = _native.Array.of(np.empty(0))
_UNUSED_PARTS = _native.Parts([])


class Group:
    """One rank slot of a group. Any thread may use it.

    All ranks must make the same collective calls in the same order. If they do not, or if one
    rank's call is refused, all get an error, no output changes, and the group stays usable. A
    timeout, Ctrl-C in a blocking call, or a lost rank ends the group, until `recover` or `shrink`.

    Where an argument has a part for each rank, it is a list, or one tensor with the parts back to
    back. Every call also takes:

        sync_op: Whether to wait for the task before returning it.
        use_calc_stream: Run in order with the client's other ops, and not beside them.
        timeout: Default: the group's.
    """

    def __init__(self, slot: _native.Group, is_local: bool) -> None:
        """Use `Client.group`."""
        self._slot = slot
        self._is_local = is_local
        self._checking = _Checking(slot.barrier)

    @property
    def rank(self) -> int:
        """This process's rank in the group, from 0."""
        return self._slot.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._slot.size

    @property
    def former_ranks(self) -> list[int]:
        """By rank: the rank that it had before the `shrink` that made this group, if one did."""
        return self._slot.former_ranks

    def all_gather(
        self,
        out: PartsLike,
        x: TensorLike,
        sync_op: bool = True,
        use_calc_stream: bool = False,
        timeout: Seconds | None = None,
    ) -> Task[None]:
        """Gives every rank each rank's `x`. An empty list is given new tensors.

        If the tensors in a list differ in shape, so may the ranks' inputs.
        """
        with self._checking:
            source, options = operand("x", x), _options(sync_op, use_calc_stream, timeout)
            made, outputs = self._gather_outputs(out, x)
        if outputs is None:
            task, handles = self._slot.all_gather_new(source, options)
            made = [Tensor(handle, self._is_local) for handle in handles]
        else:
            task = self._slot.all_gather(outputs, source, options)
        if _is_empty_list(out):
            out.extend(made)
        return Task(task, NoneType)

    @overload
    def all_gather_shared(
        self,
        x: TensorLike,
        sync_op: Literal[True] = True,
        use_calc_stream: bool = False,
        timeout: Seconds | None = None,
    ) -> Any: ...
    @overload
    def all_gather_shared(
        self,
        x: TensorLike,
        sync_op: Literal[False],
        use_calc_stream: bool = False,
        timeout: Seconds | None = None,
    ) -> Task[Any]: ...

    def all_gather_shared(
        self,
        x: TensorLike,
        sync_op: bool = True,
        use_calc_stream: bool = False,
        timeout: Seconds | None = None,
    ) -> Any:
        """Returns the ranks' inputs stacked, in memory that all ranks on a node share.

        The result is read-only. A write through PyTorch changes only that one view. Without
        `sync_op` this returns a task, whose `wait` gives the result.
        """
        with self._checking:
            source, options = operand("x", x), _options(sync_op, use_calc_stream, timeout)
        task, handle = self._slot.all_gather_shared(source, options)
        result = functools.partial(_operands.of_kind, x, Tensor(handle, self._is_local))
        return result() if sync_op else Task(task, functools.cache(result))

    def all_reduce(
        self,
        x: TensorLike,
        op: str = "sum",
        sync_op: bool = True,
        use_calc_stream: bool = False,
        timeout: Seconds | None = None,
    ) -> Task[None]:
        """Combines the ranks' `x` in place. All get the same bits.

        `op` is "sum", "avg", "prod", "min", "max", "band", "bor" or "bxor".
        """
        with self._checking:
            tensor, reduction = operand("x", x, written=True), _arguments.reduction(op)
            options = _options(sync_op, use_calc_stream, timeout)
        return Task(self._slot.all_reduce(tensor, reduction, options), NoneType)

    def reduce(
        self,
        x: TensorLike,
        root: int = 0,
        op: str = "sum",
        sync_op: bool = True,
        use_calc_stream: bool = False,
        timeout: Seconds | None = None,
    ) -> Task[None]:
        """Like `all_reduce`, but only the root's `x` changes."""
        with self._checking:
            root, reduction = integer("root", root), _arguments.reduction(op)
            tensor = operand("x", x, written=root == self.rank)
            options = _options(sync_op, use_calc_stream, timeout)
        return Task(self._slot.reduce(tensor, root, reduction, options), NoneType)

    def reduce_scatter(
        self,
        out: TensorLike,
        x: PartsLike,
        op: str = "sum",
        sync_op: bool = True,
        use_calc_stream: bool = False,
        timeout: Seconds | None = None,
    ) -> Task[None]:
        """Gives each rank the reduction of the parts that all ranks have for it."""
        with self._checking:
            output, inputs = operand("out", out, written=True), parts("x", x)
            reduction = _arguments.reduction(op)
            options = _options(sync_op, use_calc_stream, timeout)
        return Task(self._slot.reduce_scatter(output, inputs, reduction, options), NoneType)

    def broadcast(
        self,
        x: TensorLike,
        root: int = 0,
        sync_op: bool = True,
        use_calc_stream: bool = False,
        timeout: Seconds | None = None,
    ) -> Task[None]:
        """Copies the root's `x` to the other ranks' `x`."""
        with self._checking:
            root = integer("root", root)
            tensor = operand("x", x, written=root != self.rank)
            options = _options(sync_op, use_calc_stream, timeout)
        return Task(self._slot.broadcast(tensor, root, options), NoneType)

    def gather(
        self,
        out: PartsLike | None,
        x: TensorLike,
        root: int = 0,
        sync_op: bool = True,
        use_calc_stream: bool = False,
        timeout: Seconds | None = None,
    ) -> Task[None]:
        """Gives the root each rank's `x`. Its `out` is as in `all_gather`; the rest are ignored."""
        with self._checking:
            root, source = integer("root", root), operand("x", x)
            options = _options(sync_op, use_calc_stream, timeout)
            made, outputs = (
                ([], _UNUSED_PARTS) if root != self.rank else self._gather_outputs(out, x)
            )
        if outputs is None:
            task, handles = self._slot.gather_new(source, root, options)
            made = [Tensor(handle, self._is_local) for handle in handles]
        else:
            task = self._slot.gather(outputs, source, root, options)
        if _is_empty_list(out):
            out.extend(made)
        return Task(task, NoneType)

    def scatter(
        self,
        out: TensorLike,
        x: PartsLike | None,
        root: int = 0,
        sync_op: bool = True,
        use_calc_stream: bool = False,
        timeout: Seconds | None = None,
    ) -> Task[None]:
        """Gives each rank its part of the root's `x`. The other ranks' `x` is ignored."""
        with self._checking:
            root, output = integer("root", root), operand("out", out, written=True)
            inputs = parts("x", x) if root == self.rank else _UNUSED_PARTS
            options = _options(sync_op, use_calc_stream, timeout)
        return Task(self._slot.scatter(output, inputs, root, options), NoneType)

    def all_to_all(
        self,
        out: PartsLike,
        x: PartsLike,
        out_splits: Sequence[int] | None = None,
        in_splits: Sequence[int] | None = None,
        sync_op: bool = True,
        use_calc_stream: bool = False,
        timeout: Seconds | None = None,
    ) -> Task[None]:
        """Copies part j of rank i's `x` to part i of rank j's `out`.

        Splits give each part's share of a tensor's first dimension. Default: equal parts.
        """
        with self._checking:
            outputs = parts("out", out, written=True, splits=out_splits)
            inputs = parts("x", x, splits=in_splits)
            options = _options(sync_op, use_calc_stream, timeout)
        return Task(self._slot.all_to_all(outputs, inputs, options), NoneType)

    def barrier(
        self, sync_op: bool = True, use_calc_stream: bool = False, timeout: Seconds | None = None
    ) -> Task[None]:
        """Ends when all ranks have called it."""
        with self._checking:
            options = _options(sync_op, use_calc_stream, timeout)
        return Task(self._slot.barrier(options), NoneType)

    def send(
        self,
        x: TensorLike,
        dst: int,
        tag: int = 0,
        sync_op: bool = True,
        use_calc_stream: bool = False,
        timeout: Seconds | None = None,
    ) -> Task[None]:
        """Copies `x` to the oldest `recv` that `dst` makes for this rank and tag, and ends then.

        Sends and receives are outside the order of the collectives.
        """
        dst, tag = integer("dst", dst), integer("tag", tag, bits=64)
        with _Checking(lambda refused: self._slot.send(_UNUSED_OPERAND, dst, tag, refused)):
            tensor, options = operand("x", x), _options(sync_op, use_calc_stream, timeout)
        return Task(self._slot.send(tensor, dst, tag, options), NoneType)

    def recv(
        self,
        x: TensorLike,
        src: int | None,
        tag: int = 0,
        sync_op: bool = True,
        use_calc_stream: bool = False,
        timeout: Seconds | None = None,
    ) -> Task[int]:
        """Fills `x` from a `send` of the same dtype and shape. With `src` None, any rank will do.

        The task's `wait` gives the rank that sent.
        """
        src, tag = None if src is None else integer("src", src), integer("tag", tag, bits=64)
        with _Checking(lambda refused: self._slot.recv(_UNUSED_OPERAND, src, tag, refused)):
            tensor = operand("x", x, written=True)
            options = _options(sync_op, use_calc_stream, timeout)
        task = self._slot.recv(tensor, src, tag, options)
        return Task(task, task.source_rank)

    def recover(self, timeout: Seconds | None = None) -> None:
        """Ends the group if it still runs, and waits until it has all its ranks again.

        Each other rank calls this too, or `Client.group` if it is a new process. The op that failed
        may have succeeded on some ranks, so agree on where to go on from. After an error, this and
        `shrink` may still be called.
        """
        self._slot.recover(_limit(timeout))

    def shrink(self, timeout: Seconds | None = None) -> Group:
        """Returns a group of the ranks that are left, in their old order, and closes this one.

        All of those must call it. It waits for none that has left or died, or that a `Timeout` has
        blamed, and such a rank gets `PeerLost`.
        """
        return Group(self._slot.shrink(_limit(timeout)), self._is_local)

    def close(self) -> None:
        """Frees the rank slot. Wait for its tasks first: an unfinished one fails on all ranks."""
        self._slot.close()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _gather_outputs(
        self, out: PartsLike | None, x: TensorLike
    ) -> tuple[list[Any], _native.Parts | None]:
        """The tensors made for an empty list, and the parts, unless the daemon is to make them."""
        if not _is_empty_list(out):
            return [], parts("out", out, written=True)
        made = [_operands.empty_like(x) for _ in range(self.size)]
        return made, None if made[0] is None else parts("out", made, written=True)


class _Checking:
    """Tells the daemon when an argument check fails, so that the other ranks do not wait."""

    __slots__ = ("_call",)

    def __init__(self, call: Callable[[_native.Options], object]) -> None:
        self._call = call

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            refused = _native.Options(sync_op=True, use_calc_stream=False, timeout=None)
            reason = str(error) or type(error).__name__
            refused.refusal = reason.encode(errors="backslashreplace").decode()
            with contextlib.suppress(Error):
                self._call(refused)


def _options(sync_op: bool, use_calc_stream: bool, timeout: Seconds | None) -> _native.Options:
    if sync_op and not use_calc_stream and timeout is None:
        return _DEFAULT_OPTIONS
    return _native.Options(bool(sync_op), bool(use_calc_stream), _limit(timeout))


def _limit(timeout: Seconds | None) -> float | None:
    return None if timeout is None else _arguments.seconds("timeout", timeout)


def _is_empty_list(value: object) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and not value
