"""Lets asyncio wait for the C++ client. All of a loop's waits share one descriptor."""

import asyncio
import contextlib
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

from tensorferry import _native, streams


class _Waits:
    """The tasks that one loop waits for."""

    def __init__(self) -> None:
        self.completions = _native.Completions()
        self.tokens = itertools.count()
        self.futures: dict[int, asyncio.Future[None]] = {}

    def wake(self) -> None:
        for token in self.completions.take():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_waits: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waits] = weakref.WeakKeyDictionary()


async def until_done(task: _native.Task) -> None:
    if task.done():
        return
    loop = asyncio.get_running_loop()
    if (waits := _waits.get(loop)) is None:
        waits = _waits[loop] = _Waits()
        loop.add_reader(waits.completions.fileno(), waits.wake)
    token, future = next(waits.tokens), loop.create_future()
    waits.futures[token] = future
    try:
        waits.completions.watch(task, token)
        await future
    finally:
        del waits.futures[token]


async def finish(fetch: _native.AsyncFetch, is_of_group: bool) -> _native.Fetched:
    """Awaits the fetch, and has a thread do its local copy, which would hold up the loop."""
    try:
        await until_done(fetch.task)
    except asyncio.CancelledError:
        fetch.task.cancel()
        raise
    # Whoever takes this decides whether `into` is written: the thread, or a cancellation.
    claim = threading.Lock()
    # A group's ranks wait for each other, so they must not wait for a place in the loop's pool.
    pool = ThreadPoolExecutor(1, thread_name_prefix="tensorferry") if is_of_group else None
    copy = asyncio.get_running_loop().run_in_executor(
        pool, streams.context().run, lambda: claim.acquire(False) and fetch.finish()
    )
    try:
        fetched = await asyncio.shield(copy)
        assert fetched
        return fetched
    except asyncio.CancelledError:
        if not claim.acquire(False):
            fetch.interrupt()
            while not copy.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([copy])
        raise
    finally:
        if pool is not None:
            pool.shutdown(wait=False)
