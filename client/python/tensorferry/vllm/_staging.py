"""Brings one worker's shard of a version to its node, and maps it, while the worker serves."""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from vllm.logger import init_logger

from tensorferry._strided import Box
from tensorferry.client import Client, connect
from tensorferry.errors import InvalidArgument, Unavailable
from tensorferry.layouts import Layout
from tensorferry.torch.tracing import Trace
from tensorferry.versions import Description, Version
from tensorferry.vllm._model import Model

logger = init_logger("vllm.tensorferry")

Result = TypeVar("Result")
# A generator that yields whenever it waits for the daemon, so that the worker can keep serving.
Steps = Generator[futures.Future[Any], None, Result]

# Frameworks compute these anew, so checkpoints may have them and engines need not take them.
_NO_WEIGHTS = ("*rotary_emb.*", "*.attn.bias", "*.attn.masked_bias")
_PAGE_BYTES = 4096
# After a name in `ignore`: the tensor is loaded, and what no worker takes of it is left out.
REST = ":rest"


class Request(NamedTuple):
    model: str | None
    version: int | Version | None
    ignore: Sequence[str]
    namespace: str | None
    tag: str | None = None

    def pinned(self, version: int | Version) -> "Request":
        return self._replace(version=version, tag=None)


@dataclass(frozen=True)
class Plan:
    """How this worker loads any version with these tensors."""

    trace: Trace
    partial: dict[str, list[Box]]
    """The boxes, if any, that it takes of a tensor whose rest the other workers must take."""
    shapes: dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Staged:
    """A version in memory that no other process can take away."""

    version: Version
    plan: Plan | None = None
    """None for an adapter, and for the version that the worker has already."""
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)
    received_bytes: int = 0

    @property
    def adapter_config(self) -> Any:
        return self._entry("adapter_config")

    @property
    def has_merged_adapters(self) -> bool:
        return bool(self._entry("merged_adapters"))

    def _entry(self, key: str) -> Any:
        metadata = self.version.metadata
        return metadata.get(key) if isinstance(metadata, dict) else None


