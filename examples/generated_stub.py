"""The five primitives over TCP, with only grpcio and the stubs that protoc makes from proto/.

Usage: generated_stub.py HOST:PORT TOKEN_FILE [CA_FILE]. From another host, CA_FILE has what
`ferry ca` prints. docs/protocol.md says how to make the stubs.
"""

import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from proto import (
    clients_pb2,
    clients_pb2_grpc,
    groups_pb2,
    groups_pb2_grpc,
    ops_pb2,
    ops_pb2_grpc,
    planner_pb2,
    planner_pb2_grpc,
    tensors_pb2,
    tensors_pb2_grpc,
)

DTYPES = {"B": "DTYPE_UINT8", "i": "DTYPE_INT32", "f": "DTYPE_FLOAT32"}  # By struct's letters.
Tensor = dict[str, int]


class Client:
    def __init__(self, address: str, token: str, authority: bytes | None) -> None:
        if authority is None:
            self.channel = grpc.insecure_channel(address)
        else:
            name = [("grpc.ssl_target_name_override", "tensorferry")]
            self.channel = grpc.secure_channel(
                address, grpc.ssl_channel_credentials(authority), name
            )
        self.metadata = [("authorization", f"Bearer {token}")]
        self.clients = clients_pb2_grpc.ClientsStub(self.channel)
        self.tensors = tensors_pb2_grpc.TensorsStub(self.channel)
        secret = self.call(self.clients.Connect, clients_pb2.ConnectRequest()).secret
        self.metadata.append(("ferry-client", secret))

    def call(self, method: Any, request: Any) -> Any:
        return method(request, metadata=self.metadata, timeout=60)

    def upload(self, letter: str, values: list[float]) -> Tensor:
        request = tensors_pb2.AllocateRequest(dtype=DTYPES[letter], shape=[len(values)])
        tensor = {"id": self.call(self.tensors.Allocate, request).tensor.id}
        data = struct.pack(f"<{len(values)}{letter}", *values)
        self.call(self.tensors.Write, tensors_pb2.WriteRequest(tensor=tensor, data=data))
        return tensor

    def download(self, letter: str, tensor: Tensor) -> list[float]:
        data = self.call(self.tensors.Read, tensors_pb2.ReadRequest(tensor=tensor)).data
        return [value for (value,) in struct.iter_unpack(f"<{letter}", data)]

    def close(self) -> None:
        self.call(self.clients.Disconnect, clients_pb2.DisconnectRequest())


def all_gather(client: Client, rank: int) -> list[float]:
    groups = groups_pb2_grpc.GroupsStub(client.channel)
    join = groups_pb2.JoinGroupRequest(name="stub", rank=rank, size=2)
    slot = {"group_id": client.call(groups.JoinGroup, join).group_id}
    own, output = client.upload("i", [10 + rank]), client.upload("i", [0, 0])
    request = groups_pb2.AllGatherRequest(collective=slot, input=own, output={"tensor": output})
    client.call(groups.AllGather, request)
    return client.download("i", output)


def run_ops(client: Client) -> None:
    ops = ops_pb2_grpc.OpsStub(client.channel)
    integers, floats = client.upload("i", [1, 2, 3, 500]), client.upload("f", [0] * 4)
    client.call(ops.Move, ops_pb2.MoveRequest(source=integers, destination=floats))
    print("move", client.download("f", floats))

    packed = client.upload("f", [0] * 2)
    ends = {"source": floats, "destination": packed, "intervals": {"bounds": [3, 4, 0, 1]}}
    client.call(ops.SliceIntervals, ops_pb2.SliceIntervalsRequest(**ends))
    print("slice_intervals", client.download("f", packed))
    ends = {"source": packed, "destination": floats, "intervals": {"bounds": [1, 3]}}
    client.call(ops.SetIntervals, ops_pb2.SetIntervalsRequest(**ends))
    print("set_intervals", client.download("f", floats))

    codes = client.upload("B", [0] * 2)
    client.call(ops.ConvertFp8, ops_pb2.ConvertFp8Request(source=packed, destination=codes))
    print("convert_fp8", client.download("B", codes))

    planner = planner_pb2_grpc.PlannerStub(client.channel)
    request = planner_pb2.ReshapeRequest(source={"tp": 4}, target={"tp": 2})
    plan = client.call(planner.PlanReshape, request)
    print("plan_reshape", [list(target.source_files) for target in plan.targets])


def main(address: str, token_file: str, ca_file: str | None = None) -> None:
    authority = Path(ca_file).read_bytes() if ca_file else None
    clients = [Client(address, Path(token_file).read_text().strip(), authority) for _ in range(2)]
    with ThreadPoolExecutor(2) as ranks:
        print("all_gather", list(ranks.map(all_gather, clients, range(2))))
    run_ops(clients[0])
    for client in clients:
        client.close()


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    main(*sys.argv[1:])
