"""One worker's side of an update, in which all of a server's workers agree before any writes.

    prepare, until it is ready    The shard comes to this node. The worker serves between the calls.
    confirm                       Every data-parallel rank has that very version.
    apply                         In the pause: the local copy, within vLLM's reload.
    settle                        After the pause: the update is forgotten.

vLLM gives each call to all workers, in one order, so they can run collectives within it.
"""

import time
from concurrent import futures
from typing import Any, NamedTuple

import torch.distributed as dist
from vllm.distributed import get_pp_group, get_tp_group

from tensorferry import errors
from tensorferry._strided import covers
from tensorferry.errors import Error, InvalidArgument, NotFound, Unavailable
from tensorferry.versions import Version
from tensorferry.vllm import _staging
from tensorferry.vllm._adapters import AdapterFolders, Key
from tensorferry.vllm._model import Model
from tensorferry.vllm._staging import Request, Staged, Stager, Steps, logger

# A driver (the process that runs an update) that is silent this long may be replaced by another.
_LEASE_SECONDS = 10.0
# How long a serving worker waits for the daemon's first answer, to save the driver a poll.
_MOMENT_SECONDS = 0.005
_RETRY_SECONDS = 0.25
_MOST_RESTARTS = 3


class State(NamedTuple):
    """How far one worker has come."""

    version: Version | None = None  # None while it is fetching.
    error: tuple[str, str] | None = None  # The kind, and the message.
    is_new: bool = False
    received_bytes: int = 0


class Job:
    def __init__(self, id: str, request: Request, is_starting: bool, steps: Steps[Staged]) -> None:
        self.id, self.request = id, request
        self.staged: Staged | None = None
        self.is_agreed = False
        self.is_starting = is_starting
        self.restarts = 0
        self.heard_at = time.monotonic()
        self._steps = steps
        self._error: tuple[str, str] | None = None
        self._awaited: futures.Future[Any] | None = None

    def advance(self, block: bool) -> State:
        wait = _MOMENT_SECONDS if self._awaited is None else 0.0
        while self.staged is None and self._error is None:
            if self._awaited is not None:
                if futures.wait([self._awaited], None if block else wait).not_done:
                    break
                wait = 0.0
            try:
                self._awaited = next(self._steps)
            except StopIteration as stop:
                self.staged = stop.value
            except Exception as error:  # Report it, or the other workers would hang.
                self._error = type(error).__name__, str(error)
        self.heard_at = time.monotonic()
        if self.staged is None:
            return State(error=self._error)
        return State(
            self.staged.version, None, bool(self.staged.buffers), self.staged.received_bytes
        )


