"""What a call may raise."""

from collections.abc import Iterable


class Error(RuntimeError):
    """The base of all Tensorferry's errors.

    Attributes:
        ranks: The ranks that a `Mismatch`, `PeerLost` or `Timeout` blames.
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class InvalidArgument(Error, ValueError):
    """The call was refused, and nothing has changed."""


class Mismatch(Error):
    """Ranks made different calls. No output has changed, and the group is still usable."""


class PeerLost(Error):
    """A rank has left or died, or its daemon is lost. The group has ended."""


class Timeout(Error, TimeoutError):
    """A deadline has passed. If it was a collective's, the group has ended."""


class Cancelled(Error):
    """The task was cancelled."""


class OutOfMemory(Error):
    """The daemon's memory limit, or one of its other limits, is reached."""


class NotFound(Error):
    """There is no such version or tag, or the tensor has been freed, or the group closed."""


class AlreadyExists(Error):
    """A live client has this rank slot in the group."""


class Unavailable(Error):
    """There is no such daemon, device or backend, or the client has ended."""


class PermissionDenied(Error):
    """The token is missing or wrong, or the daemon is another user's."""


class DataLoss(Error):
    """What arrived is not what was sent."""


_BY_GRPC_CODE: dict[int, type[Error]] = {
    1: Cancelled,
    3: InvalidArgument,
    4: Timeout,
    5: NotFound,
    6: AlreadyExists,
    7: PermissionDenied,
    8: OutOfMemory,
    9: Mismatch,
    10: PeerLost,
    14: Unavailable,
    15: DataLoss,
}


def _from_status(code: int, message: bytes, ranks: list[int]) -> Error:
    """Called by the native module."""
    return _BY_GRPC_CODE.get(code, Error)(message.decode(errors="backslashreplace"), ranks)


def _by_name(name: str) -> type[Error]:
    """For an error that another process has reported."""
    return next((kind for kind in _BY_GRPC_CODE.values() if kind.__name__ == name), Error)
