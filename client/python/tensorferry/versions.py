"""A model's versions and readers: listing, tags, rollbacks and waits. See docs/weights.md."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensorferry import _native
from tensorferry._arguments import Seconds, integer, refusal, seconds, text
from tensorferry.errors import InvalidArgument

if TYPE_CHECKING:
    from tensorferry.weights import Fetched


@dataclass(frozen=True)
class Version:
    """A version that has committed. A call that takes `version=` takes this too, for that very one.

    Attributes:
        model: The name that it was published under.
        version: The publisher's label, such as the step.
        serial: Rises with each of the model's commits and rollbacks, also across restarts.
        metadata: What the publisher gave.
        run: The launch of the job that published it.
        size: The number of ranks that published it.
        tensor_count: The number of its tensors.
        nbytes: Their size, with tied ones counted once.
        unavailable_reason: Why it cannot be fetched, if it has lost a shard.
        on_disk: Whether every daemon that holds a part has written that to its --state_dir.
        tags: Its tags, in alphabetical order.
        id: Unique to the version. A rollback changes its serial, and not this.
    """

    model: str
    version: int
    serial: int
    metadata: Any
    run: str
    size: int
    tensor_count: int
    nbytes: int
    unavailable_reason: str | None
    on_disk: bool = False
    tags: tuple[str, ...] = ()
    id: int = field(default=0, repr=False, compare=False)


@dataclass(frozen=True)
class Reader:
    """A live process, or a named part of one, that serves a model.

    Attributes:
        model: The model's name.
        name: What `fetch` was given as `reader`, or "HOST:PID".
        node: The name of its daemon.
        version: The label of the version that it has applied.
        serial: That version's serial.
        lag: The newest version's label less `version`, and at least 1 if that is another commit.
    """

    model: str
    name: str
    node: str
    version: int
    serial: int
    lag: int


class Description(dict[str, tuple[tuple[int, ...], str]]):
    """The shape and the dtype of each of a version's tensors, by name.

    Attributes:
        version: The `Version` that it describes.
        tied: For each tensor that was published in the very memory of another, that one's name.
        files: The size of each of the version's small files, by name.
    """

    version: Version
    tied: dict[str, str]
    files: dict[str, int]


class VersionCalls:
    """The methods of `Client` that list and manage versions.

    Those that are about one version take the newest, or else `version`: a label, which means the
    newest with that label, or a `Version`. Their `timeout` is for a version that is about to
    commit, or to be reported to a restarted coordinator, and for the disks.
    """

    def __init__(self, client: _native.Client) -> None:
        """Use `connect`."""
        self._client = client

    def versions(self, model: str | None = None) -> list[Version]:
        """A model's versions, oldest first, or those of all models in the namespace."""
        name = "" if model is None else text("model", model)
        return [version_of(info) for info in _native.versions(self._client, name)]

    def describe(
        self,
        model: str,
        version: int | Version | None = None,
        tag: str | None = None,
        timeout: Seconds = 600.0,
    ) -> Description:
        """The tensors of the newest version, or of `version` or `tag`, with no fetch."""
        contents = _native.describe(
            self._client, text("model", model), reference(version, tag), seconds("timeout", timeout)
        )
        specs = contents.tensors
        found = Description((spec.name, (tuple(spec.shape), spec.dtype.name)) for spec in specs)
        found.version = version_of(contents.info)
        found.tied = {
            specs[own].name: specs[first].name
            for own, first in enumerate(contents.tied_to)
            if first != own
        }
        found.files = contents.file_sizes
        return found

    def fetch_files(
        self,
        model: str,
        version: int | Version | None = None,
        tag: str | None = None,
        timeout: Seconds = 600.0,
    ) -> dict[str, bytes]:
        """The small files that were published with a version, such as its tokenizer, by name."""
        return _native.fetch_files(
            self._client, text("model", model), reference(version, tag), seconds("timeout", timeout)
        )

    def tag(
        self, model: str, tag: str, version: int | Version | None = None, timeout: Seconds = 600.0
    ) -> Version:
        """Names the newest version, or `version`, and keeps it while newer ones come.

        The tag moves from any version that had it. With --state_dir, this returns once the tag and
        the version are on disk.
        """
        name, which = text("model", model), reference(version, None)
        limit = seconds("timeout", timeout)
        return version_of(_native.tag(self._client, name, text("tag", tag), which, limit))

    def untag(self, model: str, tag: str) -> None:
        """Removes a tag. Its version goes at once, if `keep` newer ones have come."""
        _native.untag(self._client, text("model", model), text("tag", tag))

    def rollback(
        self,
        model: str,
        version: int | Version | None = None,
        tag: str | None = None,
        timeout: Seconds = 600.0,
    ) -> Version:
        """Makes `version` or `tag` the newest, under a new serial, so that followers switch to it.

        Nothing is copied. The trainer is not disturbed, and its next version is newer again. With
        --state_dir, this returns once the rollback and the version are on disk.
        """
        name, which = text("model", model), reference(version, tag)
        return version_of(_native.rollback(self._client, name, which, seconds("timeout", timeout)))

    def wait_for_disk(
        self,
        model: str,
        version: int | Version | None = None,
        tag: str | None = None,
        timeout: Seconds = 600.0,
    ) -> Version:
        """Blocks until every byte of the newest version, or of `version` or `tag`, is on disk."""
        name, which, limit = (
            text("model", model),
            reference(version, tag),
            seconds("timeout", timeout),
        )
        return version_of(_native.wait_for_disk(self._client, name, which, limit))

    def drop(self, model: str, version: int | Version | None = None) -> list[Version]:
        """Frees one `Version`, one label's or all, on every node and with the tags. Returns those.

        Readers keep their bytes. To move them off a bad version, use `rollback`.
        """
        name = text("model", model)
        if isinstance(version, Version):
            _check_model("version", version, name)
            which = version.version, version.serial, version.id
            dropped = _native.drop_only(self._client, name, *which)
        else:
            label = None if version is None else integer("version", version, bits=64)
            dropped = _native.drop(self._client, name, label)
        return [version_of(info) for info in dropped]

    def readers(self, model: str | None = None) -> list[Reader]:
        """A model's live readers on all nodes, by name, or those of all models in the namespace."""
        name = "" if model is None else text("model", model)
        return [_reader_of(reader) for reader in _native.readers(self._client, name)]

    def wait_for_readers(
        self, model: str, serial: int, count: int | None = None, timeout: Seconds = 600.0
    ) -> list[Reader]:
        """Blocks until readers have applied `serial` or a later one, and returns those that have.

        Args:
            count: How many. Default: all that are alive, and at least one.

        Raises:
            Timeout: It names the readers that are behind.
        """
        if count is not None and integer("count", count) < 1:
            raise refusal("count", count, "give 1 or more, or None for all")
        if (number := integer("serial", serial, bits=64)) < 0:
            raise refusal("serial", serial, "give a version's `serial`")
        name, limit = text("model", model), seconds("timeout", timeout)
        found = _native.wait_for_readers(self._client, name, number, int(count or 0), limit)
        return [_reader_of(reader) for reader in found]

    def report_applied(
        self, model: str, applied: Version | Fetched | None, reader: str | None = None
    ) -> None:
        """Says what a reader serves, after `fetch(applied=False)`. With None, it serves nothing."""
        if applied is not None and not hasattr(applied, "serial"):
            raise refusal("applied", applied, "give what fetch returned, a Version, or None")
        _check_model("applied", applied, text("model", model))
        label, serial = (0, 0) if applied is None else (applied.version, applied.serial)
        _native.report_applied(
            self._client, text("model", model), label, serial, reader_name(reader)
        )


