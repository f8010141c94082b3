"""Groups when ranks and daemons die, freeze or come late."""

import contextlib
import os
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorferry as ferry
from daemons import Fleet
from harness import MIB, PATIENCE, Job, assert_error, eventually, frozen, in_threads, started

NEVER = "--peer_timeout=1h"  # So that what is noticed is not noticed by a timeout.

RANK = """
    import os, sys, numpy as np, tensorferry as ferry
    client, rank, size = ferry.connect(os.environ["AT"]), *map(int, os.environ["SEAT"].split())
    group = client.group("g", rank, size)
    def add():
        x = np.array(1 << rank)
        group.all_reduce(x)
        return x
    def broadcast():
        x = client.empty(256 << 20, "uint8")
        x.numpy()[:] = 7
        group.broadcast(x, root=rank)
    print("joined")
    for line in sys.stdin:
        try:
            print(eval(line))
        except ferry.Error as error:
            print(type(error).__name__, error.ranks, error)
"""


class Process:
    """A rank of group "g" that can be killed or stopped."""

    def __init__(self, stack, address, rank, size):
        self.process = stack.enter_context(started(RANK, AT=address, SEAT=f"{rank} {size}"))
        self.pid = self.process.pid

    def start(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def answer(self):
        return self.process.stdout.readline().strip()


def join(fleet, nodes, size, timeout=PATIENCE):
    """The first ranks of group "g", as threads."""
    clients = [fleet[node].connect() for node in nodes]
    return clients, in_threads(
        lambda rank: clients[rank].group("g", rank, size, timeout=timeout), range(len(nodes))
    )


def add(group):
    x = np.array(1 << group.rank)
    group.all_reduce(x)
    return int(x)


def errors_of(function, groups):
    def caught(group):
        with pytest.raises(ferry.Error) as raised:
            function(group)
        return raised.value

    return in_threads(caught, groups)


@pytest.fixture(scope="module")
def patient():
    with Fleet(3, NEVER) as fleet:
        yield fleet


@pytest.fixture
def fleet(patient):
    yield patient
    eventually(lambda: patient[0].status()["directory_entry_count"] == "0")


@pytest.mark.parametrize("moment", ["before the first op", "between ops", "in a broadcast"])
@pytest.mark.parametrize("victim", ["trainer", "daemon"])
def test_a_killed_rank_is_named_and_takes_its_seat_back(fleet, stack, victim, moment):
    last = Process(stack, fleet.addresses[2], 2, 3)
    clients, groups = join(fleet, [0, 1], 3)
    bystanders = stack.enter_context(Job(fleet, [1, 0]))
    assert last.answer() == "joined"
    if moment == "between ops":
        last.start("add()")
        assert in_threads(add, groups) == [7, 7]
    if moment == "in a broadcast":
        landings = [client.zeros(256 * MIB, "uint8") for client in clients]
        views = [landing.numpy() for landing in landings]
        tasks = [
            g.broadcast(x, root=2, sync_op=False) for g, x in zip(groups, landings, strict=True)
        ]
        last.start("broadcast()")
        eventually(lambda: any(view[0] for view in views))
    os.kill(last.pid if victim == "trainer" else fleet[2].pid, signal.SIGKILL)

    for group in groups:
        with pytest.raises(ferry.PeerLost, match="rank 2") as lost:
            if moment == "in a broadcast":
                tasks[group.rank].wait(PATIENCE)
                assert views[group.rank].all(), "if it says that it got there first"
            group.barrier()
        assert lost.value.ranks == [2]
    bystanders.assert_usable()

    if victim == "daemon":
        fleet[2].restart()
    again = Process(stack, fleet.addresses[2], 2, 3)
    in_threads(ferry.Group.recover, groups)
    again.start("add()")
    assert in_threads(add, groups) == [7, 7]
    assert [again.answer(), again.answer()] == ["joined", "7"]
    for client in clients:
        client.close()


def test_a_stopped_rank_is_named_and_none_of_its_bytes_comes_late(fleet, stack):
    late = Process(stack, fleet.addresses[1], 1, 2)
    (client,), (group,) = join(fleet, [0], 2)
    stack.enter_context(client)
    assert late.answer() == "joined"
    x = client.zeros((), "int64")
    with frozen(late.pid):
        late.start("add()")
        with pytest.raises(ferry.Timeout, match="rank 1 had not arrived") as timeout:
            group.all_reduce(x, timeout=0.2)
        assert timeout.value.ranks == [1]
        group.close()
        x.numpy()[()] = 99
    assert late.answer().startswith("Timeout [1]")
    assert x.numpy() == 99


@pytest.mark.parametrize("nodes", [[0, 0, 0, 0], [2, 1, 0, 1]])
def test_the_survivors_shrink_and_keep_their_order(fleet, nodes):
    with Job(fleet, nodes) as job:
        job.clients[1].close()
        job.groups[2].close()
        old = [job.groups[0], job.groups[3]]
        smaller = in_threads(ferry.Group.shrink, old)
        assert [(g.rank, g.size, g.former_ranks) for g in smaller] == [
            (0, 2, [0, 3]),
            (1, 2, [0, 3]),
        ]
        assert in_threads(add, smaller) == [3, 3]
        with pytest.raises(ferry.NotFound, match="has shrunk"):
            old[1].barrier()
        old[1].close()
        in_threads(ferry.Group.recover, smaller)
        assert in_threads(add, smaller) == [3, 3]
        smaller[0].close()
        assert smaller[1].shrink().former_ranks == [1]


def test_a_healthy_group_can_recover_or_shrink_and_loses_no_one(fleet):
    with Job(fleet, [0, 1, 2]) as job:
        for _ in range(5):
            job.run(ferry.Group.recover)
            job.assert_usable()
            job.groups = job.run(ferry.Group.shrink)
            job.assert_usable()


@pytest.mark.parametrize("way_on", ["shrink", "replace"])
def test_a_rank_that_wakes_in_a_later_epoch_is_fenced(fleet, stack, way_on):
    stale = Process(stack, fleet.addresses[2], 2, 3)
    clients, groups = join(fleet, [0, 1], 3)
    assert stale.answer() == "joined"
    with frozen(stale.pid):
        for error in errors_of(lambda group: group.barrier(timeout=0.2), groups):
            assert_error(error, ferry.Timeout, ranks=[2])
        if way_on == "shrink":
            groups = in_threads(ferry.Group.shrink, groups)
        else:
            new = Process(stack, fleet.addresses[2], 2, 3)
            in_threads(ferry.Group.recover, groups)
            assert new.answer() == "joined"
            new.process.kill()  # Even an empty seat is not the stale rank's again.
    stale.start("add()")
    assert stale.answer().startswith("Timeout [2]")
    for call in "recover", "shrink":
        stale.start(f"group.{call}()")
        assert stale.answer().startswith("PeerLost [2] group 'g' goes on without this rank")
    if way_on == "replace":
        groups = in_threads(ferry.Group.shrink, groups)
    assert in_threads(add, groups) == [3, 3]
    for client in clients:
        client.close()


def test_after_a_recovery_that_times_out_the_survivors_can_still_shrink(fleet):
    with Job(fleet, [0, 1, 2, 2]) as job:
        job.clients[2].close()
        eager, idle = job.groups[:2], job.groups[3]
        for error in errors_of(lambda group: group.recover(timeout=1), eager):
            assert_error(error, ferry.Timeout, "did not join", ranks=[2, 3])
        for error in errors_of(lambda group: group.shrink(timeout=1), eager):
            assert_error(error, ferry.Timeout, "did not call shrink", ranks=[3])
        assert in_threads(lambda group: add(group.shrink()), eager) == [3, 3]
        with pytest.raises(ferry.PeerLost, match="goes on without this rank 3"):
            idle.shrink(timeout=0.2)


def test_a_survivors_seat_is_its_own_until_it_closes_or_joins_anew(fleet):
    with Job(fleet, [0, 1]) as job, fleet[2].connect() as other:
        job.groups[1].close()
        with pytest.raises(ferry.PeerLost):
            job.groups[0].barrier()
        with pytest.raises(ferry.AlreadyExists):
            other.group(job.name, 0, 2)
        clients = [job.clients[0], other]
        anew = in_threads(lambda rank: clients[rank].group(job.name, rank, 2), range(2))
        assert in_threads(add, anew) == [3, 3]
        with pytest.raises(ferry.InvalidArgument, match="joined that group anew"):
            job.groups[0].recover()


def test_a_shrink_goes_on_when_a_rank_that_it_waits_for_dies(fleet):
    with Job(fleet, [0, 1]) as job, ThreadPoolExecutor() as threads:
        shrinking = threads.submit(job.groups[0].shrink)
        with pytest.raises(ferry.PeerLost, match="it called shrink"):
            job.groups[1].barrier()
        with pytest.raises(ferry.InvalidArgument, match="is forming again"):
            job.groups[0].barrier()
        job.clients[1].close()
        assert shrinking.result(PATIENCE).size == 1


def test_a_restarted_coordinator_learns_who_sits_where():
    with Fleet(3, "--peer_timeout=20s") as fleet, Job(fleet, [1, 2, 2], name="g") as running:
        with Job(fleet, [1, 0, 2]) as hit:
            fleet[0].kill()
            running.assert_usable()
            survivors = [hit.groups[0], hit.groups[2]]
            for error in errors_of(ferry.Group.barrier, survivors):
                assert_error(error, ferry.PeerLost, "node 'node0'", ranks=[1])
            fleet[0].start()
            assert in_threads(lambda group: add(group.shrink()), survivors) == [3, 3]
        with fleet[0].connect() as intruder, pytest.raises(ferry.AlreadyExists):
            intruder.group("g", 0, 3)
        running.assert_usable()
        running.clients[1].close()
        assert in_threads(lambda g: g.shrink().former_ranks, running.groups[::2]) == [[0, 2]] * 2


def test_a_daemon_that_wakes_is_the_one_left_out_and_then_rejoins():
    with Fleet(3, "--peer_timeout=1s") as fleet, Job(fleet, [0, 1, 2]) as job:
        with frozen(fleet[1].pid):
            survivors = job.groups[::2]
            for error in errors_of(ferry.Group.barrier, survivors):
                assert_error(error, ferry.PeerLost, "node 'node1'", "within 1s", ranks=[1])
            eventually(lambda: len(fleet[0].status()["members"]) == 2)
        fleet.await_members()
        with pytest.raises(ferry.PeerLost, match="goes on without this rank 1"):
            job.groups[1].shrink()
        assert in_threads(lambda group: add(group.shrink()), survivors) == [3, 3]
        with Job(fleet, [1, 2]) as new:
            new.assert_usable()


def test_neither_a_slow_rank_nor_a_busy_daemon_is_taken_for_dead():
    with Fleet(2, "--peer_timeout=2s", "--threads=1") as fleet, Job(fleet, [0, 1]) as job:
        waiting = job.groups[0].barrier(sync_op=False)
        busy = job.clients[1]
        wide, narrow = busy.zeros(32 * MIB, "float64"), busy.empty(32 * MIB, "float8_e5m2")
        while float(busy.status()["cpu_time"].rstrip("s")) < 5:
            busy.move(wide.numpy(), narrow)
        assert not waiting.done()
        job.groups[1].barrier()
        waiting.wait(PATIENCE)


def gloo_ports(daemon):
    """Those that it listens on, but for gRPC's."""
    own = set()
    for fd in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(fd))
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    ports = {int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}
    return ports - {int(daemon.tcp_address.rpartition(":")[2])}


