"""Times how soon a fault is noticed, and how soon a group works again, with the default flags."""

import contextlib
import multiprocessing
import os
import random
import signal
import statistics
import time

import numpy as np

import tensorferry as ferry
from daemons import Fleet
from etcd_servers import Etcd
from harness import MIB, Job, eventually, frozen
from network import Network

PROCESSES = multiprocessing.get_context("forkserver")


def peer(address, boss):
    """Rank 1. It holds 256 MiB, and sends them when it is told to."""
    client = ferry.connect(address)
    x = client.empty(256 * MIB, "uint8")
    x.numpy()[:] = 1
    boss.send("ready")
    boss.recv()
    group = client.group("g", 1, 2)
    with contextlib.suppress(ferry.Error):
        group.all_reduce(np.ones(1))
        boss.recv()
        group.broadcast(x, root=1)
    boss.recv()


class Trial:
    def __init__(self, fleet):
        self.fleet, self.client, self.group = fleet, fleet[0].connect(), None
        self.landing = self.client.zeros(256 * MIB, "uint8")
        self.seat_a_peer()

    def seat_a_peer(self):
        """Returns the time from its call to join until a collective has ended."""
        self.pipe, theirs = PROCESSES.Pipe()
        self.peer = PROCESSES.Process(
            target=peer, args=(self.fleet[1].address, theirs), daemon=True
        )
        self.peer.start()
        self.pipe.recv()
        start = time.monotonic()
        self.pipe.send("join")
        if self.group is None:
            self.group = self.client.group("g", 0, 2)
        else:
            self.group.recover()
        x = np.ones(1)
        self.group.all_reduce(x)
        assert x == 2
        return time.monotonic() - start

    def time_to_fail(self, fault, mid_payload):
        view = self.landing.numpy()
        view[0] = 0
        task = self.group.broadcast(self.landing, root=1, sync_op=False)
        if mid_payload:
            self.pipe.send("broadcast")
            eventually(lambda: view[0])
        start = time.monotonic()
        with fault:
            try:
                task.wait()
            except ferry.PeerLost as lost:
                assert lost.ranks == [1]
                return time.monotonic() - start
        raise AssertionError("the payload had arrived")


@contextlib.contextmanager
def killed(pid):
    os.kill(pid, signal.SIGKILL)
    yield


def one_round(fleet, trial):
    for mid_payload, when in (False, "between ops"), (True, "in a 256 MiB broadcast"):
        start = time.monotonic()
        yield f"a trainer is killed {when}", trial.time_to_fail(killed(trial.peer.pid), mid_payload)
        eventually(lambda: fleet[1].status()["memory"][0]["reserved_bytes"] == "0")
        if not mid_payload:
            yield "its memory is free", time.monotonic() - start
        yield "its successor joins, and the group recovers", trial.seat_a_peer()

        yield f"a daemon is killed {when}", trial.time_to_fail(killed(fleet[1].pid), mid_payload)
        trial.peer.kill()
        start = time.monotonic()
        fleet[1].restart()
        assert len(fleet[1].status()["members"]) == 2
        yield "it is started again, and rejoins", time.monotonic() - start
        trial.seat_a_peer()
    yield "a daemon is stopped", trial.time_to_fail(frozen(fleet[1].pid), mid_payload=True)
    trial.peer.kill()
    start = time.monotonic()
    trial.group.shrink().barrier()
    yield "the group shrinks", time.monotonic() - start


@contextlib.contextmanager
def partitioned(network, others):
    network.cuts += [route for other in others for route in [(0, other), (other, 0)]]
    yield


def time_a_partition():
    with Network(2) as network, Fleet(2, hosts=network.fleet_hosts) as fleet:
        trial = Trial(fleet)
        seconds = trial.time_to_fail(partitioned(network, [1]), mid_payload=True)
        trial.peer.kill()
        return seconds


def time_a_failover(fault):
    """Until the other two nodes have committed a version and formed a group. Host 3 has etcd."""
    with Network(4) as network, Etcd(hosts=network.fleet_hosts[3:]) as etcd:
        with Fleet(3, "--etcd_plaintext", hosts=network.fleet_hosts, etcd=etcd.join) as fleet:
            assert fleet.leader() is fleet[0]
            with fleet[1].connect() as client, contextlib.ExitStack() as lasting:
                client.publish("m", {"w": np.ones(4)}, 1).wait()
                time.sleep(random.uniform(0, 2.5))  # To any moment between two heartbeats.
                start = time.monotonic()
                lasting.enter_context(fault(network, fleet[0].pid))
                task = client.publish("m", {"w": np.ones(4)}, 2)
                with Job(fleet, [1, 2]):
                    task.wait()
                    return time.monotonic() - start


FAILOVERS = {
    "the leader is killed": lambda _, pid: killed(pid),
    "the leader is stopped": lambda _, pid: frozen(pid),
    "the leader is cut off": lambda network, _: partitioned(network, [1, 2, 3]),
    "the leader is cut off, but reaches etcd": lambda network, _: partitioned(network, [1, 2]),
}


def main():
    times = {}
    for _ in range(5):
        with Fleet(2) as fleet:
            for name, seconds in one_round(fleet, Trial(fleet)):
                times.setdefault(name, []).append(seconds * 1000)
    if os.geteuid() == 0:
        times["the network is cut"] = [time_a_partition() * 1000 for _ in range(5)]
        for name, fault in FAILOVERS.items():
            times[name] = [time_a_failover(fault) * 1000 for _ in range(5)]
    else:
        print("# left out: the partition and the failovers, which need root")
    print(f"# {'until the error, or until it works':50} {'median (ms)':>11} {'worst (ms)':>11}")
    for name, samples in times.items():
        print(f"  {name:50} {statistics.median(samples):11.0f} {max(samples):11.0f}")


if __name__ == "__main__":
    main()
