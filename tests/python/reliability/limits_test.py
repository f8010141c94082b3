"""Each limit is a refusal that names it, by a daemon whose own memory is capped."""

import contextlib
import os
import resource
import socket
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import tensorferry as ferry
from daemons import Fleet
from harness import MIB, PATIENCE, SANITIZED, WITH_OWN_MOUNTS, Job, eventually
from wire import UINT8, Stub, message, refusal

ASYNC = {"sync_op": False}


@pytest.fixture
def daemon():
    """Whatever a test has done to it, it must serve the next client."""
    with Fleet(1, "--memory_limit=256M", "--threads=2") as (running,):
        running.cap_memory(1024 * MIB)
        yield running
        assert_serves(running)


@pytest.fixture
def stub(daemon):
    with Stub(daemon.address) as own:
        yield own.connect()
        own.call("Clients.Disconnect")


def assert_serves(daemon):
    with daemon.connect() as client, client.group("bystander", 0, 1) as group:
        x = np.arange(5)
        group.all_reduce(x)
        assert x.tolist() == [0, 1, 2, 3, 4]


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def field(number, data):
    return varint(8 * number + 2) + varint(len(data)) + data


def test_sizes_and_names(daemon, stub):
    stub.call("Tensors.Allocate", dtype=UINT8, shape=[1] * 16)
    stub.call("Groups.JoinGroup", name="n" * 1024, size=1)
    long, tensor = "n" * 1025, stub.allocate(1)
    publish = {"model": "m", "rank_count": 1, "tensor_id": tensor}
    for limit, method, fields in [
        ("16", "Tensors.Allocate", {"dtype": UINT8, "shape": [1] * 17}),
        ("elements", "Tensors.Allocate", {"dtype": UINT8, "shape": [1 << 62] * 2}),
        ("--memory_limit", "Tensors.Allocate", {"dtype": UINT8, "shape": [1 << 50]}),
        ("65536", "Groups.JoinGroup", {"name": "g", "size": 65537}),
        ("65536", "Weights.Publish", publish | {"rank_count": 65537}),
        ("1024", "Groups.JoinGroup", {"name": long, "size": 1}),
        ("1024", "Clients.Connect", {"namespace": long}),
        ("1024", "Weights.Fetch", {"model": long}),
        ("1024", "Weights.Publish", publish | {"run": long}),
        ("1024", "Weights.Publish", publish | {"keep": 1025}),
        ("256 KiB", "Weights.Publish", publish | {"metadata": "x" * (256 * 1024 + 1)}),
        ("32 MiB", "Tensors.Read", {"tensor": {"id": stub.allocate(33 * MIB)}}),
        (str(64 * MIB), "Tensors.Write", {"tensor": {"id": tensor}, "data": bytes(64 * MIB)}),
    ]:
        assert limit in refusal(stub.call, method, **fields), method
    largest = {"name": "g", "size": 65536, "timeout": {"nanos": 1}}
    assert "ranks 1-65535" in refusal(stub.call, "Groups.JoinGroup", **largest)


def test_intervals_are_limited_and_count_against_the_budget():
    with Fleet(1, "--memory_limit=2100M") as (daemon,), Stub(daemon.address) as stub:
        daemon.cap_memory(512 * MIB)
        stub.connect()
        # It has no pages yet, and the refusals must come before it does.
        bounds = {"task": ASYNC, "dtype": "DTYPE_INT64", "shape": [2**27 + 1, 2]}
        bounds = stub.call("Tensors.Allocate", **bounds).tensor.id
        for count, phrase in (2**27 + 1, str(2**27)), (2**27, "--memory_limit"):
            intervals = {"tensor": {"id": bounds, "view": {"shape": [count, 2]}}}
            request = {"source": {"id": stub.allocate(1)}, "intervals": intervals}
            assert phrase in refusal(stub.call, "Ops.SliceIntervals", **request)


def test_open_tasks(stub):
    call = {"synchronize": {"task": ASYNC, "tensor": {"id": stub.allocate(1)}}}
    assert not stub.repeat(65535, call).HasField("error")
    assert "limit of 65536 open tasks" in stub.repeat(0, call).error.message


def test_tensors_of_a_client(stub):
    call = {"allocate": {"dtype": UINT8, "shape": [0]}}
    assert not stub.repeat(2**20 - 1, call).HasField("error")
    assert "limit of 1048576 tensors" in stub.repeat(0, call).error.message


