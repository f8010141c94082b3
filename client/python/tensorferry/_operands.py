"""Tensor arguments of any kind on their way to the C++ client, and results on their way back."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import _arguments, _native, streams
from tensorferry.errors import InvalidArgument
from tensorferry.tensor import (
    DLPACK_CUDA,
    Shard,
    Tensor,
    TensorLike,
    as_numpy,
    as_torch,
    numpy_dtype,
)

Operand = _native.Tensor | _native.Array
PartsLike = TensorLike | Sequence[TensorLike]

_LISTS = (list, tuple)


# Set when the first of PyTorch's tensors is seen, since this package never imports it unasked.
_torch_tensor: Any = None
_torch_export: Any = None


def operand(name: str, value: Any, written: bool = False) -> Operand:
    # Keep the common cases short: every step is slow on the cold CPU caches that a wait leaves.
    kind = type(value)
    try:
        if kind is Tensor:
            return value._handle  # type: ignore[no-any-return]
        if kind is np.ndarray:
            return _native.Array.of(value)
        if kind is _torch_tensor and not (value.is_neg() or value.is_conj() or _is_freed(value)):
            return _native.Array.of(_torch_export(value))
    except (BufferError, RuntimeError):
        pass
    return _unusual_operand(name, value, written)


def parts(
    name: str, value: Any, written: bool = False, splits: Sequence[int] | None = None
) -> _native.Parts:
    if not isinstance(value, _LISTS):
        sizes = [] if splits is None else _arguments.integers(f"{name}'s splits", splits)
        return _native.Parts(operand(name, value, written), sizes)
    if splits is not None:
        raise InvalidArgument(f"{name} is a list; give no splits for it")
    if not value:
        raise InvalidArgument(f"{name} is an empty list; give one tensor for each rank")
    return _native.Parts([operand(f"{name}[{i}]", part, written) for i, part in enumerate(value)])


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == DLPACK_CUDA


def intervals(value: Any) -> _native.Tensor | NDArray[np.int64]:
    if isinstance(value, Tensor):
        return value._handle
    try:
        array = np.asarray(value if hasattr(value, "__len__") else list(value))
        if array.shape in ((0,), (0, 2)):
            return np.empty((0, 2), np.int64)
        if array.shape[1:] == (2,) and array.dtype.kind in "iu":
            return np.require(array, np.int64, ["C_CONTIGUOUS", "ALIGNED"])
    except (TypeError, ValueError):
        pass
    raise _arguments.refusal("intervals", value, "give pairs of integers, or an [n, 2] int64 array")


def local(value: TensorLike) -> Any:
    """The plain tensor inside a `Shard` or one of PyTorch's wrappers."""
    if isinstance(value, Shard):
        return local(value.local)
    return _unwrap_torch(value) if is_torch(value) else value


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def empty_like(
    example: TensorLike, shape: list[int] | None = None, dtype: _native.DType | None = None
) -> Any:
    """A new tensor of PyTorch or NumPy, or None if the example is of another kind."""
    plain = local(example)
    if is_torch(plain):
        chosen = None if dtype is None else getattr(sys.modules["torch"], dtype.name)
        return plain.new_empty(plain.shape if shape is None else shape, dtype=chosen)
    if isinstance(plain, np.ndarray):
        chosen = plain.dtype.newbyteorder("=") if dtype is None else numpy_dtype(dtype)
        return np.empty(plain.shape if shape is None else shape, chosen)
    return None


def of_kind(example: TensorLike, result: Tensor | _native.Array) -> Any:
    """The result as a tensor of PyTorch or NumPy, if the example is one. Otherwise unchanged."""
    plain = local(example)
    if is_torch(plain):
        return result.torch() if isinstance(result, Tensor) else as_torch(result)
    if isinstance(plain, np.ndarray):
        return result.numpy() if isinstance(result, Tensor) else as_numpy(result)
    return result


