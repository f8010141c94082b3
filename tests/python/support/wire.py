"""The protocol itself, spoken with none of our client's code."""

import contextlib
import mmap
import os
import queue
import socket
import struct

import grpc
from google.protobuf import descriptor_pb2, message_factory

from harness import PATIENCE, eventually

with open("proto/descriptors.pb", "rb") as _file:
    _TYPES = message_factory.GetMessages(
        descriptor_pb2.FileDescriptorSet.FromString(_file.read()).file
    )
_POOL = _TYPES["ferry.v1.Call"].DESCRIPTOR.file.pool
UINT8 = "DTYPE_UINT8"


def message(type_name, /, **fields):
    return _TYPES[f"ferry.v1.{type_name}"](**fields)


def services(file_name):
    """Those of a proto file, and of the files that it imports."""
    file = _POOL.FindFileByName(f"proto/{file_name}.proto")
    return [s for one in [file, *file.dependencies] for s in one.services_by_name.values()]


def refusal(function, *arguments, **fields):
    """The name of the status code that a call fails with, and its message."""
    try:
        function(*arguments, **fields)
    except grpc.RpcError as error:
        return f"{error.code().name}: {error.details()}"
    raise AssertionError("the call succeeded")


class Stub:
    def __init__(self, address, token=None, credentials=None, options=()):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0), *options]
        options.append(("grpc.max_receive_message_length", -1))
        self.channel = (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )
        self.metadata = [("authorization", f"Bearer {token}")] if token else []

    def connect(self, **fields):
        self.secret = self.call("Clients.Connect", **fields).secret
        self.metadata.append(("ferry-client", self.secret))
        return self

    def start(self, name, raw=None, /, **fields):
        """Calls "Service.Method", and returns a future."""
        method = _POOL.FindMethodByName(f"ferry.v1.{name}")
        request = raw or message(method.input_type.name, **fields).SerializeToString()
        call = self.channel.unary_unary(
            f"/ferry.v1.{name.replace('.', '/')}",
            response_deserializer=_TYPES[method.output_type.full_name].FromString,
        )
        return call.future(request, timeout=PATIENCE, metadata=self.metadata)

    def call(self, name, raw=None, /, **fields):
        return self.start(name, raw, **fields).result()

    def allocate(self, size, **fields):
        return self.call("Tensors.Allocate", dtype=UINT8, shape=[size], **fields).tensor.id

    def submit(self, requests):
        """Takes serialized SubmitRequests, and gives the responses as they are asked for."""
        call = self.channel.stream_stream(
            "/ferry.v1.Clients/Submit",
            response_deserializer=_TYPES["ferry.v1.SubmitResponse"].FromString,
        )
        return call(iter(requests), timeout=3 * PATIENCE, metadata=self.metadata)

    def repeat(self, count, call, last=None):
        """Makes a call `count` times, unanswered, and gives the result of one more."""
        requests = queue.SimpleQueue()
        one = message("SubmitRequest", calls=[call]).SerializeToString()
        for start in range(0, count, 8192):
            requests.put(one * min(8192, count - start))
        requests.put(
            message("SubmitRequest", calls=[{"id": 1, **(last or call)}]).SerializeToString()
        )
        try:
            return next(self.submit(iter(requests.get, None))).results[0]
        finally:
            requests.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()


class Descriptors:
    """A client's end of the descriptor socket."""

    def __init__(self, daemon, stub):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(f"{daemon.socket}.fd")
        assert self._ask(client_secret=stub.secret) == (0, [])

    def open(self, arena_id):
        """A descriptor, or None if it is refused."""
        code, fds = self._ask(arena_id=arena_id)
        assert len(fds) == (code == 0)
        return fds[0] if fds else None

    def _ask(self, **fields):
        self.socket.send(message("DescriptorRequest", **fields).SerializeToString())
        packet, fds, _, _ = socket.recv_fds(self.socket, 4096, 1)
        return _TYPES["ferry.v1.DescriptorResponse"].FromString(packet).error.code, fds


class Ring:
    """A client's end of a ring, as clients.proto lays it out. It rings after every step."""

    CAPACITY, CALLS, RESULTS = 1 << 16, 0, 128 + (1 << 16)

    def __init__(self, daemon, secret):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.settimeout(PATIENCE)
        self.socket.connect(f"{daemon.socket}.fd")
        self.socket.send(
            message("DescriptorRequest", ring_client_secret=secret).SerializeToString()
        )
        packet, fds, _, _ = socket.recv_fds(self.socket, 4096, 1)
        self.refusal = _TYPES["ferry.v1.DescriptorResponse"].FromString(packet).error.message
        for fd in fds:
            self.memory = mmap.mmap(fd, 0)
            self._words = memoryview(self.memory).cast("I")
            os.close(fd)

    def put(self, data):
        while data:
            put = self._words[0]
            eventually(lambda put=put: put - self._words[16] < self.CAPACITY)
            room = self.CAPACITY - (put - self._words[16])
            part = data[: min(room, self.CAPACITY - put % self.CAPACITY)]
            start, data = 128 + put % self.CAPACITY, data[len(part) :]
            self.memory[start : start + len(part)] = part
            self._words[0] = put + len(part)
            self.ring()

    def take(self, size):
        data, counts = b"", self._words[self.RESULTS // 4 :]
        while len(data) < size:
            taken = counts[16]
            eventually(lambda taken=taken: counts[0] > taken)
            waiting = counts[0] - taken
            start = self.RESULTS + 128 + taken % self.CAPACITY
            count = min(waiting, size - len(data), self.CAPACITY - taken % self.CAPACITY)
            data += self.memory[start : start + count]
            counts[16] = taken + count
            self.ring()
        return data

    def ring(self):
        with contextlib.suppress(ConnectionError):
            self.socket.send(b"!")

    def send(self, *calls):
        request = message("SubmitRequest", calls=calls).SerializeToString()
        self.put(struct.pack("I", len(request)) + request)

    def receive(self):
        response = self.take(*struct.unpack("I", self.take(4)))
        return _TYPES["ferry.v1.SubmitResponse"].FromString(response).results

    def await_closing(self):
        """Returns the daemon's reason."""
        with contextlib.suppress(ConnectionError):
            while self.socket.recv(1):
                pass
        return self.memory[-256:].rstrip(b"\0").decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
