"""Tasks, as PyTorch waits for them."""

import contextlib
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tensorferry.task import Task


class Work(dist.Work):
    """The tasks of one call. Once they have succeeded, `copies` are made, each (to, from)."""

    def __init__(
        self,
        tasks: Sequence[Task[Any]],
        outputs: Sequence[torch.Tensor],
        copies: list[tuple[torch.Tensor, torch.Tensor]],
    ) -> None:
        super().__init__()
        self._tasks = tasks
        self._outputs = list(outputs)
        self._copies = copies
        self._copying = threading.Lock()

    @staticmethod
    def merge(works: Sequence["Work"]) -> "Work":
        return Work(
            [task for work in works for task in work._tasks],
            [output for work in works for output in work._outputs],
            [copy for work in works for copy in work._copies],
        )

    def wait(self, timeout: timedelta | None = None) -> bool:
        for task in self._tasks:
            task.wait(timeout or None)  # PyTorch's C++ passes zero for no timeout.
        with self._copying:
            while self._copies:
                destination, source = self._copies.pop()
                destination.data.copy_(source)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        done = all(task.done() for task in self._tasks)
        if done:
            self.exception()  # The outputs must be ready for a caller that never waits.
        return done

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if all(task.done() for task in self._tasks):
                self.wait()
        except Exception as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        return int(self._tasks[0].wait())

    _source_rank = source_rank

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        # Only an error raised in a callback reaches C++ as an error. DDP crashes on set_exception.
        ended = torch.futures.Future()
        future = ended.then(lambda _: self.result())
        if self.is_completed():
            ended.set_result(None)
        else:
            # A thread each, because a callback may itself wait for a later future.
            threading.Thread(target=self._announce, args=[ended], daemon=True).start()
        return future

    def _announce(self, ended: torch.futures.Future[None]) -> None:
        with contextlib.suppress(Exception):
            self.wait()
        ended.set_result(None)
