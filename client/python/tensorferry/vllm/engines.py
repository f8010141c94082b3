"""Drives any number of vLLM servers, each on a thread of its own."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent import futures
from dataclasses import dataclass
from typing import Any

from tensorferry import _arguments
from tensorferry._arguments import Seconds, refusal, text
from tensorferry.client import Client, connect
from tensorferry.errors import Error, InvalidArgument, Timeout
from tensorferry.layouts import Layout
from tensorferry.versions import reference
from tensorferry.vllm._server import Served, Server

__all__ = ["Engines", "Served", "Update"]

logger = logging.getLogger("tensorferry.vllm")

_PAUSE_MODES = ("keep", "wait", "abort")
# How often `follow` polls its daemon for commits, and the servers, which may have restarted.
_COMMIT_POLL_SECONDS = 0.05
_SERVER_POLL_SECONDS = 2.0


@dataclass(frozen=True)
class Update:
    """How `Engines.update` has gone, by each server's URL.

    Attributes:
        served: What each server that has switched now has.
        failed: The error of each that has not.
        late: The servers whose updates continue in the background.
    """

    served: dict[str, Served]
    failed: dict[str, Error]
    late: list[str]


class Engines:
    """Servers that were started with the weight transfer backend "ferry".

    The weights go from each server's own daemon, so this process needs none, except to `follow`.
    """

    def __init__(
        self,
        urls: Iterable[str],
        model: str,
        *,
        ignore: Iterable[str] = (),
        namespace: str | None = None,
        pause_mode: str = "keep",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """
        Args:
            model: Its published name. A LoRA adapter is served under that name.
            ignore: Patterns of the tensors that the servers have no place for, and of the
                parameters that the version has nothing for. Default: each server's own.
            namespace: The model's. Default: each server's own.
            pause_mode: What becomes of running requests. With "keep" they go on under the new
                weights, with "wait" they end first, and "abort" ends them.
            headers: For each request, such as an Authorization.
        """
        if isinstance(urls, str):
            raise refusal("urls", urls, "give a list")
        if isinstance(ignore, str):
            raise refusal("ignore", ignore, "give a list of patterns")
        if pause_mode not in _PAUSE_MODES:
            raise refusal("pause_mode", pause_mode, "use one of: " + ", ".join(_PAUSE_MODES))
        self._asked: dict[str, Any] = {
            "model": text("model", model),
            "version": None,
            "tag": None,
            "ignore": [text("a pattern of ignore", pattern) for pattern in ignore],
            "namespace": namespace,
        }
        self._headers, self._pause_mode = dict(headers or {}), pause_mode
        self._lanes: dict[str, _Lane] = {}
        for url in urls:
            self.add(url)

    @property
    def urls(self) -> list[str]:
        """In the order in which they were added."""
        return list(self._lanes)

    def add(self, url: str) -> None:
        """The next update includes this server. Any thread may call this."""
        self._lanes.setdefault(url, _Lane(Server(url, self._headers, self._pause_mode)))

    def remove(self, url: str) -> None:
        """Leaves the server as it is, once any running update has ended."""
        self._lanes.pop(url, None)

    def update(
        self,
        version: int | None = None,
        timeout: Seconds = 600.0,
        grace: Seconds = 10.0,
        *,
        tag: str | None = None,
    ) -> Update:
        """Has each server fetch while it serves, and then pause, switch and resume.

        A server whose transfer fails goes on with its old version, and is logged.

        Args:
            version: The newest with this label. Default: the newest.
            timeout: For each server's transfer, and again for its pause.
            grace: Once one server has switched, the others get this long, or as long again as the
                first took. Then this returns without them.
            tag: Instead of `version`: the one that has this tag.

        Raises:
            Error: No server has switched. It is the first server's error.
        """
        limit, extra = _arguments.seconds("timeout", timeout), _arguments.seconds("grace", grace)
        which = reference(version, tag)
        started = time.monotonic()
        tasks = self._submit(limit, version=which.label, tag=tag)
        if not tasks:
            raise InvalidArgument("there is no server; give URLs, or add them")
        for task in futures.as_completed(tasks.values()):
            if task.exception() is None:
                left = max(extra, time.monotonic() - started)
                futures.wait(tasks.values(), min(left, threading.TIMEOUT_MAX))
                break
        result = Update({}, {}, [])
        for url, task in tasks.items():
            if not task.done():
                logger.warning("%s is late, and may still serve an older version", url)
                result.late.append(url)
            elif isinstance(error := task.exception(), Error):
                result.failed[url] = error
            else:
                result.served[url] = task.result()
        if not result.served:
            raise next(iter(result.failed.values()))
        return result

    def follow(
        self,
        stop: threading.Event | None = None,
        client: Client | None = None,
        timeout: Seconds = 600.0,
    ) -> None:
        """Keeps each server at the newest version, until `stop` is set. Failures are logged."""
        limit = _arguments.seconds("timeout", timeout)
        stop = stop or threading.Event()
        commits = _Commits(self._asked["model"], self._asked["namespace"], client)
        try:
            next_poll = 0.0
            while not stop.is_set():
                if commits.has_news() or time.monotonic() >= next_poll:
                    self._submit(limit)
                    next_poll = time.monotonic() + _SERVER_POLL_SECONDS
                stop.wait(_COMMIT_POLL_SECONDS)
        finally:
            commits.close()
        for lane in list(self._lanes.values()):
            lane.finish(_SERVER_POLL_SECONDS * 5)  # Do not leave a server paused.

    def layout(self, version: int | None = None, timeout: Seconds = 600.0) -> Layout:
        """How the first server's workers hold the model, with a rank for each."""
        if not self._lanes:
            raise InvalidArgument("there is no server; give URLs, or add them")
        server = next(iter(self._lanes.values())).server
        return server.layout(
            self._asked | {"version": version}, _arguments.seconds("timeout", timeout)
        )

    def _submit(self, timeout: float, **which: Any) -> dict[str, futures.Future[Served]]:
        asked = self._asked | which
        return {url: lane.submit(asked, timeout) for url, lane in list(self._lanes.items())}