class Receiver:
    def __init__(self, module: Any, vllm_config: Any) -> None:
        self.vllm_config = vllm_config
        self._model = Model(module, vllm_config)
        self._stager = Stager(self._model)
        self._adapters = AdapterFolders()
        self._defaults = Request(None, None, [], None)
        self._job: Job | None = None
        # By namespace and model, the serial that is served. There is one base, and any adapters.
        self._held: dict[Key, int] = {}
        self._base: Request | None = None
        self._base_has_adapters = False
        self._is_torn = False
        # Until a driver has finished, the server may be paused, or report another version.
        self._is_settled = False
        self._accounted: Any = None

    @classmethod
    def of(cls, module: Any, vllm_config: Any) -> "Receiver":
        if "_ferry_receiver" not in vars(module):
            vars(module)["_ferry_receiver"] = cls(module, vllm_config)
        receiver: Receiver = vars(module)["_ferry_receiver"]
        return receiver

    @staticmethod
    def find(module: Any) -> "Receiver | None":
        receiver: Receiver | None = vars(module).get("_ferry_receiver")
        return receiver

    def close(self) -> None:
        self._stager.close()

    def start(
        self,
        model: str,
        version: int | None = None,
        ignore: list[str] | None = None,
        namespace: str | None = None,
        timeout: float = 600.0,
        tag: str | None = None,
    ) -> None:
        """Loads a model that has just been made. Its trainer may not have published yet."""
        self._defaults = Request(model, version, ignore or [], namespace, tag)
        deadline, said = time.monotonic() + timeout, ""
        while True:
            try:
                staged = self._stage_together(self._defaults, is_starting=True)
                break
            except (NotFound, Unavailable) as error:
                if any(_gather(time.monotonic() > deadline)):
                    raise
                if said != (said := str(error)):
                    logger.info("Waiting up to %g s for the weights: %s", timeout, error)
                time.sleep(_RETRY_SECONDS)
        assert staged.plan is not None
        self._model.load(staged.plan.trace, staged.buffers)
        self._note(self._defaults, staged)
        self._job = None

    def update(self, request: Request) -> None:
        """All the steps at once, for a caller that has paused the server and prepared nothing."""
        self._is_settled = False
        staged = self._stage_together(self._completed(request), is_starting=False)
        if staged.adapter_config is not None:
            raise InvalidArgument(f"{request.model!r} is a LoRA adapter; load it with Engines")
        if self._outdated_adapters(self._completed(request), staged):
            raise InvalidArgument("an adapter must be unloaded for this version; use Engines")
        self.apply("")
        self._job = None

    def reload(self) -> None:
        """Writes the served version again."""
        self.forget_weights()
        self.update(self._base or self._defaults)

    def forget_weights(self) -> None:
        """Call when the served weights are about to be overwritten or discarded."""
        if self._base is not None:
            self._hold((self._base.namespace, self._base.model), None)

    def prepare(self, id: str, **asked: Any) -> dict[str, Any]:
        if self._job is None or self._job.id != id:
            if self._job and any(_gather(time.monotonic() - self._job.heard_at < _LEASE_SECONDS)):
                return {"is_ready": False}
            self._begin(id, self._completed(Request(**asked)), is_starting=False)
        if (states := self._agree(block=False)) is None:
            return {"is_ready": False}
        assert states[0].version is not None
        is_adapter = self._prepared(id)[1].adapter_config is not None
        if is_done := self._is_settled and not any(state.is_new for state in states):
            self._job = None
        return {
            "is_ready": True,
            "is_done": is_done,
            "is_adapter": is_adapter,
            "version": states[0].version.version,
            "serial": states[0].version.serial,
            "received_bytes": sum(state.received_bytes for state in states),
        }

    def confirm(self, id: str, serial: int, **asked: Any) -> dict[str, Any]:
        """Checks every data-parallel rank, since `prepare` reports only the first. May block."""
        job = self._job
        if job is not None and job.id == id and not job.is_agreed:
            self._agree(block=True)
        if job is None or job.id != id or job.staged is None or job.staged.version.serial != serial:
            self._begin(id, self._completed(Request(**asked)), is_starting=False)
            self._agree(block=True)
        job, staged = self._prepared(id)
        if staged.version.serial != serial:
            raise Unavailable(f"version {staged.version.version} has been replaced; update again")
        self._is_settled = False
        if staged.adapter_config is None:
            return {"unload": [name for _, name in self._outdated_adapters(job.request, staged)]}
        if staged.buffers:
            self._adapters.write(job.request, id, staged.adapter_config, staged.buffers)
        return {"adapter_path": self._adapters.newest(job.request)}

    def apply(self, id: str) -> None:
        job, staged = self._prepared(id)
        if staged.plan is not None:
            self._is_torn = True
            try:
                self._model.reload(staged.plan.trace, staged.buffers)
            except BaseException:
                self.forget_weights()
                raise
            self._is_torn = False
            self._note(job.request, staged)
        job.heard_at = time.monotonic()

    def check_whole(self) -> None:
        if self._is_torn:
            raise Error("a reload has failed midway; the server must stay paused until the next")

    def settle(self, id: str, is_applied: bool) -> dict[str, Any]:
        job = self._job
        if job is not None and job.id == id:
            self._job = None
            self._is_settled |= is_applied
            if is_applied and job.staged is not None and job.staged.adapter_config is not None:
                self._hold((job.request.namespace, job.request.model), job.staged.version)
                self._adapters.remove_older(job.request)
            elif is_applied and job.staged is not None:
                for key in self._outdated_adapters(job.request, job.staged):
                    self._adapters.remove(key)
                    if key != (job.request.namespace, job.request.model):
                        self._hold(key, None)
        return {}

    def layout(self, **asked: Any) -> dict[str, Any]:
        request = self._completed(Request(**asked))
        described = _staging.run(self._stager.describe(request))
        traced, _ = self._model.trace(_staging.without(described, request.ignore), direct=True)
        return {"layout": traced.layout._layout.to_json()}

    def _outdated_adapters(self, request: Request, base: Staged) -> list[Key]:
        """The adapters that the new base replaces by name, or has merged into its weights."""
        own = request.namespace, request.model
        return [key for key in self._adapters.keys() if key == own or base.has_merged_adapters]

    def _completed(self, request: Request) -> Request:
        """Fills the request's unset fields from the server's startup settings."""
        return request._replace(
            model=request.model or self._defaults.model,
            ignore=request.ignore or self._defaults.ignore,
            namespace=request.namespace or self._defaults.namespace,
        )

    def _begin(self, id: str, request: Request, is_starting: bool) -> Job:
        held = self._held.get((request.namespace, request.model))
        self._job = Job(id, request, is_starting, self._stager.stage(request, held, is_starting))
        return self._job

    def _stage_together(self, request: Request, is_starting: bool) -> Staged:
        self._begin("", request, is_starting)
        self._agree(block=True)
        return self._prepared("")[1]

    def _agree(self, block: bool) -> list[State] | None:
        """None until all workers have one version. If any has failed, all raise its error."""
        while True:
            job = self._job
            assert job is not None
            states: list[State] = _gather(job.advance(block))
            try:
                _raise_first_error(states)
                versions = [state.version for state in states if state.version is not None]
                if len(versions) < len(states):
                    return None
                newest = max(versions, key=lambda version: version.serial)
                if all(version.serial == newest.serial for version in versions):
                    self._check_all_is_used(job)
                    self._check_base_takes(job)
                    job.is_agreed = True
                    return states
                if job.restarts == _MOST_RESTARTS:
                    raise Unavailable(f"not every worker can have version {newest.version}")
            except Error:
                self._job = None
                raise
            # A version committed between two workers' fetches. Fetch again, pinned to the newest.
            pinned = job.request if job.request.tag else job.request.pinned(newest.version)
            self._begin(job.id, pinned, job.is_starting).restarts = job.restarts + 1

    def _check_all_is_used(self, job: Job) -> None:
        assert job.staged is not None
        plan = job.staged.plan
        if not any(_gather(plan is not None and plan is not self._accounted)):
            return
        everyones = _gather(None if plan is None else plan.partial)
        if plan is not None and None not in everyones:
            parallel = self.vllm_config.parallel_config
            # The other data-parallel ranks, with which there is no collective, have other experts.
            has_all_experts = (
                parallel.data_parallel_size == 1 or not parallel.enable_expert_parallel
            )
            lost = [
                name + (_staging.REST if any(own[name] for own in everyones) else "")
                for name, shape in plan.shapes.items()
                if all(name in own for own in everyones)
                and not covers(shape, [box for own in everyones for box in own[name]])
                and (has_all_experts or ".experts." not in name)
            ]
            if lost:
                raise InvalidArgument(
                    f"vLLM's model has no place for {_staging.list_names(sorted(lost))} of "
                    f"{job.request.model!r}; serve the config that was trained, or name these in "
                    "ignore"
                )
        self._accounted = plan

    def _check_base_takes(self, job: Job) -> None:
        assert job.staged is not None
        if job.staged.adapter_config is not None and self._base_has_adapters:
            raise InvalidArgument(
                f"{job.request.model!r} is an adapter, and the served weights have one merged into "
                "them; update the server to the base model first"
            )

    def _prepared(self, id: str) -> tuple[Job, Staged]:
        job = self._job
        if job is None or job.id != id or job.staged is None or not job.is_agreed:
            raise Unavailable("another update has taken the place of this one")
        return job, job.staged

    def _hold(self, key: Key, version: Version | None) -> None:
        self._held.pop(key, None)
        if version is not None:
            self._held[key] = version.serial
        self._stager.report(*key, version)

    def _note(self, request: Request, staged: Staged) -> None:
        key = request.namespace, request.model
        if self._base is not None and (self._base.namespace, self._base.model) != key:
            self.forget_weights()
        self._base = request.pinned(staged.version)
        self._base_has_adapters = staged.has_merged_adapters
        self._hold(key, staged.version)
        logger.info(
            "Loaded version %d of %r: %d bytes; other nodes sent %d bytes",
            staged.version.version,
            request.model,
            sum(buffer.nbytes for buffer in staged.buffers.values()),
            staged.received_bytes,
        )


def _gather(value: Any) -> list[Any]:
    """Gathers `value` from the workers of this data-parallel rank."""
    values = [value]
    for group in get_tp_group(), get_pp_group():
        if group.world_size > 1:
            parts: list[Any] = [None] * group.world_size
            dist.all_gather_object(parts, values, group.cpu_group)
            values = [one for part in parts for one in part]
    return values


def _raise_first_error(states: list[State]) -> None:
    for rank, state in enumerate(states):
        if state.error is not None:
            kind, message = state.error
            where = f"worker {rank}: " if len(states) > 1 else ""
            raise errors._by_name(kind)(where + message)