def test_tensors_of_a_model():
    def one(index):
        return field(1, field(1, b"%x" % index) + b"\x10\x02" + field(3, b"\0"))

    layout = field(1, b"".join(map(one, range(2**20 + 1))) + field(2, b""))
    with Fleet(1, "--memory_limit=2G") as (daemon,), Stub(daemon.address) as stub:
        daemon.cap_memory(1024 * MIB)
        request = {"model": "m", "rank_count": 1, "tensor_id": stub.connect().allocate(0)}
        assert str(2**20) in refusal(stub.call, "Weights.Publish", packed_layout=layout, **request)


def test_a_header_or_a_config_of_over_100_mb(folder):
    with (folder / "model.safetensors").open("wb") as file:
        file.write((10**8 + 1).to_bytes(8, "little"))
        file.truncate(2 * 10**8)
    os.link(folder / "model.safetensors", folder / "config.json")
    capped = ["prlimit", f"--data={64 * MIB}", Path(ferry.__file__).parent / "bin/ferry"]
    for command in (
        ["demo", folder / "model.safetensors"],
        ["plan", "transfer", folder / "config.json", "--from=hf", "--to=hf"],
    ):
        ended = subprocess.run(capped + command, capture_output=True, timeout=PATIENCE)
        assert ended.returncode == 2 and b"100000000 bytes" in ended.stderr


def test_clients(daemon):
    with Stub(daemon.address) as stub:
        secrets = []
        while len(secrets) < 16384:
            calls = [stub.start("Clients.Connect") for _ in range(256)]
            secrets += [call.result().secret for call in calls]
        with pytest.raises(ferry.OutOfMemory, match="limit of 16384 clients"):
            daemon.connect()
        stub.metadata = [("ferry-client", secrets[0])]
        stub.call("Clients.Disconnect")


def test_groups_of_a_client(stub):
    joins = [{"join_group": {"name": str(index), "size": 2}} for index in range(4097)]
    joins[-1]["id"] = 1
    responses = stub.submit([message("SubmitRequest", calls=joins).SerializeToString()])
    assert "limit of 4096 groups" in next(responses).results[0].error.message


def test_fetches_that_wait():
    with Fleet(1) as (daemon,), Stub(daemon.address) as stub:
        wait = {"fetch": {"model": "m", "selector": {"newer_than": 0, "wait": {"seconds": 600}}}}
        assert "limit of 4096 fetches" in stub.connect().repeat(4096, wait).error.message
        assert_serves(daemon)


def test_the_records_of_shards(stub, daemon):
    with daemon.connect() as client, pytest.raises(ferry.OutOfMemory, match="messages and layouts"):
        for index in range(600):
            client.publish(str(index), {"w": np.zeros(1)}, 1, metadata="x" * 250_000).wait()


@pytest.mark.parametrize(
    "method, wrap",
    [
        ("Planner.PlanTransfer", lambda ranks: field(1, ranks)),
        ("Weights.Publish", lambda ranks: field(11, field(1, ranks))),
        ("Weights.Fetch", lambda ranks: field(4, field(1, ranks))),
    ],
)
def test_a_message_that_would_be_gigabytes_once_parsed(stub, method, wrap):
    assert "too large once parsed" in refusal(stub.call, method, wrap(b"\x12\0" * 30_000_000))


def test_bytes_that_are_no_message(stub):
    for raw in b"\xff" * 100_000, b"\x0b" * 100_000, field(1, b"\xff\xfe"):
        assert "is no ferry.v1.JoinGroupRequest" in refusal(stub.call, "Groups.JoinGroup", raw)
    assert "is no ferry.v1.SubmitRequest" in refusal(next, stub.submit([b"\xff"]))


def test_many_large_calls_at_once(stub):
    raw = message("WriteRequest", tensor={"id": stub.allocate(32 * MIB)}, data=bytes(32 * MIB))
    raw = raw.SerializeToString()
    for call in [stub.start("Tensors.Write", raw) for _ in range(60)]:
        assert call.code().name in ("OK", "RESOURCE_EXHAUSTED")


@pytest.mark.parametrize("streams", [0, 1, 40])
def test_a_client_that_never_reads_slows_only_itself(daemon, stack, streams):
    """With no streams, by unary calls."""
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    stub = stack.enter_context(Stub(daemon.address, options=narrow)).connect()
    read = {"tensor": {"id": stub.allocate(1_000_000)}}
    batch = message("SubmitRequest", calls=[{"id": 1, "read": read}] * 100).SerializeToString()
    calls = [stub.submit([batch] * 20) for _ in range(streams)]
    if not streams:
        # To this client it is a stream, so that it need not take the answer.
        start = stub.channel.stream_stream("/ferry.v1.Tensors/Read")
        request = message("ReadRequest", **read).SerializeToString()
        calls = [start(iter([request]), metadata=stub.metadata) for _ in range(1500)]
    eventually(lambda: daemon.figure("RssAnon") > 32 * 1024)
    for _ in range(50):
        assert_serves(daemon)
    assert next(calls[0])