class _Lane:
    """Runs one server's updates in turn. Of those that wait, only the last runs."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._lock = threading.Lock()
        self._next: tuple[dict[str, Any], float, futures.Future[Served]] | None = None
        self._thread: threading.Thread | None = None
        self._last_logged: object = None

    def submit(self, asked: dict[str, Any], timeout: float) -> futures.Future[Served]:
        with self._lock:
            if self._next is not None and self._next[0] == asked:
                return self._next[2]
            if self._next is not None:
                reason = f"{self.server.url} was busy until a later update had been asked for"
                self._next[2].set_exception(Timeout(reason))
            task: futures.Future[Served] = futures.Future()
            self._next = asked, timeout, task
            if self._thread is None:
                # A daemon thread, or a frozen server would keep the program from exiting.
                self._thread = threading.Thread(target=self._run, name="tensorferry", daemon=True)
                self._thread.start()
            return task

    def finish(self, timeout: float) -> None:
        if (thread := self._thread) is not None:
            thread.join(timeout)

    def _run(self) -> None:
        while True:
            with self._lock:
                if self._next is None:
                    self._thread = None
                    return
                (asked, timeout, task), self._next = self._next, None
            try:
                served = self.server.update(asked, timeout)
            except Exception as error:
                self._log(str(error), logging.WARNING, "%s", error)
                task.set_exception(error)
            else:
                url = self.server.url
                self._log(served.serial, logging.INFO, "%s serves version %d", url, served.version)
                task.set_result(served)

    def _log(self, news: object, level: int, *message: Any) -> None:
        if news != self._last_logged:
            logger.log(level, *message)
        self._last_logged = news


class _Commits:
    """Watches a model's versions, through any restart of the daemon."""

    def __init__(self, model: str, namespace: str | None, client: Client | None) -> None:
        self._model, self._namespace = model, namespace
        self._given, self._own = client, None if client else connect(namespace=namespace)
        self._serials: list[int] = []

    def has_news(self) -> bool:
        try:
            if self._given is None and self._own is None:
                self._own = connect(namespace=self._namespace)
            client = self._given or self._own
            assert client is not None
            serials = [version.serial for version in client.versions(self._model)]
        except Error as error:
            logger.debug("cannot list the versions: %s", error)
            self.close()
            return False
        earlier, self._serials = self._serials, serials
        return serials[-1:] != earlier[-1:]

    def close(self) -> None:
        if self._own is not None:
            self._own.close()
        self._own = None