class Stager:
    """Calls the daemon on a background thread, and traces the model on the caller's thread."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._threads = futures.ThreadPoolExecutor(thread_name_prefix="tensorferry")
        self._clients: dict[str | None, Client] = {}
        self._applied: dict[tuple[str | None, str], Version] = {}  # By namespace and model.
        self._reports = futures.ThreadPoolExecutor(1, thread_name_prefix="tensorferry")
        self._plan: tuple[Any, Plan] | None = None

    def stage(self, request: Request, held: int | None, is_starting: bool) -> Steps[Staged]:
        """`held` is the serial that needs no fetch, since the worker has it."""
        described = yield from self.describe(request)
        while described.version.serial != held:
            staged = Staged(described.version)
            if staged.adapter_config is not None:
                if is_starting:
                    raise InvalidArgument(
                        f"{request.model!r} is a LoRA adapter; start from its base model's "
                        "checkpoint with --enable-lora, and let Engines load the adapter"
                    )
                self._model.check_takes_adapter(list(described))
                plan = None
            else:
                plan = self._plan_for(described, request.ignore, is_starting)
            layout = None if plan is None else plan.trace.layout
            label, serial, buffers, received = yield from self._call(
                request, functools.partial(_fetch, request=request, layout=layout)
            )
            if serial == described.version.serial:
                return Staged(described.version, plan, buffers, received)
            if serial < described.version.serial and held is not None and serial <= held:
                raise Unavailable(
                    f"version {described.version.version} of {request.model!r} cannot be had"
                    + (f": {why}" if (why := described.version.unavailable_reason) else "")
                )
            # A commit has come in between, the tag has moved, or the newest has lost bytes.
            again = request if request.tag else request.pinned(label)
            earlier, described = described, (yield from self.describe(again))
            if described.version.serial == serial and _same_tensors(earlier, described):
                return Staged(described.version, plan, buffers, received)
            if request.version is not None and described.version.serial == earlier.version.serial:
                raise Unavailable(f"the newest version {label} of {request.model!r} cannot be had")
            request = again
        return Staged(described.version)

    def describe(self, request: Request) -> Steps[Description]:
        model = _model_of(request)
        return (
            yield from self._call(
                request, lambda c: c.describe(model, request.version, request.tag, 0)
            )
        )

    def report(self, namespace: str | None, model: str | None, version: Version | None) -> None:
        """Tells the daemon what this worker now serves, if anything. It does not block."""
        if model is None:
            return

        def send(client: Client) -> None:
            self._applied.pop((namespace, model), None)
            if version is not None:
                self._applied[namespace, model] = version
            client.report_applied(model, version)

        self._reports.submit(self._with_client, namespace, send)

    def close(self) -> None:
        self._reports.shutdown(wait=False, cancel_futures=True)
        while self._clients:
            self._clients.popitem()[1].close()

    def _call(self, request: Request, function: Callable[[Client], Result]) -> Steps[Result]:
        future = self._threads.submit(self._with_client, request.namespace, function)
        yield future
        return future.result()

    def _with_client(self, namespace: str | None, function: Callable[[Client], Result]) -> Result:
        if (client := self._clients.get(namespace)) is not None:
            try:
                return function(client)
            except Unavailable:
                client.close()  # Its daemon may have died, and been started again.
        client = self._clients[namespace] = connect(namespace=namespace)
        for (its_namespace, model), version in list(self._applied.items()):
            if its_namespace == namespace:
                client.report_applied(model, version)
        return function(client)

    def _plan_for(self, described: Description, ignore: Sequence[str], is_starting: bool) -> Plan:
        direct = self._model.takes_direct_writes(is_starting)
        key = dict(described), described.tied, list(ignore), direct
        if self._plan is None or self._plan[0] != key:
            self._plan = key, self._make_plan(described, ignore, direct)
        return self._plan[1]

    def _make_plan(self, described: Description, ignore: Sequence[str], direct: bool) -> Plan:
        what = f"version {described.version.version} of {described.version.model!r}"
        tensors = without(described, ignore)
        try:
            traced, unfilled = self._model.trace(tensors, direct)
        except Exception as error:
            said = "; ".join([repr(error), *getattr(error, "__notes__", ())])
            raise InvalidArgument(
                f"vLLM's model does not load {what} ({said}); publish the served model, with its "
                "checkpoint's names and shapes, or leave tensors out with ignore"
            ) from error
        if unfilled := [name for name in unfilled if not _matches(ignore, name)]:
            raise InvalidArgument(
                f"{what} has nothing for all or part of vLLM's {list_names(unfilled)}; publish the "
                "whole model, or name such parameters in ignore"
            )
        reasons: dict[str, list[str]] = {}
        for name, reason in traced.untraced.items():
            reasons.setdefault(reason, []).append(name)
        for reason, names in reasons.items():
            logger.info("Fetching %s whole, since %s", list_names(names), reason)
        twins = described.tied
        used = {twins.get(name, name) for name in tensors.keys() - traced.unused}
        unused = (name for name in traced.unused if twins.get(name, name) not in used)
        partial: dict[str, list[Box]] = {n: [] for n in unused if not _matches(_NO_WEIGHTS, n)}
        partial |= {n: own for n, own in traced.boxes.items() if not _matches(ignore, n + REST)}
        return Plan(traced, partial, {name: described[name][0] for name in partial})


def without(described: Description, ignore: Sequence[str]) -> dict[str, Any]:
    """Drops ignored tensors and sorts the rest, so that equal models get equal layouts."""
    if isinstance(ignore, str) or not all(isinstance(pattern, str) for pattern in ignore):
        raise InvalidArgument(f"ignore is {ignore!r}; give a list of patterns")
    return {name: described[name] for name in sorted(described) if not _matches(ignore, name)}


def run(steps: Steps[Result]) -> Result:
    try:
        while True:
            futures.wait([next(steps)])
    except StopIteration as stop:
        result: Result = stop.value
        return result


def list_names(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:3]))
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"


def _matches(patterns: Sequence[str], name: str) -> bool:
    return any(re.fullmatch(".*".join(map(re.escape, one.split("*"))), name) for one in patterns)


def _model_of(request: Request) -> str:
    if request.model is None:
        raise InvalidArgument('no model is named; give its published name, as {"model": "policy"}')
    return request.model


def _same_tensors(first: Description, second: Description) -> bool:
    return first == second and first.tied == second.tied


def _fetch(
    client: Client, request: Request, layout: Layout | None
) -> tuple[int, int, dict[str, torch.Tensor], int]:
    # The workers account for the whole model together, since each sees only its own layout.
    ignore = [] if layout is None else ["*"]
    with client.fetch(
        _model_of(request),
        request.version,
        layout=layout,
        ignore=ignore,
        tag=request.tag,
        applied=False,
    ) as got:
        buffers = {name: tensor.torch() for name, tensor in got.tensors.items()}
    for buffer in buffers.values():
        # Touch each page now, so that the page faults do not lengthen the pause.
        buffer.reshape(-1).view(torch.uint8)[::_PAGE_BYTES].clone()
    return got.version, got.serial, buffers, got.bytes_received
