"""Checks that plain arguments can be sent. The daemon validates their meaning."""

import operator
import os
import reprlib
import sys
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, SupportsFloat, SupportsIndex

import numpy as np

from tensorferry import _native
from tensorferry.errors import InvalidArgument

Seconds = float | timedelta
ShapeLike = SupportsIndex | Iterable[SupportsIndex]
PathLike = str | os.PathLike[str]
DTypeLike = Any  # A name, or a PyTorch or NumPy dtype.

DTYPES = dict(_native.DType.__members__)
# NumPy has these only through the package ml_dtypes.
ML_DTYPES = {name for name in DTYPES if name.startswith(("bfloat", "float8"))}
_SCALARS = (np.generic, bool, int, float, complex)
_REDUCTIONS = dict(_native.Reduction.__members__)
_FP8_FORMATS = {
    "e4m3": _native.DType.float8_e4m3fn,
    "e5m2": _native.DType.float8_e5m2,
    "e4m3fnuz": _native.DType.float8_e4m3fnuz,
    "e5m2fnuz": _native.DType.float8_e5m2fnuz,
}


def refusal(name: str, value: object, remedy: str) -> InvalidArgument:
    return InvalidArgument(f"{name} is {reprlib.repr(value)}; {remedy}")


def integer(name: str, value: SupportsIndex, bits: int = 32) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise refusal(name, value, "give an integer") from None
    if number.bit_length() >= bits:
        raise refusal(name, value, f"give an integer that fits in {bits} bits")
    return number


def path(name: str, value: PathLike) -> bytes:
    if isinstance(value, str | os.PathLike) and b"\0" not in os.fsencode(value):
        return os.fsencode(value)
    raise refusal(name, value, "give a file's path")


def integers(name: str, values: ShapeLike) -> list[int]:
    is_sequence = isinstance(values, Iterable) and getattr(values, "ndim", 1) > 0
    listed: Any = values if is_sequence else (values,)
    return [integer(f"{name}[{i}]", value, bits=64) for i, value in enumerate(listed)]


def number(name: str, value: SupportsFloat) -> float:
    if not isinstance(value, SupportsFloat):
        raise refusal(name, value, "give a number")
    return float(value)


def seconds(name: str, value: Seconds) -> float:
    amount = value.total_seconds() if isinstance(value, timedelta) else number(name, value)
    if not amount >= 0:
        raise refusal(name, value, "give 0 or more seconds")
    return amount


def text(name: str, value: str) -> str:
    try:
        str.encode(value)
    except (TypeError, UnicodeError):
        raise refusal(name, value, "give a str that is valid Unicode") from None
    return value


def device(value: object) -> str:
    """A bare "cuda" is PyTorch's current GPU, if the program has imported PyTorch."""
    name, torch = text("device", str(value)), sys.modules.get("torch")
    if name == "cuda" and torch is not None and torch.cuda.is_available():
        return f"cuda:{torch.cuda.current_device()}"
    return name


def dtype(value: DTypeLike) -> _native.DType:
    if isinstance(value, np.dtype) or isinstance(value, type) and issubclass(value, _SCALARS):
        name = np.dtype(value).name
    else:
        name = str(value).removeprefix("torch.")
    if name not in DTYPES:
        raise refusal("the dtype", value, "use one of: " + ", ".join(DTYPES))
    return DTYPES[name]


def reduction(value: str) -> _native.Reduction:
    if isinstance(value, str) and value in _REDUCTIONS:
        return _REDUCTIONS[value]
    raise refusal("op", value, "use one of: " + ", ".join(_REDUCTIONS))


def fp8_format(value: str) -> _native.DType:
    if isinstance(value, str) and value in _FP8_FORMATS:
        return _FP8_FORMATS[value]
    raise refusal("format", value, "use one of: " + ", ".join(_FP8_FORMATS))


def scaling(axis: int | None, block: tuple[int, int] | None) -> _native.Scaling:
    sizes = None if block is None else integers("block", block)
    if sizes is not None and len(sizes) != 2:
        raise refusal("block", block, "give its rows and columns, like (128, 128)")
    return _native.Scaling(None if axis is None else integer("axis", axis), sizes)
