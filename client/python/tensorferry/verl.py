"""The checkpoint engine "ferry" for verl. Importing this registers it; see docs/trainers.md."""

import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any

import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

from tensorferry.client import Client, connect
from tensorferry.errors import Mismatch
from tensorferry.torch._stream import StreamShare


class FerryCheckpointEngine(CheckpointEngine):
    """Each actor publishes its share of verl's stream. Rollout workers fetch it whole."""

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        model: str = "policy",
        dtype: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        """`model`, `dtype` and `timeout` come from verl's `engine_kwargs`. There are no buckets."""
        self._model, self._dtype, self._timeout = model, dtype, timeout
        self._own_run = f"verl-{uuid.uuid4().hex}"
        self._client: Client | None = None
        self._share: StreamShare | None = None
        self._place = -1, 0

    def prepare(self) -> dict[str, Any]:
        self._client = self._client or connect()
        serials = [version.serial for version in self._client.versions(self._model)]
        return {"run": self._own_run, "serial": max(serials, default=0)}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        """Gives all workers the first actor's run, and the newest version that it knows of."""

        def arguments(ranks: list[int]) -> dict[str, list[Any]]:
            common = metadata[0] | {"size": actor_wg_world_size}
            return {"rank": ranks} | {key: [value] * len(ranks) for key, value in common.items()}

        return arguments(list(range(actor_wg_world_size))), arguments([-1] * rollout_world_size)

    def init_process_group(self, rank: int, size: int, run: str, serial: int) -> None:
        if self._place != (rank, size):
            self._place, self._share = (rank, size), StreamShare(rank, size)
        self._run, self._serial = run, serial

    def finalize(self) -> None:
        """The connection and the buffers stay for the next step."""

    async def send_weights(
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None
    ) -> None:
        assert self._client is not None and self._share is not None
        task = self._client.publish(
            self._model,
            self._share.collect(weights),
            global_steps or 0,
            *self._place,
            dtype=self._dtype,
            run=self._run,
            timeout=self._timeout,
        )
        await task

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        assert self._client is not None
        got = await self._client.fetch_async(
            self._model, newer_than=self._serial, timeout=self._timeout, applied=False
        )
        with got:
            if got.run != self._run:
                raise Mismatch(
                    f"another job has published version {got.version} of {self._model!r}; give "
                    "each job its own model in engine_kwargs"
                )
            for name, tensor in got.tensors.items():
                yield name, tensor.torch().clone()  # The fetched one is shared, and read-only.
        self._client.report_applied(self._model, got)


CheckpointEngineRegistry.register("ferry")(FerryCheckpointEngine)
