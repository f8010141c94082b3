"""One vLLM server, as seen over HTTP. _receiver.py is the other end."""

import contextlib
import http.client
import json
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorferry import _arguments, _native, errors
from tensorferry.errors import Error, NotFound, Timeout, Unavailable
from tensorferry.layouts import Layout
from tensorferry.vllm.plugin import WORKER_METHOD

# Each poll takes the workers from their requests for a moment, so a long transfer gets fewer.
_POLL_SECONDS = 0.002, 0.1
# The timeout of the calls that undo a failed update, which may find the server frozen.
_CLEAN_UP_SECONDS = 10.0
_MOST_RETRIES = 5
# A socket takes no infinite timeout.
_LONGEST_SECONDS = 1e9


@dataclass(frozen=True)
class Served:
    """The version that a server has.

    Attributes:
        version: Its label.
        serial: Its serial.
        received_bytes: From other nodes, by all the server's workers, for this update.
        paused_seconds: 0 if the server had that version already.
    """

    version: int
    serial: int
    received_bytes: int
    paused_seconds: float


class Server:
    def __init__(self, url: str, headers: Mapping[str, str], pause_mode: str) -> None:
        parts = urllib.parse.urlsplit(_arguments.text("a URL", url))
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise _arguments.refusal("a URL", url, 'give one like "http://host:8000"')
        self.url = url
        self._root = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json", **headers}
        self._pause_mode = pause_mode

    def update(self, asked: dict[str, Any], timeout: float) -> Served:
        """`asked` has the fields of _staging.Request."""
        for _ in range(_MOST_RETRIES if asked["version"] is None and not asked["tag"] else 0):
            with contextlib.suppress(NotFound):  # Later commits evicted the chosen version.
                return self._update(asked, timeout)
        return self._update(asked, timeout)

    def _update(self, asked: dict[str, Any], timeout: float) -> Served:
        id, deadline = uuid.uuid4().hex, time.monotonic() + timeout
        is_applied = False
        try:
            ready = self._prepare(id, asked, deadline)
        except Timeout:
            self._settle(id, is_applied)
            raise
        paused_at = resumed_at = 0.0
        if not ready["is_done"] or (ready["is_adapter"] and not self._serves(asked, deadline)):
            try:
                pinned = asked if asked["tag"] else asked | {"version": ready["version"]}
                found = self._call("confirm", deadline, id=id, serial=ready["serial"], **pinned)[0]
                paused_at = time.monotonic()
                self._switch(id, asked["model"], ready["version"], found, timeout)
                resumed_at = time.monotonic()
                is_applied = True
            finally:
                self._settle(id, is_applied)
        paused = resumed_at - paused_at
        return Served(ready["version"], ready["serial"], ready["received_bytes"], paused)

    def layout(self, asked: dict[str, Any], timeout: float) -> Layout:
        answers = self._call("layout", time.monotonic() + timeout, **asked)
        return Layout.join(Layout(_native.Layout.from_json(a["layout"]), "") for a in answers)

    def _prepare(self, id: str, asked: dict[str, Any], deadline: float) -> dict[str, Any]:
        started = time.monotonic()
        while True:
            answer = self._call("prepare", deadline, id=id, **asked)[0]
            if answer["is_ready"]:
                return answer
            least, most = _POLL_SECONDS
            time.sleep(min(max((time.monotonic() - started) / 20, least), most))

    def _serves(self, asked: dict[str, Any], deadline: float) -> bool:
        """Anyone may have unloaded an adapter, and the workers do not hear of that."""
        models = json.loads(self._send("/v1/models", None, deadline))["data"]
        return any(model["id"] == asked["model"] for model in models)

    def _switch(
        self, id: str, model: str, label: int, found: dict[str, Any], timeout: float
    ) -> None:
        deadline = time.monotonic() + timeout
        try:
            # This empties the prefix cache too, whose blocks are of the old weights.
            self._post(f"/pause?mode={self._pause_mode}&clear_cache=true", {}, deadline)
            if "adapter_path" in found:
                self._load_adapter(model, found["adapter_path"], deadline)
                with contextlib.suppress(NotFound):  # Older releases report no version.
                    self._post("/update_weight_version", {"new_version": str(label)}, deadline)
            else:
                for name in found["unload"]:
                    with contextlib.suppress(NotFound):
                        self._post("/v1/unload_lora_adapter", {"lora_name": name}, deadline)
                self._start(deadline)
                self._post("/update_weights", {"update_info": {"id": id}}, deadline)
                self._post("/finish_weight_update", {"weight_version": str(label)}, deadline)
        except Error:
            # The finish fails if any worker's weights are torn, and then the server stays paused.
            with contextlib.suppress(Error):
                soon = time.monotonic() + _CLEAN_UP_SECONDS
                self._start(soon)
                self._post("/finish_weight_update", {}, soon)
                self._post("/resume", {}, soon)
            raise
        self._post("/resume", {}, deadline)

    def _start(self, deadline: float) -> None:
        try:
            # Without this flag, older releases unload the parameters before the workers agree.
            self._post("/start_weight_update", {"is_checkpoint_format": False}, deadline)
        except Error as error:
            # A dead driver's update may be open already. Any real failure recurs in the next call.
            if type(error) is not Error:
                raise

    def _load_adapter(self, name: str, path: str, deadline: float) -> None:
        body = {"lora_name": name, "lora_path": path, "load_inplace": True}
        try:
            self._post("/v1/load_lora_adapter", body, deadline)
        except NotFound as error:
            raise Error(f"{error}; start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1") from None

    def _settle(self, id: str, is_applied: bool) -> None:
        # If this call is lost, the next update only pauses the server needlessly.
        with contextlib.suppress(Error):
            soon = time.monotonic() + _CLEAN_UP_SECONDS
            self._call("settle", soon, id=id, is_applied=is_applied)

    def _call(self, call: str, deadline: float, **arguments: Any) -> list[dict[str, Any]]:
        body = {"method": WORKER_METHOD, "args": [json.dumps({"call": call, **arguments})]}
        try:
            answers: list[dict[str, Any]] = json.loads(
                self._post("/collective_rpc", body, deadline)
            )["results"]
        except NotFound as error:
            raise Error(f"{error}; start it with VLLM_SERVER_DEV_MODE=1") from None
        except (KeyError, TypeError, ValueError):
            raise Error(f"{self.url} does not answer as vLLM does; check the URL") from None
        except Error as error:
            if type(error) is Error and WORKER_METHOD in str(error) and call == "prepare":
                raise Error(f"{error}; install tensorferry where vLLM runs") from None
            raise
        for answer in answers:
            if "error" in answer:
                raise errors._by_name(answer["kind"])(f"{self.url}: {answer['error']}")
        return answers

    def _post(self, path: str, body: dict[str, Any], deadline: float) -> bytes:
        return self._send(path, json.dumps(body).encode(), deadline)

    def _send(self, path: str, body: bytes | None, deadline: float) -> bytes:
        request = urllib.request.Request(self._root + path, body, self._headers)
        where = f"{self.url}: {path.partition('?')[0]}"
        try:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            with urllib.request.urlopen(request, timeout=min(left, _LONGEST_SECONDS)) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            kind = NotFound if error.code == http.HTTPStatus.NOT_FOUND else Error
            with error:
                said = error.read(2000).decode(errors="replace")
            raise kind(f"{where} answered {error.code}: {said}") from None
        except (OSError, http.client.HTTPException) as error:
            if isinstance(getattr(error, "reason", error), TimeoutError):
                raise Timeout(f"{where} has not ended in time; see the server's log") from None
            raise Unavailable(f"{where} cannot be reached: {error}") from None
