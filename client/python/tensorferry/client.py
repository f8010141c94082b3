"""Connecting, and the ops that need no group."""

from __future__ import annotations

import json
import math
import sys
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from tensorferry import _arguments, _native, _operands, _programs, transfers
from tensorferry._arguments import DTypeLike, PathLike, Seconds, ShapeLike
from tensorferry.group import Group
from tensorferry.layouts import Layout
from tensorferry.tensor import Shard, Tensor, TensorLike
from tensorferry.weights import WeightSync

Out = TypeVar("Out", bound=TensorLike)


def connect(
    address: str | None = None,
    token: str | None = None,
    namespace: str | None = None,
    *,
    tls_ca: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
) -> Client:
    """Connects to a daemon.

    Args:
        address: "unix:PATH" or "HOST:PORT". Default: $FERRY_ADDRESS, or else this user's daemon on
            this node, which is started if need be, and exits a minute after its last client
            unless it holds published weights.
        token: For "HOST:PORT". Default: the contents of $FERRY_TOKEN_FILE.
        namespace: Keeps the group and model names of different jobs apart.
        tls_ca: For "HOST:PORT". Use TLS, and trust this PEM file. Default: $FERRY_TLS_CA.
        tls_cert: This client's certificate, if the daemon wants one. Default: $FERRY_TLS_CERT.
        tls_key: Its key. Default: $FERRY_TLS_KEY.
    """
    return Client(
        _native.Client.connect(
            "" if address is None else _arguments.text("address", address),
            "" if token is None else _arguments.text("token", token),
            "" if namespace is None else _arguments.text("namespace", namespace),
            _programs.DAEMON,
            _programs.as_entries(_programs.daemon_variables()),
            b"" if tls_ca is None else _arguments.path("tls_ca", tls_ca),
            b"" if tls_cert is None else _arguments.path("tls_cert", tls_cert),
            b"" if tls_key is None else _arguments.path("tls_key", tls_key),
        )
    )


@dataclass(frozen=True)
class Topology:
    """A job's degrees of pipeline, tensor and data parallelism.

    Attributes:
        pp: The number of pipeline stages.
        tp: The ranks that share each stage's tensors.
        dp: The replicas.
    """

    pp: int = 1
    tp: int = 1
    dp: int = 1


