"""Tensors in the daemon, and their place in a larger one."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensorferry import _arguments, _native
from tensorferry.errors import InvalidArgument

if TYPE_CHECKING:
    from torch import Tensor as TorchTensor

DLPACK_CPU, DLPACK_CUDA = 1, 2


class Tensor:
    """A dense, row-major tensor that the daemon holds. Ops use it with no copy.

    It is freed by `free`, or when this object and its views have all gone. A view keeps its bytes
    even after that, and after the client has closed.
    """

    __slots__ = ("_handle", "_is_local", "__weakref__")

    def __init__(self, handle: _native.Tensor, is_local: bool) -> None:
        """Use `Client.empty`, `Client.zeros` or `Client.tensor`."""
        self._handle = handle
        self._is_local = is_local

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension."""
        return tuple(self._handle.shape)

    @property
    def dtype(self) -> str:
        """PyTorch's name for the dtype, such as "bfloat16"."""
        return self._handle.dtype.name

    @property
    def device(self) -> str:
        """Where the bytes are: "cpu", or "cuda:N" in this process's numbering."""
        return self._handle.device

    @property
    def shard(self) -> Shard | None:
        """Its place in a larger tensor, if it was made from a `Shard`."""
        place = self._handle.shard
        if place is None:
            return None
        return Shard(self, tuple(place.global_shape), tuple(place.offset))

    @property
    def nbytes(self) -> int:
        """The size of all elements together."""
        return self._handle.nbytes

    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self._handle.shape)

    def free(self) -> None:
        """Frees it now. Repeating this is harmless."""
        self._handle.free()

    def to_(self, device: str) -> Tensor:
        """Moves it to another device, and returns this same object."""
        self._handle.to(_arguments.device(device))
        return self

    def torch(self) -> TorchTensor:
        """A view, or a copy on the CPU if the daemon is remote.

        This waits for earlier ops on the tensor. Wait for later ones before using the view again.
        """
        return as_torch(self._handle.view() if self._is_local else self._handle.copy())

    def numpy(self) -> NDArray[Any]:
        """Like `torch`, but a copy if it is on a GPU. bfloat16 and FP8 need ml_dtypes."""
        in_reach = self._is_in_host_reach()
        array = as_numpy(self._handle.view() if in_reach else self._handle.copy())
        if in_reach and self._handle.read_only:
            array.flags.writeable = False
        return array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        converts = dtype is not None and np.dtype(dtype) != array.dtype
        if copy is False and (converts or not self._is_in_host_reach()):
            raise InvalidArgument(f"{self!r} cannot be converted without a copy; allow one")
        return array.astype(dtype or array.dtype, copy=bool(copy))

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        # No stream need wait, since a view comes only once the ops on the tensor have ended.
        own = self.__dlpack_device__()
        wanted = dl_device or own
        copies = copy or wanted != own or not self._is_local
        if copies and wanted != (DLPACK_CPU, 0):
            raise BufferError(f"{self!r} cannot be copied to the device {wanted}")
        if copies and copy is False:
            raise BufferError(f"{self!r} is remote or on another device, and can only be copied")
        exported: Any = (self._handle.copy() if copies else self._handle.view()).export()
        return exported.__dlpack__(max_version=max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, _, number = self.device.partition(":")
        return (DLPACK_CUDA, int(number)) if self._is_local and kind == "cuda" else (DLPACK_CPU, 0)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} belongs to its client; pickle its numpy() or torch()")

    def __repr__(self) -> str:
        return f"<tensorferry.Tensor {self.dtype}{list(self.shape)} on {self.device}>"

    def _is_in_host_reach(self) -> bool:
        return self._is_local and self.device == "cpu"


@dataclass(frozen=True, eq=False)
class Shard:
    """A tensor that is the box at `offset` of a larger one. Ops work on `local`.

    Attributes:
        local: The part that this rank has.
        global_shape: That of the larger tensor.
        offset: Where `local` starts in that.
    """

    local: TensorLike
    global_shape: Sequence[int]
    offset: Sequence[int]


class SupportsDLPack(Protocol):
    """A tensor of PyTorch, NumPy or any other library."""

    def __dlpack__(self) -> Any: ...


TensorLike: TypeAlias = Tensor | Shard | SupportsDLPack
"""Any tensor argument. It may have any strides."""


def as_torch(array: _native.Array) -> TorchTensor:
    exported: Any = array.export()
    # Pass a capsule, or PyTorch would ask the array to synchronize with a stream.
    return importlib.import_module("torch").from_dlpack(exported.__dlpack__())


def as_numpy(array: _native.Array) -> NDArray[Any]:
    dtype = numpy_dtype(array.dtype)
    if array.dtype.name not in _arguments.ML_DTYPES:
        return np.asarray(array.export())
    return np.asarray(array.export(as_unsigned=True)).view(dtype)


def numpy_dtype(dtype: _native.DType) -> np.dtype[Any]:
    if dtype is _native.DType.float4_e2m1fn_x2:
        raise InvalidArgument(f"NumPy has no {dtype.name}, with two values to a byte; use torch()")
    try:
        if dtype.name in _arguments.ML_DTYPES:
            importlib.import_module("ml_dtypes")  # It registers their names.
    except ImportError:
        raise InvalidArgument(
            f"NumPy has no {dtype.name}; install ml_dtypes, or use torch()"
        ) from None
    return np.dtype(dtype.name)