def _unusual_operand(name: str, value: TensorLike, written: bool) -> Operand:
    if isinstance(value, Tensor):
        return value._handle
    if isinstance(value, Shard):
        return operand(name, value.local, written)
    try:
        if is_torch(value):
            return _from_torch(value, written)
        if isinstance(value, np.ndarray):
            return _from_numpy(value, written)
        if hasattr(value, "__dlpack__"):
            return _from_dlpack(value)
    except InvalidArgument as error:
        raise InvalidArgument(f"{name} is refused: {error}") from None
    raise _arguments.refusal(name, value, "give a tensor, or any array that has __dlpack__")


def _from_dlpack(value: Any) -> _native.Array:
    kind, gpu = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (None, 0)
    if kind != DLPACK_CUDA:
        return _native.Array.of(value)
    # The array's library makes our stream wait for its own. DLPack numbers the default stream 1.
    return _native.Array.of(value.__dlpack__(stream=streams.current(gpu) or 1))


def _is_freed(tensor: Any) -> bool:
    """FSDP frees storage and keeps the shape. The pointer is then the offset from null."""
    return bool(tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize)


def _unwrap_torch(tensor: Any) -> Any:
    """Unwraps the subclasses that have no memory of their own, and export a null pointer."""
    if hasattr(tensor, "trigger_wait"):  # AsyncCollectiveTensor.
        return _unwrap_torch(tensor.trigger_wait())
    if hasattr(tensor, "_local_tensor"):  # DTensor.
        return _unwrap_torch(tensor._local_tensor)
    return tensor


def _from_torch(tensor: Any, written: bool) -> _native.Array:
    global _torch_tensor, _torch_export
    torch = sys.modules["torch"]
    _torch_tensor, _torch_export = torch.Tensor, torch.utils.dlpack.to_dlpack
    tensor = _unwrap_torch(tensor)
    kind = type(tensor)
    try:
        _check_is_dense(tensor, torch)
        if tensor.is_conj() or tensor.is_neg():
            if written:
                raise InvalidArgument("it is a conjugate or negative view; write to its base")
            tensor = tensor.detach().resolve_conj().resolve_neg()
        if tensor.numel() > 0 and _is_freed(tensor):
            if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise InvalidArgument(
                    f"it is a {kind.__name__}, a subclass with no memory of its own; give the "
                    "plain tensors in it, or dequantize it"
                )
            raise InvalidArgument("its storage has been freed; give a tensor that has its memory")
        capsule = _torch_export(tensor)
    except InvalidArgument:
        raise
    except Exception as error:  # A subclass may raise anything, from any method.
        raise InvalidArgument(
            f"PyTorch cannot export this {kind.__name__} ({error}); give a plain, dense tensor"
        ) from None
    return _native.Array.of(capsule)


def _check_is_dense(tensor: Any, torch: Any) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise InvalidArgument("it is a lazy module's, and has no values yet; run the module once")
    if tensor.is_meta:
        raise InvalidArgument("it is on meta, and so has no values; materialize or load it first")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise InvalidArgument(f"it is on {tensor.device}; copy it to the CPU or a CUDA device")
    if tensor.is_quantized:
        raise InvalidArgument(f"it is quantized, as {tensor.dtype}; give its dequantize()")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InvalidArgument("it is sparse or nested; give a plain, dense tensor")


def _from_numpy(array: NDArray[Any], written: bool) -> _native.Array:
    dtype = array.dtype
    if dtype.isbuiltin == 2 and dtype.name in _arguments.ML_DTYPES:  # NumPy cannot export these.
        bits = _native.Array.of(array.view(f"u{dtype.itemsize}"))
        return bits.view(_arguments.DTYPES[dtype.name])
    if dtype.kind not in "biufc":
        raise InvalidArgument(f"its dtype is {dtype}; give numbers")
    if not dtype.isnative or any(stride % dtype.itemsize for stride in array.strides):
        if written:
            raise InvalidArgument("it is byte-swapped, or a packed record's field; write to a copy")
        array = array.astype(dtype.newbyteorder("="), order="C")
    return _native.Array.of(array)