def test_clients_that_flood_do_not_get_their_daemon_taken_for_dead():
    batch = message("SubmitRequest", calls=[{"describe": {}}]).SerializeToString() * 500_000
    over = threading.Event()
    with Fleet(2, "--peer_timeout=2s") as fleet, Job(fleet, [0, 1], remote=True) as job:
        with contextlib.ExitStack() as stack:
            stack.callback(over.set)
            for _ in range(4):
                flooder = stack.enter_context(Stub(fleet[1].tcp_address, fleet.token)).connect()
                stack.callback(flooder.submit(iter(lambda: over.is_set() or batch, True)).cancel)
            while float(job.clients[1].status()["cpu_time"].rstrip("s")) < 5:
                job.assert_usable()


@pytest.mark.parametrize("after_the_request", [False, True])
def test_a_refusal_is_heard_though_the_daemon_has_hung_up(cluster, folder, after_the_request):
    def refuse():
        with listener.accept()[0] as connection:
            if after_the_request:
                connection.recv(1, socket.MSG_PEEK)
            error = {"code": 8, "message": "no room"}
            connection.send(message("DescriptorResponse", error=error).SerializeToString())

    (folder / "s").symlink_to(cluster.addresses[0].removeprefix("unix:"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder}/s.fd"), listener.listen(), listener.settimeout(PATIENCE)
        threading.Thread(target=refuse).start()
        with pytest.raises(ferry.OutOfMemory, match="no room"):
            ferry.connect(f"unix:{folder}/s")


def test_running_out_of_descriptors_is_an_error_and_passes():
    with Fleet(2) as fleet, Job(fleet, [0, 1]) as job:
        daemon, clients = fleet[1], []
        job.assert_usable()
        daemon.limit(resource.RLIMIT_NOFILE, 64)
        with pytest.raises(ferry.OutOfMemory, match="no descriptor to spare.*ulimit -n"):
            for _ in range(64):
                clients.append(daemon.connect())
        job.assert_usable()
        for client in clients:
            client.close()
        daemon.limit(resource.RLIMIT_NOFILE, 1024)
        daemon.connect().close()


@pytest.mark.skipif(SANITIZED, reason="UBSan calls a vptr invalid if it cannot open a pipe")
def test_having_no_descriptor_at_all_is_an_error_and_passes():
    with Fleet(2) as fleet, Job(fleet, [0, 1]) as job:
        daemon = fleet[1]
        job.assert_usable()
        daemon.limit(resource.RLIMIT_NOFILE, 3)
        with pytest.raises(ferry.OutOfMemory, match="ulimit -n"):
            job.clients[1].empty(8 * MIB, "uint8")
        with socket.create_connection(daemon.tcp_address.split(":")):
            assert all(job.errors(lambda group: group.recover(timeout=2)))
        daemon.limit(resource.RLIMIT_NOFILE, 1024)
        job.run(ferry.Group.recover)
        job.assert_usable()
        ferry.connect(daemon.tcp_address, fleet.token).close()


def test_strangers_cannot_take_the_descriptors_of_local_clients(daemon, stack):
    daemon.limit(resource.RLIMIT_NOFILE, 200)
    for _ in range(300):
        last = stack.enter_context(
            socket.create_connection(daemon.tcp_address.split(":"), PATIENCE)
        )
    assert last.recv(1) == b"" and "limit of 50 TCP connections" in daemon.log
    daemon.connect().empty(8 * MIB, "uint8")
    stack.close()
    eventually(lambda: daemon.descriptor_count() < 30)
    ferry.connect(daemon.tcp_address, Fleet.token).close()


def test_the_default_budget_is_half_of_the_cgroups_limit():
    def in_a_container(command, **options):
        """Whose cgroup, as far as the daemon can tell, has 1 GiB."""
        script = """
            for at in $(awk '/ - cgroup/ { print $5 }' /proc/self/mountinfo); do
                mount -t tmpfs none "$at"
                echo 1073741824 | tee "$at/memory.max" >"$at/memory.limit_in_bytes"
            done && exec "$@"
        """
        return subprocess.Popen([*WITH_OWN_MOUNTS, "sh", "-ec", script, "-", *command], **options)

    with Fleet(1, hosts=[(None, in_a_container)]) as (daemon,):
        assert daemon.status()["memory"][0]["limit_bytes"] == str(512 * MIB)
