"""Tasks, as PyTorch waits for them."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol, TypeVar, cast

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from tensorferry.errors import Error, Timeout

Method = TypeVar("Method", bound=Callable[..., Any])


def untraced(method: Method) -> Method:
    """Hides the method from `torch.compile`, as if it were C++. Tracing it would fail."""
    return cast(Method, torch.compiler.disable(method))


class Step(Protocol):
    """What a work needs of a `Task`."""

    def wait(self, timeout: timedelta | None = None) -> Any: ...
    def synchronize(self) -> Any: ...
    def done(self) -> bool: ...
    def _when_done(self, callback: Callable[[], None]) -> None: ...


class Work(dist.Work):
    """The steps of one call."""

    def __init__(self, steps: Sequence[Step], outputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._steps = steps
        self._outputs = list(outputs)
        self._spans: list[ProfiledSpan] = []

    @staticmethod
    def merge(works: Sequence["Work"]) -> "Work":
        steps = [step for work in works for step in work._steps]
        merged = Work(steps, [output for work in works for output in work._outputs])
        merged._spans = [span for work in works for span in work._spans]
        return merged

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        for step in self._steps:
            step.wait(timeout or None)  # PyTorch's C++ passes zero for no timeout.
        if self._spans and self.is_completed():
            for span in self._spans:
                span.end_soon()
                span.ended.wait()  # The caller may stop the profiler next.
        return True

    def synchronize(self) -> None:
        self.wait()

    @untraced
    def is_completed(self) -> bool:
        return all(step.done() for step in self._steps)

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
        return int(self._steps[0].wait())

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

    @untraced
    def get_future_result(self) -> torch.futures.Future[Any]:
        """The flight recorder asks this of every work, so it takes no thread."""
        future: torch.futures.Future[Any] = torch.futures.Future()
        self._when_done(lambda: future.set_result(self._outcome()))
        return future

    def _outcome(self) -> Any:
        result = torch._C._distributed_c10d.WorkResult
        try:
            for step in self._steps:
                step.synchronize()
        except Timeout:
            return result.TIMEOUT
        except Error:
            return result.COMM_ERROR
        return result.SUCCESS

    def _when_done(self, callback: Callable[[], None]) -> None:
        for step in self._steps:
            if not step.done():
                step._when_done(lambda: self._when_done(callback))
                return
        callback()

    def _announce(self, ended: torch.futures.Future[None]) -> None:
        with contextlib.suppress(Exception):  # The future must end, and its callback raises it.
            for step in self._steps:
                step.synchronize()  # `wait` may only have this thread's CUDA stream wait.
        ended.set_result(None)


class ProfiledSpan:
    """The profiler's event for one call, which lasts until the call's work has ended."""

    def __init__(self, title: str, inputs: object) -> None:
        self.ended = threading.Event()
        self._ending = threading.Lock()
        self._handle = torch.autograd._record_function_with_args_enter(title, *tree_leaves(inputs))

    def follow(self, work: Work) -> Work:
        if torch.__version__ < "2.16":  # It would lose an event that ends on another thread.
            self._end()
        else:
            work._spans.append(self)
            work._when_done(self.end_soon)
        return work

    def end_soon(self) -> None:
        """On another thread, which is how the profiler knows an asynchronous event."""
        if self._ending.acquire(blocking=False):
            threading.Thread(target=self._end, daemon=True).start()

    def __enter__(self) -> "ProfiledSpan":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            self._end()

    def _end(self) -> None:
        torch.autograd._record_function_with_args_exit(self._handle)
        self.ended.set()
