from collections.abc import Sequence
import enum
from typing import Annotated, overload

import numpy
from numpy.typing import NDArray


version: str = '0.1.0'

class DType(enum.Enum):
    bool = 1

    uint8 = 2

    int8 = 3

    uint16 = 4

    int16 = 5

    uint32 = 6

    int32 = 7

    uint64 = 8

    int64 = 9

    float16 = 10

    bfloat16 = 11

    float32 = 12

    float64 = 13

    complex64 = 14

    complex128 = 15

    float8_e4m3fn = 16

    float8_e5m2 = 17

    float8_e4m3fnuz = 18

    float8_e5m2fnuz = 19

class Array:
    @staticmethod
    def of(arg: object, /) -> Array: ...

    def view(self, arg: DType, /) -> Array: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> list[int]: ...

    @property
    def device(self) -> str: ...

    def export(self, as_unsigned: bool = False) -> object: ...

class Shard:
    def __init__(self, arg0: Sequence[int], arg1: Sequence[int], /) -> None: ...

    @property
    def global_shape(self) -> list[int]: ...

    @property
    def offset(self) -> list[int]: ...

class Tensor:
    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> list[int]: ...

    @property
    def device(self) -> str: ...

    @property
    def shard(self) -> Shard | None: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def read_only(self) -> bool: ...

    def view(self) -> Array: ...

    def copy(self) -> Array: ...

    def to(self, arg: str, /) -> None: ...

    def free(self) -> None: ...

class Reduction(enum.Enum):
    sum = 1

    avg = 2

    prod = 3

    min = 4

    max = 5

    band = 6

    bor = 7

    bxor = 8

class Parts:
    @overload
    def __init__(self, arg0: Tensor | Array, arg1: Sequence[int], /) -> None: ...

    @overload
    def __init__(self, arg: Sequence[Tensor | Array], /) -> None: ...

class Options:
    def __init__(self, sync_op: bool, use_calc_stream: bool, timeout: float | None) -> None: ...

    @property
    def refusal(self) -> str: ...

    @refusal.setter
    def refusal(self, arg: str, /) -> None: ...

class Task:
    def wait(self, arg: float, /) -> None: ...

    def synchronize(self, arg: float, /) -> None: ...

    def done(self) -> bool: ...

    def cancel(self) -> None: ...

    def source_rank(self) -> int: ...

class Group:
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_gather(self, arg0: Parts, arg1: Tensor | Array, arg2: Options, /) -> Task: ...

    def all_gather_new(self, arg0: Tensor | Array, arg1: Options, /) -> tuple[Task, list[Tensor]]: ...

    def all_gather_shared(self, arg0: Tensor | Array, arg1: Options, /) -> tuple[Task, Tensor]: ...

    def all_reduce(self, arg0: Tensor | Array, arg1: Reduction, arg2: Options, /) -> Task: ...

    def reduce(self, arg0: Tensor | Array, arg1: int, arg2: Reduction, arg3: Options, /) -> Task: ...

    def reduce_scatter(self, arg0: Tensor | Array, arg1: Parts, arg2: Reduction, arg3: Options, /) -> Task: ...

    def broadcast(self, arg0: Tensor | Array, arg1: int, arg2: Options, /) -> Task: ...

    def gather(self, arg0: Parts, arg1: Tensor | Array, arg2: int, arg3: Options, /) -> Task: ...

    def gather_new(self, arg0: Tensor | Array, arg1: int, arg2: Options, /) -> tuple[Task, list[Tensor]]: ...

    def scatter(self, arg0: Tensor | Array, arg1: Parts, arg2: int, arg3: Options, /) -> Task: ...

    def all_to_all(self, arg0: Parts, arg1: Parts, arg2: Options, /) -> Task: ...

    def barrier(self, arg: Options, /) -> Task: ...

    def send(self, arg0: Tensor | Array, arg1: int, arg2: int, arg3: Options, /) -> Task: ...

    def recv(self, tensor: Tensor | Array, source: int | None, tag: int, options: Options) -> Task: ...

    def close(self) -> None: ...

class LocalCluster:
    @staticmethod
    def start(arg0: int, arg1: Sequence[str], arg2: bytes, arg3: Sequence[Sequence[bytes]], /) -> LocalCluster: ...

    @property
    def addresses(self) -> list[str]: ...

    @property
    def tcp_addresses(self) -> list[str]: ...

    @property
    def token(self) -> str: ...

    @property
    def pids(self) -> list[int]: ...

    def stop(self) -> None: ...

class Topology:
    def __init__(self, arg0: int, arg1: int, arg2: int, /) -> None: ...