@pytest.mark.parametrize(
    "words",
    [
        None,
        b"",
        b"GET / HTTP/1.1\r\nHost: ferry\r\nUser-Agent: a health check\r\n\r\n",
        struct.pack("<6Q", 56, 1, 5, 0, 8, 0) + b"12345678",  # Data that no one has asked for.
    ],
    ids=["closes", "idles", "http", "gloo"],
)
def test_a_stranger_at_a_gloo_port_does_not_keep_the_group_from_forming(words):
    with Fleet(2, "--peer_timeout=2s") as fleet, ThreadPoolExecutor() as threads:
        clients = [daemon.connect() for daemon in fleet]
        second = threads.submit(clients[1].group, "g", 1, 2)
        eventually(lambda: fleet[0].status()["directory_entry_count"] == "1")
        with socket.socket() as stranger:
            with frozen(fleet[1].pid):
                first = threads.submit(clients[0].group, "g", 0, 2)
                eventually(lambda: gloo_ports(fleet[0]))
                stranger.connect((fleet[0].tcp_address.partition(":")[0], *gloo_ports(fleet[0])))
                stranger.close() if words is None else stranger.sendall(words)
                eventually(lambda: not gloo_ports(fleet[0]))
            assert in_threads(add, [first.result(PATIENCE), second.result(PATIENCE)]) == [3, 3]
