"""Storage for torch.distributed.checkpoint (DCP). docs/checkpoints.md is the manual.

One save is one version. It has each large or sharded tensor as a global tensor, so that the daemons
reshard it; one *bundle* for each rank, with that rank's objects and small tensors; and an index.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import math
import os
import pickle
import uuid
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from tensorferry import _arguments
from tensorferry._arguments import Seconds
from tensorferry._state_dict import Shards
from tensorferry.client import Client, connect
from tensorferry.errors import InvalidArgument, Mismatch, NotFound, Unavailable
from tensorferry.task import Task
from tensorferry.tensor import Shard
from tensorferry.versions import Version

_INDEX = "checkpoint index"
# DCP takes a plain tensor to be the same on all ranks, and keeps one rank's. A generator's state is
# not, so each rank keeps its own up to this size.
_LARGEST_BUNDLED_BYTES = 64 * 1024
# Those of indices, such as a sampler's. Each rank keeps its own of any size.
_INDEX_DTYPES = (torch.int32, torch.int64)

_CAST_BY_FETCH = {torch.float32, torch.float16, torch.bfloat16}

# A tensor's global shape and dtype, or None for any other object.
_Spec = tuple[torch.Size, torch.dtype] | None


@dataclasses.dataclass
class _Index:
    """It is stored as a dict, so that no class of ours is in a pickle."""

    specs: dict[str, _Spec]
    bundled: dict[str, list[int] | None]  # The ranks that have each entry, or None for all.
    planner_data: dict[str, Any]


class CheckpointWriter(StorageWriter):
    """A `storage_writer` for `dcp.save` and `dcp.async_save`, which end once it has committed."""

    def __init__(
        self,
        name: str,
        version: int,
        *,
        client: Client | None = None,
        keep: int = 2,
        metadata: Any = None,
        timeout: Seconds = 600.0,
    ) -> None:
        """
        Args:
            name: What a `CheckpointReader` finds it by.
            version: A label, such as the step.
            client: Default: one connection for all of the process's checkpoints.

        `keep`, `metadata` and `timeout` are those of `Client.publish`.
        """
        self._name, self._client = _arguments.text("name", name), client
        self._version = _arguments.integer("version", version, bits=64)
        self._options: dict[str, Any] = dict(keep=keep, metadata=metadata, timeout=timeout)
        self._bundled: list[WriteItem] = []
        self._task: Task[Any] | None = None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        _refuse_id(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidArgument("the ranks must agree on one version; leave use_collectives on")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        """Keeps the bundled items from the planner, which would drop all but one rank's."""
        if not getattr(plan, "usable", True):
            raise InvalidArgument("each save needs its whole plan; leave enable_plan_caching off")
        self._bundled = [item for item in plan.items if _is_bundled(item)]
        return dataclasses.replace(
            plan,
            items=[item for item in plan.items if not _is_bundled(item)],
            storage_data=(
                {item.index.fqn: _spec_of(item) for item in plan.items},
                [item.index.fqn for item in self._bundled],
            ),
        )

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        index, owners = _Index({}, {}, {}), defaultdict(list)
        _check_same_specs([plan.storage_data[0] for plan in plans])
        for rank, plan in enumerate(plans):
            specs, bundled = plan.storage_data
            index.specs |= specs
            index.planner_data |= plan.planner_data if isinstance(plan.planner_data, dict) else {}
            for key in bundled:
                owners[key].append(rank)
        index.bundled = {
            key: None if len(own) == len(plans) else own for key, own in owners.items()
        }
        # A new run for each save, so that nothing of one that failed can join the next.
        run = f"checkpoint-{uuid.uuid4().hex}"
        return [
            dataclasses.replace(
                plan, storage_data=(run, rank, len(plans), None if rank else vars(index))
            )
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        run, rank, size, index = plan.storage_data
        state: dict[str, Any] = defaultdict(Shards)
        for item in plan.items:
            local: Any = planner.resolve_data(item)
            assert item.tensor_data is not None
            shard = Shard(local.detach(), item.tensor_data.size, item.tensor_data.chunk.offsets)
            state[_tensor_name(item.index.fqn)].append(shard)
        bundle = {item.index.fqn: _bytes_of(planner.resolve_data(item)) for item in self._bundled}
        state[_bundle_name(rank)] = _pickled(bundle)
        if index is not None:
            state[_INDEX] = _pickled(index)
        client = self._client or _own_client()
        self._task = client.publish(
            self._name, state, self._version, rank, size, run=run, **self._options
        )
        # DCP reports a failed save on all ranks. The next publish must not raise it again.
        self._task._ignore_error()
        return _finished([])

    def finish(self, metadata: dcp_metadata.Metadata, results: list[list[WriteResult]]) -> None:
        """Only the coordinating rank waits, once all have published. DCP tells the rest."""
        assert self._task is not None
        self._task.wait()


class CheckpointReader(StorageReader):
    """A `storage_reader` for `dcp.load`, under any world size and sharding."""

    def __init__(
        self,
        name: str,
        version: int | Version | None = None,
        *,
        tag: str | None = None,
        client: Client | None = None,
    ) -> None:
        """
        Args:
            name: That of the `CheckpointWriter`.
            version: A `Version`, or a label for its newest. Default: the newest that is whole.
            tag: Instead of `version`: the one that has this tag.
            client: Default: one connection for all of the process's checkpoints.
        """
        self._name, self._label, self._client = _arguments.text("name", name), version, client
        self._tag = tag

    def find(self) -> Version | None:
        """The checkpoint that a load would take now, or None if none has been saved.

        Raises:
            NotFound: There are checkpoints, but none has the version or the tag.
            Unavailable: None is whole.
        """
        client = self._client or _own_client()
        try:
            # Unlike the list, this waits for the holders after the coordinator has restarted.
            newest = client.describe(self._name, self._label, self._tag).version
        except NotFound:
            if (self._label is None and self._tag is None) or not client.versions(self._name):
                return None
            wanted = f"tag {self._tag!r}" if self._label is None else f"version {self._label}"
            raise NotFound(
                f"{self._name!r} has no checkpoint with the {wanted}; list the versions to see "
                "those that it has"
            ) from None
        if newest.unavailable_reason is None:
            return newest
        is_of_one = self._tag is not None or isinstance(self._label, Version)
        for version in reversed([] if is_of_one else client.versions(self._name)):
            if version.unavailable_reason is None and self._label in (None, version.version):
                return version
        raise Unavailable(
            f"no checkpoint of {self._name!r} is whole, since {newest.unavailable_reason}; "
            "bring that node back, or drop the model to start afresh"
        )

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        _refuse_id(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def read_metadata(self) -> dcp_metadata.Metadata:
        if (version := self.find()) is None:
            raise NotFound(f"{self._name!r} has no checkpoint; ask find() before loading")
        self._version = version
        self._index = _Index(**self._unpickled([_INDEX])[0])
        entries = {key: _metadata_of(spec) for key, spec in self._index.specs.items()}
        return dcp_metadata.Metadata(entries, self._index.planner_data)

    def set_up_storage_reader(
        self, metadata: dcp_metadata.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._version.id)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise Mismatch(f"the ranks found different checkpoints of {self._name!r}; load again")
        return [
            dataclasses.replace(plan, storage_data=(rank, len(plans)))
            for rank, plan in enumerate(plans)
        ]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        bundled = [item for item in plan.items if item.storage_index.fqn in self._index.bundled]
        values = self._choose({item.storage_index.fqn for item in bundled}, *plan.storage_data)
        into: dict[str, Shards] = defaultdict(Shards)
        filled = []
        for item in plan.items:
            if (key := item.storage_index.fqn) not in values:
                (shape, dtype), target = self._spec(key), planner.resolve_tensor(item).detach()
                is_direct = dtype == target.dtype or {dtype, target.dtype} <= _CAST_BY_FETCH
                landing = target if is_direct else torch.empty_like(target, dtype=dtype)
                filled.append((item, target, landing))
                into[_tensor_name(key)].append(Shard(landing, shape, item.storage_offsets))
        if into:
            self._fetch(into=into)
        for item, target, landing in filled:
            planner.commit_tensor(item, target if landing is target else target.copy_(landing))
        for item in bundled:
            self._unbundle(item, values[item.storage_index.fqn], planner)
        return _finished(None)

    def _spec(self, key: str) -> tuple[torch.Size, torch.dtype]:
        spec = self._index.specs[key]
        assert spec is not None
        return spec

    def _choose(self, keys: set[str], rank: int, size: int) -> dict[str, bytes]:
        """A rank's own value if it has one, and otherwise the one that all who saved it had."""
        owners = {key: self._index.bundled[key] or range(self._version.size) for key in keys}
        if size == self._version.size:
            owners = {key: [rank] if rank in own else own for key, own in owners.items()}
        ranks = sorted({owner for own in owners.values() for owner in own})
        bundles = dict(zip(ranks, self._unpickled(map(_bundle_name, ranks)), strict=True))
        for key, own in sorted(owners.items()):
            spec = self._index.specs[key]
            is_statistic = spec is not None and spec[1].is_floating_point  # Such as BatchNorm's.
            if not is_statistic and len({bundles[owner][key] for owner in own}) > 1:
                raise Mismatch(
                    f"{key!r} differed among the {self._version.size} ranks that saved it, so rank "
                    f"{rank} of {size} has no value for it; leave it out of the state dict when "
                    "find().size is not the world size"
                )
        return {key: bundles[own[0]][key] for key, own in owners.items()}

    def _unbundle(self, item: ReadItem, data: bytes, planner: LoadPlanner) -> None:
        if item.type == LoadItemType.BYTE_IO:
            planner.load_bytes(item, io.BytesIO(data))
            return
        shape, dtype = self._spec(item.storage_index.fqn)
        target = planner.resolve_tensor(item).detach()
        if data:
            saved = torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
            box = zip(item.storage_offsets, item.lengths, strict=True)
            target.copy_(saved[tuple(slice(start, start + length) for start, length in box)])
        planner.commit_tensor(item, target)

    def _unpickled(self, names: Iterable[str]) -> list[Any]:
        wanted = list(names)
        tensors = self._fetch(names=wanted) if wanted else {}
        return [pickle.loads(tensors[name].numpy()) for name in wanted]

    def _fetch(self, **options: Any) -> Any:
        client = self._client or _own_client()
        return client.fetch(self._name, self._version, applied=False, **options).tensors


@functools.cache
def _client_of(process_id: int, address: str | None) -> Client:
    return connect()


def _own_client() -> Client:
    """It stays open, so that each save reuses the memory of the one that it retires."""
    key = os.getpid(), os.environ.get("FERRY_ADDRESS")
    try:
        _client_of(*key).empty(0, "uint8")
    except Unavailable:  # The daemon may have restarted.
        _client_of.cache_clear()
    return _client_of(*key)


def _refuse_id(checkpoint_id: object) -> None:
    if checkpoint_id is not None:
        raise InvalidArgument(f"checkpoint_id is {checkpoint_id!r}; give only a name and a version")


def _tensor_name(key: str) -> str:
    """With a last part that none of weight sync's rules for names applies to."""
    return key + ".data"


def _bundle_name(rank: int) -> str:
    return f"checkpoint bundle {rank}"


def _spec_of(item: WriteItem) -> _Spec:
    data = item.tensor_data
    return None if data is None else (data.size, data.properties.dtype)


def _is_bundled(item: WriteItem) -> bool:
    if (spec := _spec_of(item)) is None:
        return True
    size: int = math.prod(spec[0]) * spec[1].itemsize
    may_differ = size <= _LARGEST_BUNDLED_BYTES or spec[1] in _INDEX_DTYPES
    return size == 0 or (item.type == WriteItemType.TENSOR and may_differ)


def _check_same_specs(specs_by_rank: list[dict[str, _Spec]]) -> None:
    """A load gives all ranks one description of each entry."""

    def describe(spec: _Spec) -> str:
        return "no tensor" if spec is None else f"{spec[1]}{list(spec[0])}"

    first: dict[str, tuple[int, _Spec]] = {}
    for rank, specs in enumerate(specs_by_rank):
        for key, spec in specs.items():
            other_rank, other = first.setdefault(key, (rank, spec))
            if other != spec:
                raise Mismatch(
                    f"{key!r} is {describe(other)} on rank {other_rank} and {describe(spec)} on "
                    f"rank {rank}, so it could not be loaded; save it as an object, such as its "
                    "tolist(), or under a key for each rank"
                )


def _metadata_of(spec: _Spec) -> dcp_metadata.STORAGE_TYPES:
    """One chunk, so that the planner asks for each local shard whole."""
    if spec is None:
        return dcp_metadata.BytesStorageMetadata()
    shape, dtype = spec
    whole = dcp_metadata.ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)
    return dcp_metadata.TensorStorageMetadata(dcp_metadata.TensorProperties(dtype), shape, [whole])


def _bytes_of(value: torch.Tensor | io.BytesIO) -> bytes:
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu").copy_(
        value.detach().flatten()
    )
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def _pickled(value: object) -> torch.Tensor:
    """Padded, so that the version's layout seldom changes, and its plans are reused."""
    data = bytearray(pickle.dumps(value))
    return torch.frombuffer(data + bytes(-len(data) % 4096), dtype=torch.uint8)


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