class Client(WeightSync):
    """One client of one daemon. Any thread may use it, but not a forked child.

    Ops block until they have ended, and one that is refused changes nothing. Results are of the
    input's kind if that is PyTorch or NumPy, and otherwise a `Tensor`.
    """

    @property
    def is_local(self) -> bool:
        """Whether this process shares the daemon's memory."""
        return self._client.is_local

    def status(self) -> dict[str, Any]:
        """The daemon's clients, memory, groups and cluster. proto/node.proto has the fields."""
        return dict(json.loads(self._client.status_as_json()))

    def empty(self, shape: ShapeLike, dtype: DTypeLike, device: str = "cpu") -> Tensor:
        """A new tensor in the daemon, with any contents."""
        return self._wrap(self._client.empty(*_description(shape, dtype, device)))

    def zeros(self, shape: ShapeLike, dtype: DTypeLike, device: str = "cpu") -> Tensor:
        """A new tensor in the daemon, filled with zeros."""
        return self._wrap(self._client.zeros(*_description(shape, dtype, device)))

    def tensor(self, array: TensorLike, device: str | None = None) -> Tensor:
        """A new tensor in the daemon, with a copy of `array`, and its place if it is a `Shard`.

        By default it is on the array's device.
        """
        shard = array.shard if isinstance(array, Tensor) else array
        place = None
        if isinstance(shard, Shard):
            place = _native.Shard(
                _arguments.integers("global_shape", shard.global_shape),
                _arguments.integers("offset", shard.offset),
            )
        source = _operands.operand("array", array)
        options = _native.TensorOptions(_arguments.device(device or source.device), place)
        if isinstance(source, _native.Array):
            return self._wrap(self._client.from_array(source, options))
        copy = self._client.empty(source.shape, source.dtype, options)
        self._client.copy(source, copy)
        return self._wrap(copy)

    def move(self, src: TensorLike, dst: TensorLike) -> None:
        """Copies with broadcasting and casting, as `torch.Tensor.copy_` does.

        A `Tensor` or a PyTorch tensor is then left with shape (0,), unless it is `dst` itself.
        """
        source = _operands.operand("src", src)
        destination = _operands.operand("dst", dst, written=True)
        if isinstance(source, _native.Tensor):
            self._client.move(source, destination)
            return
        self._client.copy(source, destination)
        moved = _operands.local(src)
        if _operands.is_torch(moved) and moved is not _operands.local(dst):
            moved.data = moved.new_empty(0)

    @overload
    def slice_intervals(self, src: TensorLike, intervals: Any, out: Out) -> Out: ...
    @overload
    def slice_intervals(self, src: Tensor, intervals: Any, out: None = None) -> Tensor: ...
    @overload
    def slice_intervals(self, src: TensorLike, intervals: Any, out: None = None) -> Any: ...

    def slice_intervals(
        self, src: TensorLike, intervals: Any, out: TensorLike | None = None
    ) -> Any:
        """Packs ranges of `src` back to back, in the order given, in `out` or a new 1-d tensor.

        `intervals` are pairs (start, end) that count elements in row-major order, or an [n, 2]
        int64 array of them. A list that is used often is best kept in a `Tensor`.
        """
        source, bounds = _operands.operand("src", src), self._intervals(intervals)
        if out is not None:
            destination = _operands.operand("out", out, written=True)
            self._client.slice_intervals_into(source, bounds, destination)
            return out
        packed = self._client.slice_intervals(source, bounds)
        if isinstance(packed, _native.Tensor):
            return self._wrap(packed)
        result = _operands.of_kind(src, packed)
        if result is packed:
            return self._wrap(self._client.from_array(packed, _native.TensorOptions(packed.device)))
        return result

    def set_intervals(self, src: TensorLike, dst: TensorLike, intervals: Any) -> None:
        """Writes the packed `src` to ranges of `dst`, which must not overlap."""
        self._client.set_intervals(
            _operands.operand("src", src),
            _operands.operand("dst", dst, written=True),
            self._intervals(intervals),
        )

    def convert_fp8(
        self,
        src: TensorLike,
        dst: TensorLike,
        format: str | None = None,
        scale: float | TensorLike = 1.0,
        axis: int | None = None,
    ) -> None:
        """Converts float32, float16 or bfloat16 to FP8, or back. The dtypes give the direction.

        Args:
            format: "e4m3", "e5m2", "e4m3fnuz" or "e5m2fnuz". Default: that of the FP8 tensor's
                dtype, or "e4m3" if it is uint8.
            scale: Encoding divides by it, and decoding multiplies. With `axis`, it is a float32
                tensor on the device of `src`, with a scale for each index of that axis.
            axis: Such as that of a KV cache's heads.
        """
        given: Any = scale
        single, scales = 1.0, None
        if axis is not None:
            axis, scales = _arguments.integer("axis", axis), _operands.operand("scale", given)
        elif math.prod(getattr(given, "shape", ())) != 1:
            raise _arguments.refusal(
                "scale", scale, "give a number, or the axis that it runs along"
            )
        elif isinstance(given, Tensor):
            scales = _operands.operand("scale", given)
        else:
            with np.errstate(over="ignore"):  # The daemon refuses the infinity.
                number = given.item() if hasattr(given, "item") else given
                single = float(np.float32(_arguments.number("scale", number)))
        fp8 = None if format is None else _arguments.fp8_format(format)
        self._client.convert_fp8(
            _operands.operand("src", src),
            _operands.operand("dst", dst, written=True),
            _native.Fp8Options(fp8, single, scales, axis),
        )

    def quantize_fp8(
        self,
        src: TensorLike,
        block: tuple[int, int] | None = None,
        axis: int | None = None,
        out: tuple[TensorLike, TensorLike] | None = None,
    ) -> tuple[Any, Any]:
        """Converts float32, float16 or bfloat16 to E4M3, and returns the codes and their scales.

        A scale is its elements' largest finite magnitude over 448, in float32, or 1 where that is
        0. NumPy has no FP8, so its codes are uint8.

        Args:
            block: One scale for each block of these rows and columns of the last two axes.
            axis: One scale for each index of this axis. With neither, the tensor has one.
            out: Where to put the codes, as float8_e4m3fn or uint8, and the scales.
        """
        source, scaling = _operands.operand("src", src), _arguments.scaling(axis, block)
        if out is None:
            shape = scaling.shape_of_scales(source.shape)
            fp8 = "uint8" if isinstance(_operands.local(src), np.ndarray) else "float8_e4m3fn"
            out = (
                self._new(src, source, source.shape, fp8),
                self._new(src, source, shape, "float32"),
            )
        elif not isinstance(out, tuple | list) or len(out) != 2:
            raise _arguments.refusal("out", out, "give a pair: the codes and the scales")
        codes, scales = (_operands.operand(f"out[{i}]", out[i], written=True) for i in (0, 1))
        self._client.quantize_fp8(source, codes, scales, scaling)
        return out[0], out[1]

    def dequantize_fp8(
        self,
        q: TensorLike,
        scales: TensorLike,
        dtype: DTypeLike = None,
        block: tuple[int, int] | None = None,
        axis: int | None = None,
        out: TensorLike | None = None,
    ) -> Any:
        """Returns each FP8 code times its scale, in `out` or a new tensor of `dtype`."""
        codes, scaling = _operands.operand("q", q), _arguments.scaling(axis, block)
        factors = _operands.operand("scales", scales)
        if dtype is None and out is None:
            raise _arguments.refusal("dtype", dtype, "give float32, float16 or bfloat16, or an out")
        result = self._new(q, codes, codes.shape, dtype) if out is None else out
        destination = _operands.operand("out", result, written=True)
        if dtype is not None and _arguments.dtype(dtype) != destination.dtype:
            raise _arguments.refusal(
                "dtype", dtype, f"leave it out, as out is {destination.dtype.name}"
            )
        self._client.dequantize_fp8(codes, factors, destination, scaling)
        return result

    def plan_transfer(
        self, src: Layout, dst: Layout, node: int | None = None
    ) -> list[transfers.Transfer]:
        """What `tensorferry.plan_transfer` gives, as the daemon plans it."""
        return transfers.plan_through(self._client, src, dst, node)

    def plan_reshape(self, src: Topology, dst: Topology) -> list[list[list[list[int]]]]:
        """Which of DeepSpeed's optimizer files each rank of `dst` reads, by [dp][pp][tp]."""
        return self._client.plan_reshape(_topology("src", src), _topology("dst", dst))

    def can_reshape(self, src: Topology, dst: Topology) -> bool:
        """Whether `plan_reshape` would succeed."""
        return self._client.can_reshape(_topology("src", src), _topology("dst", dst))

    def group(
        self, name: str, rank: int, size: int, backend: str = "auto", timeout: Seconds = 600.0
    ) -> Group:
        """Takes one rank slot of a named group, and blocks until all are taken.

        The ranks may use any daemons of one cluster. `timeout` is for joining, and for each call.
        `backend` carries tensors that are on a GPU: "nccl", "flagcx", or "gloo" through the host.
        "auto" is NCCL, except that joining works without it.
        """
        slot = self._client.join_group(
            _arguments.text("name", name),
            _arguments.integer("rank", rank),
            _arguments.integer("size", size),
            _arguments.text("backend", backend),
            _arguments.seconds("timeout", timeout),
        )
        return Group(slot, self.is_local)

    def close(self) -> None:
        """Fails its tasks, leaves its groups and frees its tensors. Views stay valid.

        It then raises the error of a publish that has failed with nobody waiting. For that it waits
        briefly for the outcome of a recent publish, but not for ranks that have yet to publish.

        While an exception is being handled, it waits for nothing, and prints such an error instead.
        The daemon takes that for a death: the client's pending shards join no later attempt's.
        """
        if sys.exc_info()[0] is None:
            self._client.close()
        else:
            self._client.abort()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _intervals(self, value: Any) -> _native.Tensor | NDArray[np.int64]:
        is_foreign = not isinstance(value, Tensor) and _operands.is_on_gpu(value)
        return _operands.intervals(self.tensor(value, "cpu").numpy() if is_foreign else value)

    def _new(
        self, example: TensorLike, operand: _operands.Operand, shape: list[int], dtype: DTypeLike
    ) -> Any:
        """A new tensor from the example's library, and on the example's device."""
        made = _operands.empty_like(example, shape, _arguments.dtype(dtype))
        return self.empty(shape, dtype, operand.device) if made is None else made

    def _wrap(self, handle: _native.Tensor) -> Tensor:
        return Tensor(handle, self.is_local)


def _description(
    shape: ShapeLike, dtype: DTypeLike, device: str
) -> tuple[list[int], _native.DType, _native.TensorOptions]:
    options = _native.TensorOptions(_arguments.device(device))
    return _arguments.integers("shape", shape), _arguments.dtype(dtype), options


def _topology(name: str, value: Topology) -> _native.Topology:
    if not isinstance(value, Topology):
        raise _arguments.refusal(name, value, "give a tensorferry.Topology")
    degrees = (_arguments.integer(f"{name}.{axis}", size) for axis, size in vars(value).items())
    return _native.Topology(*degrees)
