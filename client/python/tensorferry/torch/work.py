"""Tasks, as PyTorch waits for them."""

import contextlib
import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tensorferry.errors import Error
from tensorferry.task import Task
from tensorferry.torch.entry import untraced


class Work(dist.Work):
    """The tasks of one call."""

    def __init__(
        self, backlog: "Backlog", tasks: Sequence[Task[Any]], outputs: Sequence[torch.Tensor]
    ) -> None:
        super().__init__()
        self._backlog = backlog
        self._tasks = tasks
        self._outputs = list(outputs)
        backlog.add(self)

    @staticmethod
    def merge(backlog: "Backlog", works: Sequence["Work"]) -> "Work":
        tasks = [task for work in works for task in work._tasks]
        return Work(backlog, tasks, [output for work in works for output in work._outputs])

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        for task in self._tasks:
            task.wait(timeout or None)  # PyTorch's C++ passes zero for no timeout.
        self._backlog.remove(self)
        return True

    def _block_until_ended(self) -> None:
        """`wait` may only have the calling thread's CUDA stream wait."""
        for task in self._tasks:
            task.synchronize()

    def synchronize(self) -> None:
        self.wait()

    @untraced
    def is_completed(self) -> bool:
        return all(task.done() for task in self._tasks)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        try:
            if self.is_completed():
                self.wait()
        except Error as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    @untraced
    def source_rank(self) -> int:
        return int(self._tasks[0].wait())

    _source_rank = source_rank

    @untraced
    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        # Only an error raised in a callback reaches C++ as an error. DDP crashes on set_exception.
        gpus = list({output.device for output in self._outputs if output.is_cuda})
        ended = torch.futures.Future(devices=gpus)
        future = ended.then(lambda _: self.result())
        if self.is_completed():
            ended.set_result(None)
        else:
            # A thread each, because a callback may itself wait for a later future.
            threading.Thread(target=self._announce, args=[ended], daemon=True).start()
        return future

    def _announce(self, ended: torch.futures.Future[None]) -> None:
        with contextlib.suppress(Exception):  # The future must end, and its callback raises it.
            self._block_until_ended()
        ended.set_result(None)


class Backlog:
    """The works that no one has waited for: all that are running, and the newest of the rest.

    Python may hand a work to C++ and drop it, as DDP's `join` does. C++ keeps only its own half of
    the object, whose `wait` would never return. It asks for the result after waiting, so a few more
    are kept beyond that, if they hold little memory. Any thread may use this.
    """

    _ENDED_WORKS_KEPT = 16
    _FEW_BYTES = 4096

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._works: OrderedDict[Work, None] = OrderedDict()
        self._waited: deque[Work] = deque(maxlen=self._ENDED_WORKS_KEPT)

    def add(self, work: Work) -> None:
        with self._lock:
            self._works[work] = None
            # Two a call empty it faster than it fills, even behind a receive that never ends.
            for _ in range(2):
                if len(self._works) > self._ENDED_WORKS_KEPT:
                    oldest, _ = self._works.popitem(last=False)
                    if not oldest.is_completed():
                        self._works[oldest] = None

    def remove(self, work: Work) -> None:
        with self._lock:
            if work not in self._works:
                return
            del self._works[work]
            if sum(output.nbytes for output in work._outputs) <= self._FEW_BYTES:
                self._waited.append(work)

    def finish(self) -> None:
        """Waits for all. Their errors are left for their own `wait`."""
        with self._lock:
            works = list(self._works)
        for work in works:
            with contextlib.suppress(Error):
                work.wait()

    def clear(self) -> None:
        with self._lock:
            self._works.clear()
            self._waited.clear()
