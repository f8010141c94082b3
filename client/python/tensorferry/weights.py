"""Publishing and fetching weights. docs/weight-rules.md has the rules."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tensorferry import _arguments, _event_loop, _launch, _native, _state_dict
from tensorferry._arguments import DTypeLike, Seconds, integer, refusal, text
from tensorferry._dtensor import Places
from tensorferry._fetched_tensor import FetchedTensor
from tensorferry.errors import InvalidArgument
from tensorferry.group import Group
from tensorferry.layouts import Layout
from tensorferry.task import Task
from tensorferry.tensor import Tensor
from tensorferry.versions import Version, VersionCalls, reader_name, reference, version_of

_QUANTIZATIONS = {
    None: _native.Quantization.none,
    "fp8": _native.Quantization.fp8,
    "fp8_block": _native.Quantization.fp8_block,
}


class Fetched:
    """What `Client.fetch` has got.

    Its tensors never change. The daemon keeps them until this is closed and they have all gone.

    Attributes:
        model: The name that it was published under.
        version: The publisher's label, such as the step.
        serial: Give it as `newer_than` to wait for the next version.
        metadata: What the publisher gave.
        run: The launch of the job that published it.
        bytes_received: From other daemons, for this call.
    """

    def __init__(
        self, fetched: _native.Fetched, into: Mapping[str, Any] | None, is_local: bool
    ) -> None:
        """Use `Client.fetch`."""
        info = version_of(fetched.info)
        self.model: str = info.model
        self.version: int = info.version
        self.serial: int = info.serial
        self.metadata: Any = info.metadata
        self.run: str = info.run
        self.bytes_received: int = fetched.bytes_received
        self._into = into
        self._tensors: dict[str, Tensor] | None = None
        if into is None:
            self._tensors = {
                name: FetchedTensor(view, is_local) for name, view in fetched.tensors()
            }

    @property
    def tensors(self) -> Mapping[str, Any]:
        """`into`, or else a `Tensor` for each name, which `load_state_dict` takes too.

        On the CPU those are shared, and read-only.
        """
        if self._into is not None:
            return self._into
        if self._tensors is None:
            raise InvalidArgument(f"{self!r} has been closed; take its tensors before that")
        return self._tensors

    def close(self) -> None:
        """Releases the fetched tensors. Any that the program still holds stay valid."""
        self._tensors = None

    def __enter__(self) -> Fetched:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorferry.Fetched version {self.version}, serial {self.serial}>"


class WeightSync(VersionCalls):
    """The methods of `Client` that publish and fetch weights."""

    def __init__(self, client: _native.Client) -> None:
        """Use `connect`."""
        super().__init__(client)
        self._places = Places()

    def publish(
        self,
        model: str,
        state_dict: Mapping[str, Any],
        version: int,
        rank: int = 0,
        size: int = 1,
        layout: Layout | None = None,
        dtype: DTypeLike = None,
        device: str = "cpu",
        keep: int = 2,
        run: str | None = None,
        metadata: Any = None,
        timeout: Seconds = 600.0,
        per_rank: Iterable[str] = (),
        files: Mapping[str, bytes | str] | None = None,
    ) -> Task[Version]:
        """Copies this rank's part of a version into the daemon, and returns.

        The task gives the `Version` once that has committed, which takes all `size` ranks. It need
        not be waited for.

        Args:
            state_dict: Each value is a DTensor, a ShardedTensor, a `Shard`, or a whole tensor.
            version: A label, such as the step. Versions are ordered by their commits.
            layout: If given, `state_dict` has this layout's buffers for the rank.
            dtype: Casts the floating-point tensors of two or more dimensions as they are copied,
                except for FP8 and its scales. Or a dict from patterns of names to dtypes, or to
                None for no cast. The last that matches counts, and "*" is as a plain dtype.
            device: Where that copy is made. From a GPU, the daemon takes it on to the host.
            keep: How many versions stay.
            run: Only shards of one run combine, and a new run fences the earlier ones.
            metadata: For readers: anything that JSON can hold.
            timeout: For the other ranks.
            per_rank: Patterns of the tensors that may differ between ranks, such as BatchNorm's
                statistics. Readers get the lowest rank's. In a pattern, * stands for any text.
            files: Small files by name, such as "tokenizer.json", for `fetch_files` and `ferry
                export`. It is enough that one rank gives them.
        """
        options = _native.PublishOptions()
        _set_common(options, layout, dtype, device, timeout)
        options.version = integer("version", version, bits=64)
        options.rank, options.size = integer("rank", rank), integer("size", size)
        options.keep = integer("keep", keep)
        options.per_rank = _patterns("per_rank", per_rank)
        options.run = "" if run is None else text("run", run)
        options.metadata = "" if metadata is None else _as_json(metadata)
        for name, data in _files(files).items():
            options.add_file(name, data)
        _launch.identify(options)
        state = _state_dict.convert("state_dict", state_dict, self._places, written=False)
        return _version_task(_native.publish(self._client, text("model", model), state, options))

    def fetch(
        self,
        model: str,
        version: int | Version | None = None,
        newer_than: int | None = None,
        names: Iterable[str] | None = None,
        into: Mapping[str, Any] | None = None,
        layout: Layout | None = None,
        rank: int | None = None,
        dtype: DTypeLike = None,
        device: str | None = None,
        quantize: str | None = None,
        group: Group | None = None,
        timeout: Seconds = 600.0,
        ignore: Iterable[str] = (),
        *,
        tag: str | None = None,
        reader: str | None = None,
        applied: bool = True,
    ) -> Fetched:
        """Gets the newest version, once this node has a whole and verified copy of it.

        With neither `into` nor `layout`, it gets whole tensors.

        Args:
            version: The newest with this label, or that very `Version`.
            newer_than: A serial. This waits for a later commit; 0 waits for the first.
            names: Only these tensors.
            into: A state dict as `publish` takes, to fill in place. After an error it is unchanged.
            layout: The tensors are this layout's buffers for `rank`, by default the group's.
                Without `names`, it must have a place for every published tensor.
            dtype: Of the floating-point results, as in `publish`. Default: as published.
            device: Of the results. Default: "cpu".
            quantize: "fp8_block" converts the linear weights, and adds a NAME_scale_inv for each
                block of 128 by 128. "fp8" adds a NAME_scale for each matrix, or for each part of
                one that vLLM fuses.
            group: All its ranks make this call, and get the same version, or all an error.
            timeout: For a version to come, and for the group's other ranks.
            ignore: Patterns of the tensors to leave out: those that `layout` or `into` has no
                place for, or with neither, any. In a pattern, * stands for any text.
            tag: Instead of `version`: the one that has this tag.
            reader: The name under which `readers` shows the version. Default: "HOST:PID".
            applied: False if this process will not serve the result, or only later, when it calls
                `report_applied`. Otherwise it is a reader of the version until its next fetch.
        """
        name, options = self._request(
            model,
            version,
            newer_than,
            names,
            into,
            layout,
            rank,
            dtype,
            device,
            quantize,
            group,
            timeout,
            ignore,
            tag,
            reader,
            applied,
        )
        return Fetched(_native.fetch(self._client, name, options), into, self._client.is_local)

    async def fetch_async(
        self,
        model: str,
        version: int | Version | None = None,
        newer_than: int | None = None,
        names: Iterable[str] | None = None,
        into: Mapping[str, Any] | None = None,
        layout: Layout | None = None,
        rank: int | None = None,
        dtype: DTypeLike = None,
        device: str | None = None,
        quantize: str | None = None,
        group: Group | None = None,
        timeout: Seconds = 600.0,
        ignore: Iterable[str] = (),
        *,
        tag: str | None = None,
        reader: str | None = None,
        applied: bool = True,
    ) -> Fetched:
        """`fetch` for asyncio. It waits for the version and the transfer on no thread.

        Once a cancellation is raised, `into` is either filled or untouched, and stays so.
        """
        name, options = self._request(
            model,
            version,
            newer_than,
            names,
            into,
            layout,
            rank,
            dtype,
            device,
            quantize,
            group,
            timeout,
            ignore,
            tag,
            reader,
            applied,
        )
        started = _native.AsyncFetch(self._client, name, options)
        fetched = await _event_loop.finish(started, is_of_group=group is not None)
        return Fetched(fetched, into, self._client.is_local)

    def prefetch(
        self,
        model: str,
        version: int | Version | None = None,
        newer_than: int | None = None,
        names: Iterable[str] | None = None,
        into: Mapping[str, Any] | None = None,
        layout: Layout | None = None,
        rank: int | None = None,
        dtype: DTypeLike = None,
        device: str | None = None,
        quantize: str | None = None,
        group: Group | None = None,
        timeout: Seconds = 600.0,
        ignore: Iterable[str] = (),
        *,
        tag: str | None = None,
        reader: str | None = None,
        applied: bool = True,
    ) -> Task[Version]:
        """Brings to this node, in the background, what `fetch` with these arguments would get.

        It writes nothing to `into`, waits for no other rank, and makes this process no reader.
        """
        name, options = self._request(
            model,
            version,
            newer_than,
            names,
            into,
            layout,
            rank,
            dtype,
            device,
            quantize,
            group,
            timeout,
            ignore,
            tag,
            reader,
            applied,
        )
        return _version_task(_native.prefetch(self._client, name, options))

    def _request(
        self,
        model: str,
        version: int | Version | None,
        newer_than: int | None,
        names: Iterable[str] | None,
        into: Mapping[str, Any] | None,
        layout: Layout | None,
        rank: int | None,
        dtype: DTypeLike,
        device: str | None,
        quantize: str | None,
        group: Group | None,
        timeout: Seconds,
        ignore: Iterable[str],
        tag: str | None,
        reader: str | None,
        applied: bool,
    ) -> tuple[str, _native.FetchOptions]:
        try:
            name = text("model", model)
            options = _fetch_options(newer_than, names, layout, rank, quantize, ignore)
            _set_common(options, layout, dtype, device, timeout)
            which = reference(version, tag)
            options.version, options.tag, options.id = which.label, which.tag, which.id
            options.reader, options.applied = reader_name(reader), bool(applied)
            if into is not None:
                options.set_into(_state_dict.convert("into", into, self._places, written=True))
        except InvalidArgument as error:  # The group's other ranks must hear of it.
            name, options = "", _native.FetchOptions()
            options.refusal = str(error).encode(errors="replace").decode()
        options.group = _slot_of(group)
        return name, options


def _version_task(task: _native.Task) -> Task[Version]:
    return Task(task, lambda: version_of(_native.version_of(task)))


def _set_common(
    options: _native.PublishOptions | _native.FetchOptions,
    layout: Layout | None,
    dtype: DTypeLike,
    device: str | None,
    timeout: Seconds,
) -> None:
    if layout is not None:
        if not isinstance(layout, Layout):
            raise refusal("layout", layout, "give what tensorferry.layout returns")
        options.layout = layout._layout
    if isinstance(dtype, Mapping):
        # Wherever "*" stands, it is the default for the rest.
        for pattern, choice in sorted(dtype.items(), key=lambda item: item[0] != "*"):
            chosen = None if choice is None else _arguments.dtype(choice)
            options.choose_dtype(text("a key of dtype", pattern), chosen)
    elif dtype is not None:
        options.dtype = _arguments.dtype(dtype)
    options.device = _arguments.device(device or "cpu")
    options.set_timeout(_arguments.seconds("timeout", timeout))


def _fetch_options(
    newer_than: int | None,
    names: Iterable[str] | None,
    layout: Layout | None,
    rank: int | None,
    quantize: str | None,
    ignore: Iterable[str],
) -> _native.FetchOptions:
    options = _native.FetchOptions()
    options.ignore = _patterns("ignore", ignore)
    if newer_than is not None:
        options.newer_than = max(integer("newer_than", newer_than, bits=64), 0)
    if rank is not None:
        options.rank = integer("rank", rank)
    if names is not None:
        is_list = isinstance(names, Iterable) and not isinstance(names, str)
        options.names = [text("a name", name) for name in names] if is_list else []
        if not options.names:
            raise refusal("names", names, "give a list of some, or None for all")
    if not isinstance(quantize, str | None) or quantize not in _QUANTIZATIONS:
        raise refusal("quantize", quantize, 'give "fp8", "fp8_block" or None')
    options.quantize = _QUANTIZATIONS[quantize]
    if layout is not None and quantize is not None:
        layout._check_allows(quantize)
    return options


def _patterns(name: str, patterns: Iterable[str] | None) -> list[str]:
    if isinstance(patterns, str) or not isinstance(patterns, Iterable | None):
        raise refusal(name, patterns, "give a list of patterns, in which * stands for any text")
    return [text(f"a pattern of {name}", pattern) for pattern in patterns or ()]


def _files(files: Mapping[str, bytes | str] | None) -> dict[str, bytes]:
    if not isinstance(files, Mapping | None):
        raise refusal("files", files, "give a dict from names to bytes or text")
    return {
        text("a key of files", name): bytes(data)
        if isinstance(data, bytes | bytearray | memoryview)
        else text(f"files[{name!r}]", data).encode()
        for name, data in (files or {}).items()
    }


def _slot_of(group: Group | None) -> _native.Group | None:
    if group is not None and not isinstance(group, Group):
        raise refusal("group", group, "give what Client.group returns")
    return None if group is None else group._slot


def _as_json(metadata: Any) -> str:
    try:
        return json.dumps(metadata)
    except (TypeError, ValueError) as error:
        raise refusal("metadata", metadata, f"give what JSON can hold ({error})") from None