def reference(version: int | Version | None, tag: str | None) -> _native.VersionRef:
    which = _native.VersionRef()
    if version is not None and tag is not None:
        raise refusal("tag", tag, "give a version or a tag, and not both")
    if isinstance(version, Version):
        which.id, which.label = version.id, version.version
    elif version is not None:
        which.label = integer("version", version, bits=64)
    elif tag is not None:
        if not text("tag", tag):
            raise refusal("tag", tag, "give a name, or None")
        which.tag = tag
    return which


def reader_name(reader: str | None) -> str:
    if reader is not None and not text("reader", reader):
        raise refusal("reader", reader, "give a name, or None for the default")
    return reader or ""


def version_of(info: _native.VersionInfo) -> Version:
    try:
        metadata = json.loads(info.metadata or "{}")
    except (ValueError, RecursionError):  # Another language's client has written it.
        metadata = info.metadata
    return Version(
        info.model,
        info.version,
        info.serial,
        metadata,
        info.run,
        info.rank_count,
        info.tensor_count,
        info.size_bytes,
        info.unavailable_reason or None,
        info.on_disk,
        tuple(info.tags),
        info.id,
    )


def _check_model(argument: str, version: Version | Fetched | None, model: str) -> None:
    if version is not None and version.model != model:
        raise InvalidArgument(
            f"{argument} is of the model {version.model!r}; give a version of {model!r}"
        )


def _reader_of(own: _native.Reader) -> Reader:
    return Reader(own.model, own.name, own.node, own.version, own.serial, own.lag)
