"""The rings that carry local clients' calls, used well and badly."""

import os
import random
import struct

import numpy as np
import pytest

import tensorferry as ferry
from daemons import Fleet
from harness import MIB, eventually, frozen
from wire import Ring, Stub


@pytest.fixture(scope="module")
def daemon():
    with Fleet(1, "--memory_limit=256M") as (running,):
        running.cap_memory(1024 * MIB)
        yield running


@pytest.fixture
def stub(daemon):
    """Whatever a test has done, a client that was there before it must still be served."""
    with daemon.connect() as bystander, Stub(daemon.address) as own:
        yield own.connect()
        own.call("Clients.Disconnect")
        assert bystander.tensor(np.arange(3)).numpy().tolist() == [0, 1, 2]


def test_messages_larger_than_the_ring_go_both_ways(daemon, stub):
    data = random.Random(1).randbytes(300_001)
    tensor = {"id": stub.allocate(len(data))}
    with Ring(daemon, stub.secret) as ring:
        ring.send({"write": {"tensor": tensor, "data": data}})
        ring.send({"id": 7, "read": {"tensor": tensor, "size_bytes": len(data)}})
        (result,) = ring.receive()
    assert (result.id, result.read.data) == (7, data)


def test_it_takes_a_clients_secret_and_counts_as_a_stream(daemon, stub, stack):
    assert "client" in stack.enter_context(Ring(daemon, "guess")).refusal
    rings = [stack.enter_context(Ring(daemon, stub.secret)) for _ in range(9)]
    assert "limit of 8 Submit streams" in rings[8].await_closing()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (struct.pack("I", 64 * MIB + 1), "past the limit of 64 MiB"),
        (struct.pack("I", 2) + b"\xff\xff", "is no ferry.v1.SubmitRequest"),
    ],
)
def test_a_bad_message_closes_it_with_the_reason(daemon, stub, data, reason):
    with Ring(daemon, stub.secret) as ring:
        ring.put(data)
        assert reason in ring.await_closing()


def test_scribbled_or_deserted_rings_leave_nothing_behind(daemon, stub):
    generator, before = random.Random(2), daemon.descriptor_count()
    read = {"id": 1, "read": {"tensor": {"id": stub.allocate(MIB)}, "size_bytes": MIB}}
    for turn in range(60):
        with Stub(daemon.address) as other, Ring(daemon, other.connect().secret) as ring:
            ring.send({"id": 1, "renew": {}})
            noise = [generator.randbytes, bytes][turn % 2](len(ring.memory) - 128)
            count = generator.randrange([Ring.CAPACITY, 1 << 32][turn % 3 // 2])
            ring.memory[:] = struct.pack("I", count) + generator.randbytes(124) + noise
            ring.ring()
    with Ring(daemon, stub.secret) as ring:
        ring.send(*[read] * 200)
        ring.put(struct.pack("I", 50 * MIB) + b"the start")
    eventually(lambda: daemon.descriptor_count() <= before + 1)  # The tensor's arena.


def test_stalled_large_messages_cost_no_one_else_theirs(daemon, stack):
    for _ in range(2):
        stalling = stack.enter_context(Stub(daemon.address)).connect()
        for _ in range(8):
            ring = stack.enter_context(Ring(daemon, stalling.secret))
            ring.put(struct.pack("I", 64 * MIB) + bytes(Ring.CAPACITY))  # It has been taken in.
    with daemon.connect() as client:
        source = client.tensor(np.arange(1_000_000))
        for count in 20_000, 500_000:
            starts = 2 * np.arange(count)
            sliced = client.slice_intervals(source, np.stack([starts, starts + 1], 1))
            assert np.array_equal(sliced.numpy(), starts)


def test_a_client_gives_up_on_its_frozen_daemon_and_not_on_a_quiet_one():
    with Fleet(2) as fleet, fleet[0].connect() as quiet, fleet[1].connect() as client:
        with frozen(fleet[1].pid):
            os.waitpid(fleet[1].pid, os.WUNTRACED)
            with pytest.raises(ferry.Unavailable, match="did not answer for 30s"):
                client.empty(1, "int8")
        assert quiet.zeros(1, "int8").numpy() == 0
