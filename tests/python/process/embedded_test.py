"""The daemon that connect() starts."""

import contextlib
import os
import select
import signal
import socket
import struct
import sys

import pytest

import tensorferry as ferry
from harness import PATIENCE, output_of, run, started


@pytest.fixture
def environment(folder):
    path = folder / "ferryd.sock"
    yield {"FERRY_SOCKET": str(path), "FERRY_EXIT_WHEN_IDLE": "2s"}
    with contextlib.suppress(OSError), daemon_at(path) as daemon:
        signal.pidfd_send_signal(daemon, signal.SIGKILL)


@contextlib.contextmanager
def daemon_at(path):
    """A pidfd of the process that listens there."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    descriptor = os.pidfd_open(struct.unpack("3i", credentials)[0])
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def exits_within(daemon, seconds):
    return bool(select.select([daemon], [], [], seconds)[0])


WHICH_DAEMON = 'print(ferry.connect().status()["members"][0]["id"])'


def test_racing_processes_start_one_daemon_between_them(environment):
    code = """
        import sys, tensorferry as ferry
        print()
        rank = int(input())
        client = ferry.connect()
        client.group("racers", rank, 8, timeout=60).barrier()
        print(client.status()["members"][0]["id"])
    """
    with contextlib.ExitStack() as stack:
        racers = [stack.enter_context(started(code, **environment)) for _ in range(8)]
        for racer in racers:
            racer.stdout.readline()
        for rank, racer in enumerate(racers):
            print(rank, file=racer.stdin, flush=True)
        assert len({output_of(racer) for racer in racers}) == 1


def test_it_stays_for_published_weights_until_they_are_dropped(environment):
    environment |= {"FERRY_EXIT_WHEN_IDLE": "500ms"}
    start = "import numpy as np, tensorferry as ferry; client = ferry.connect(); "
    run(start + "client.publish('m', {'w': np.ones(2)}, 1)", **environment)
    with daemon_at(environment["FERRY_SOCKET"]) as daemon:
        assert not exits_within(daemon, 1.5)
        code = start + "print(client.fetch('m').tensors['w'].numpy()); client.drop('m')"
        assert run(code, **environment) == "[1. 1.]\n"
        assert exits_within(daemon, PATIENCE)


def test_it_stays_for_a_client_and_leaves_after_the_last(environment, monkeypatch):
    code = "import tensorferry as ferry; client = ferry.connect(); print(); input()"
    with started(code, **environment) as starter:
        starter.stdout.readline()
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        with daemon_at(environment["FERRY_SOCKET"]) as daemon:
            with ferry.connect() as client:
                starter.kill()
                assert not exits_within(daemon, 3)
                assert client.zeros(1, "int8").numel() == 1
            assert exits_within(daemon, PATIENCE)
    assert not os.path.exists(environment["FERRY_SOCKET"])


def test_connecting_while_it_leaves_starts_another(environment, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for _ in range(100):
        ferry.connect().close()
        with contextlib.suppress(OSError), daemon_at(environment["FERRY_SOCKET"]) as daemon:
            signal.pidfd_send_signal(daemon, signal.SIGTERM)
    assert ferry.connect().is_local


def test_a_killed_one_is_replaced(environment):
    code, environment["FERRY_EXIT_WHEN_IDLE"] = (
        "import tensorferry as ferry; " + WHICH_DAEMON,
        "60s",
    )
    first = run(code, **environment)
    assert run(code, **environment) == first
    with daemon_at(environment["FERRY_SOCKET"]) as daemon:
        signal.pidfd_send_signal(daemon, signal.SIGKILL)
        assert exits_within(daemon, PATIENCE)
    assert run(code, **environment) != first


def test_one_that_cannot_start_says_why(environment, monkeypatch):
    monkeypatch.setenv("FERRY_SOCKET", environment["FERRY_SOCKET"])
    monkeypatch.setenv("FERRY_MEMORY_LIMIT", "lots")
    with pytest.raises(ferry.Unavailable, match="'lots' is not a size"):
        ferry.connect()


def test_an_address_that_was_given_starts_nothing(environment, folder, monkeypatch):
    monkeypatch.setenv("FERRY_SOCKET", environment["FERRY_SOCKET"])
    with pytest.raises(ferry.Unavailable, match="no daemon answers at .*given"):
        ferry.connect(f"unix:{folder}/given")
    monkeypatch.setenv("FERRY_ADDRESS", f"unix:{folder}/exported")
    with pytest.raises(ferry.Unavailable, match="no daemon answers at .*exported"):
        ferry.connect()
    assert not list(folder.iterdir())


def test_the_all_reduce_example(environment):
    assert run([sys.executable, "examples/all_reduce.py"], **environment) == "[6. 6. 6. 6.]\n"
