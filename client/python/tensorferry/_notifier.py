"""One thread that calls back when tasks end. A callback must not block."""

import functools
import itertools
import os
import select
import threading
import traceback
from collections.abc import Callable

from tensorferry import _native


class _Notifier:
    def __init__(self) -> None:
        self.completions = _native.Completions()
        self._tokens = itertools.count()
        self._callbacks: dict[int, Callable[[], None]] = {}
        threading.Thread(target=self._run, name="tensorferry-notifier", daemon=True).start()

    def register(self, callback: Callable[[], None]) -> int:
        token = next(self._tokens)
        self._callbacks[token] = callback
        return token

    def _run(self) -> None:
        poll = select.poll()
        poll.register(self.completions.fileno(), select.POLLIN)
        while poll.poll():
            for token in self.completions.take():
                try:
                    self._callbacks.pop(token)()
                except Exception:
                    traceback.print_exc()


_notifier = functools.cache(_Notifier)
os.register_at_fork(after_in_child=_notifier.cache_clear)


def call_when_done(task: _native.Task, callback: Callable[[], None]) -> None:
    notifier = _notifier()
    notifier.completions.watch(task, notifier.register(callback))
