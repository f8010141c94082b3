"""Moves tensors between training processes, through one daemon on each node.

    import tensorferry as ferry

    with ferry.connect() as client, client.group("trainers", rank=rank, size=8) as group:
        group.all_reduce(gradients)

For PyTorch's own API, import `tensorferry.torch`.
"""

from tensorferry import _native
from tensorferry.blocks import block_intervals
from tensorferry.client import Client, Topology, connect
from tensorferry.cluster import LocalCluster
from tensorferry.errors import (
    AlreadyExists,
    Cancelled,
    DataLoss,
    Error,
    InvalidArgument,
    Mismatch,
    NotFound,
    OutOfMemory,
    PeerLost,
    PermissionDenied,
    Timeout,
    Unavailable,
)
from tensorferry.group import Group
from tensorferry.layouts import Layout, Piece, layout
from tensorferry.streams import use_stream
from tensorferry.task import Task
from tensorferry.tensor import Shard, Tensor, TensorLike
from tensorferry.transfers import Place, Transfer, plan_transfer
from tensorferry.versions import Description, Reader, Version
from tensorferry.weights import Fetched

__version__: str = _native.version

__all__ = [
    "AlreadyExists",
    "Cancelled",
    "Client",
    "DataLoss",
    "Description",
    "Error",
    "Fetched",
    "Group",
    "InvalidArgument",
    "Layout",
    "LocalCluster",
    "Mismatch",
    "NotFound",
    "OutOfMemory",
    "PeerLost",
    "PermissionDenied",
    "Piece",
    "Place",
    "Reader",
    "Shard",
    "Task",
    "Tensor",
    "TensorLike",
    "Timeout",
    "Topology",
    "Transfer",
    "Unavailable",
    "Version",
    "block_intervals",
    "connect",
    "layout",
    "plan_transfer",
    "use_stream",
]
