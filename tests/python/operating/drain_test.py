"""SIGTERM, and what a service manager hears."""

import signal
import socket
import subprocess

import numpy as np
import pytest

import tensorferry as ferry
from daemons import Daemon, Fleet
from harness import MIB, PATIENCE, Job, assert_error, eventually
from operator_tools import command


def start_draining(fleet, job):
    """Rank 1 has an all_reduce open on node 1, which then gets SIGTERM."""
    values = np.full(3, 2.0)
    task = job.groups[1].all_reduce(values, sync_op=False)
    eventually(lambda: "in all_reduce" in command(fleet[0], "status"))
    fleet[1].process.terminate()
    eventually(lambda: job.clients[1].status()["is_draining"])
    return task, values


def test_accepted_work_ends_well_and_new_work_is_refused():
    with Fleet(2, "--grace_period=10m") as fleet, Job(fleet, [0, 1, 1]) as job:
        task, values = start_draining(fleet, job)
        for daemon in fleet:
            assert "draining" in command(daemon, "status")
        command(fleet[1], "health", "--alive")
        command(fleet[1], "health", exit_code=1)
        for new_work in [
            fleet[1].connect,
            job.groups[1].barrier,
            lambda: job.clients[1].group("new", 0, 1),
            lambda: job.clients[1].slice_intervals(job.clients[1].zeros([2], "int8"), [(0, 1)]),
            lambda: job.clients[1].publish("m", {"w": np.ones(1)}, 1, 0, 1),
        ]:
            with pytest.raises(ferry.Unavailable, match="shutting down"):
                new_work()

        # Rank 2's call is new too, but its neighbour waits in it.
        others = [np.full(3, 1.0), np.full(3, 4.0)]
        tasks = [job.groups[2 * i].all_reduce(others[i], sync_op=False) for i in range(2)]
        for one in [task, *tasks]:
            one.wait(PATIENCE)
        assert np.array([values, *others]).tolist() == [[7.0] * 3] * 3
        assert fleet[1].process.wait(PATIENCE) == 0
        with pytest.raises(ferry.PeerLost):
            job.groups[0].barrier()


@pytest.mark.parametrize("second_signal", [None, signal.SIGTERM, signal.SIGINT])
def test_work_that_does_not_end_fails_after_the_grace_period_or_a_second_signal(second_signal):
    with Fleet(2, f"--grace_period={'10m' if second_signal else '1s'}") as fleet:
        with Job(fleet, [0, 1]) as job:
            task = job.groups[1].barrier(sync_op=False)
            eventually(lambda: "in barrier" in command(fleet[0], "status"))
            fleet[1].process.terminate()
            eventually(lambda: "draining" in fleet[1].log)
            if second_signal:
                fleet[1].process.send_signal(second_signal)
            assert fleet[1].process.wait(PATIENCE) == 0
            assert ("--grace_period is over" in fleet[1].log) == (second_signal is None)
            with pytest.raises((ferry.Unavailable, ferry.PeerLost)):
                task.wait(PATIENCE)
            with pytest.raises(ferry.Error) as lost:
                job.groups[0].barrier()
            assert_error(lost.value, ferry.PeerLost, ranks=[1])


def test_a_committed_version_reaches_the_disk_first():
    weights = np.arange(8 * MIB)
    with Fleet(1, "--grace_period=10m", saves=True) as fleet:
        with fleet[0].connect() as client:
            client.publish("m", {"w": weights}, 5, 0, 1).wait(PATIENCE)
            assert fleet[0].stop() == 0
        fleet[0].restart()
        with fleet[0].connect() as client, client.fetch("m") as got:
            assert got.version == 5 and (np.asarray(got.tensors["w"]) == weights).all()


def test_refused_calls_do_not_hold_it_up():
    with Fleet(1, "--grace_period=10m") as fleet, Job(fleet, [0]) as job:
        fleet[0].process.terminate()
        eventually(lambda: job.errors(ferry.Group.barrier) and fleet[0].process.poll() == 0)


def test_a_reader_that_waits_for_a_version_does_not_hold_it_up():
    with Fleet(1, "--grace_period=10m") as fleet, fleet[0].connect() as client:
        waiting = client.prefetch("m", newer_than=0, timeout=600)
        eventually(lambda: client.status()["running_op_count"] == "1")
        assert fleet[0].stop() == 0
        with pytest.raises(ferry.Unavailable):
            waiting.wait(PATIENCE)


def test_systemd_hears_when_it_is_ready_and_when_it_stops(folder):
    def launch(words, env, **options):
        return subprocess.Popen(words, env=env | {"NOTIFY_SOCKET": f"{folder}/notify"}, **options)

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"{folder}/notify")
        manager.settimeout(PATIENCE)
        daemon = Daemon(folder, "d", ["--insecure"], launch=launch)
        daemon.start()
        assert manager.recv(64) == b"READY=1"
        assert daemon.stop() == 0
        assert manager.recv(64) == b"STOPPING=1"