class TensorOptions:
    def __init__(self, device: str, shard: Shard | None = None) -> None: ...

class Fp8Options:
    def __init__(self, format: DType | None, scale: float) -> None: ...

class Scaling:
    def __init__(self, axis: int | None, block: Sequence[int] | None) -> None: ...

    def shape_of_scales(self, arg: Sequence[int], /) -> list[int]: ...

class Client:
    @staticmethod
    def connect(arg0: str, arg1: str, arg2: str, arg3: bytes, arg4: Sequence[bytes], /) -> Client: ...

    def close(self) -> None: ...

    @property
    def is_local(self) -> bool: ...

    def status_as_json(self) -> str: ...

    def empty(self, arg0: Sequence[int], arg1: DType, arg2: TensorOptions, /) -> Tensor: ...

    def zeros(self, arg0: Sequence[int], arg1: DType, arg2: TensorOptions, /) -> Tensor: ...

    def from_array(self, arg0: Array, arg1: TensorOptions, /) -> Tensor: ...

    def copy(self, arg0: Tensor | Array, arg1: Tensor | Array, /) -> None: ...

    def move(self, arg0: Tensor, arg1: Tensor | Array, /) -> None: ...

    def convert_fp8(self, arg0: Tensor | Array, arg1: Tensor | Array, arg2: Fp8Options, /) -> None: ...

    def quantize_fp8(self, arg0: Tensor | Array, arg1: Tensor | Array, arg2: Tensor | Array, arg3: Scaling, /) -> None: ...

    def dequantize_fp8(self, arg0: Tensor | Array, arg1: Tensor | Array, arg2: Tensor | Array, arg3: Scaling, /) -> None: ...

    def plan_reshape(self, arg0: Topology, arg1: Topology, /) -> list[list[list[list[int]]]]: ...

    def can_reshape(self, arg0: Topology, arg1: Topology, /) -> bool: ...

    def join_group(self, arg0: str, arg1: int, arg2: int, arg3: str, arg4: float, /) -> Group: ...

    def slice_intervals(self, arg0: Tensor | Array, arg1: Tensor | Annotated[NDArray[numpy.int64], dict(shape=(None, 2), order='C', device='cpu', writable=False)], /) -> Tensor | Array: ...

    def slice_intervals_into(self, arg0: Tensor | Array, arg1: Tensor | Annotated[NDArray[numpy.int64], dict(shape=(None, 2), order='C', device='cpu', writable=False)], arg2: Tensor | Array, /) -> None: ...

    def set_intervals(self, arg0: Tensor | Array, arg1: Tensor | Array, arg2: Tensor | Annotated[NDArray[numpy.int64], dict(shape=(None, 2), order='C', device='cpu', writable=False)], /) -> None: ...

class Box:
    @property
    def offset(self) -> list[int]: ...

    @property
    def shape(self) -> list[int]: ...

class TensorSpec:
    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> list[int]: ...

class Piece:
    @property
    def tensor(self) -> int: ...

    @property
    def box(self) -> Box: ...

    @property
    def transposed(self) -> bool: ...

    @property
    def flat(self) -> tuple[int, int] | None: ...

    @property
    def buffer(self) -> int: ...

    @property
    def position(self) -> list[int]: ...

class RankLayout:
    @property
    def node(self) -> int: ...

    @node.setter
    def node(self, arg: int, /) -> None: ...

    @property
    def buffers(self) -> list[TensorSpec]: ...

    @property
    def pieces(self) -> list[Piece]: ...

class LayoutSpec:
    @staticmethod
    def parse(arg: str, /) -> LayoutSpec: ...

    def __str__(self) -> str: ...

class Layout:
    @staticmethod
    def make(config: bytes, is_path: bool, spec: LayoutSpec, dtype: DType | None) -> Layout: ...

    @property
    def tensors(self) -> list[TensorSpec]: ...

    @property
    def ranks(self) -> list[RankLayout]: ...

class BufferPlace:
    @property
    def rank(self) -> int: ...

    @property
    def buffer(self) -> int: ...

    @property
    def offset(self) -> int: ...

    @property
    def strides(self) -> list[int]: ...

class Transfer:
    @property
    def tensor(self) -> int: ...

    @property
    def box(self) -> Box: ...

    @property
    def source(self) -> BufferPlace: ...

    @property
    def destinations(self) -> list[BufferPlace]: ...

class NodePlan:
    @property
    def transfers(self) -> list[Transfer]: ...

def plan_transfer(client: Client | None, source: Layout, target: Layout, node: int | None) -> list[NodePlan]: ...
