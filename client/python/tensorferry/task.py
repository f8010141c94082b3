"""Calls that have been accepted, and may still be running."""

import math
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from tensorferry import _arguments, _event_loop, _native, _notifier

Result = TypeVar("Result", covariant=True)


class Task(Generic[Result]):
    """A collective, a send, a receive, a publish or a prefetch. Dropping this does not stop it.

    Leave the tensors of the first three alone until it is done. `await task` is `synchronize` for
    asyncio, and takes no thread. Cancelling that wait does not stop the task either.
    """

    __slots__ = ("_task", "_result")

    def __init__(self, task: _native.Task, result: Callable[[], Result]) -> None:
        """Use the methods of `Group` and `Client`."""
        self._task = task
        self._result = result

    def wait(self, timeout: _arguments.Seconds | None = None) -> Result:
        """Blocks until it has ended, and returns its result or raises its error, as often as asked.

        If `timeout` passes first, this raises `Timeout`, and the task goes on, as after Ctrl-C.

        If NCCL or FlagCX carries tensors that the current stream can see, this blocks only until
        the collective is launched, and has that stream wait for it. Should it then fail, the
        client's next op or read raises that error.
        """
        self._task.wait(_limit(timeout))
        return self._result()

    def synchronize(self, timeout: _arguments.Seconds | None = None) -> Result:
        """Like `wait`, except that it always blocks until the end."""
        self._task.synchronize(_limit(timeout))
        return self._result()

    def __await__(self) -> Generator[Any, None, Result]:
        yield from _event_loop.until_done(self._task).__await__()
        return self.synchronize()

    def done(self) -> bool:
        """Whether it has ended, so that `synchronize` would return, or raise, at once."""
        return self._task.done()

    def cancel(self) -> None:
        """Cancels a running task, which ends its group, if any. A publish is not taken back."""
        self._task.cancel()

    def _ignore_error(self) -> None:
        self._task.ignore_error()

    def _when_done(self, callback: Callable[[], None]) -> None:
        _notifier.call_when_done(self._task, callback)


def _limit(timeout: _arguments.Seconds | None) -> float:
    return math.inf if timeout is None else _arguments.seconds("timeout", timeout)
