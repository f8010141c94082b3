"""Runs collectives, publishes and fetches on five daemons under faults, and checks every result.

Faults come in bursts that overlap. After each burst, all the work must get going again. The seed
fixes the faults and their times; where they catch the work is up to the machine.
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time

import roles
from daemons import Fleet
from etcd_servers import Etcd
from harness import PATIENCE, frozen
from network import Network

PEER_TIMEOUT = 0.5
# Of the trainers, and then of the readers. Nodes 3 and 4 have no shards, so they take from relays.
NODES, NODE_COUNT = [0, 1, 2, 2, 0, 1, 3, 4], 5
WEIGHTS = {
    "kill_worker": 5,
    "kill_daemon": 5,
    "stop_worker": 2,
    "stop_daemon": 3,
    "partition": 4,
    "delay": 2,
}
ETCD_COUNT = 3  # On the hosts after the daemons'.
ETCD_WEIGHTS = {
    "kill_leader": 3,
    "stop_leader": 2,
    "cut_off_leader": 2,
    "kill_etcd": 2,
    "stop_etcd": 2,
}


class Chaos:
    """Each fault is a context, within which it lasts."""

    def __init__(self, fleet, network, seed, etcd):
        self.etcd, self.weights = etcd, WEIGHTS | (ETCD_WEIGHTS if etcd else {})
        self.fleet, self.network, self.choices = fleet, network, random.Random(seed)
        self.board, self.counts = roles.new_board(), collections.Counter()
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["roles"])
        self.workers = [self._start_worker(index) for index in range(len(NODES))]
        self.slowest = self.relayed_count = 0

    def run(self, fault_count):
        self._await_progress()
        for burst in itertools.count(1):
            if self.counts.total() >= fault_count:
                return
            self.blackout() if burst % 20 == 5 else self.burst()
            self._await_progress()
            for daemon in self.fleet[3:]:
                self.relayed_count += sum(
                    f["is_from_relay"] for f in daemon.status()["weights"]["feeds"]
                )
            if burst % 50 == 0:
                print(f"{self.counts.total()} faults so far", flush=True)

    def burst(self):
        workers = self.choices.sample(range(len(NODES)), 3)
        nodes = self.choices.sample(range(NODE_COUNT), 3)
        count = self.choices.randint(1, 3)
        kinds = self.choices.choices(list(self.weights), self.weights.values(), k=count)
        on_leader = next((i for i, kind in enumerate(kinds) if "leader" in kind), None)
        if on_leader is not None:
            leader = self.fleet.index(self.fleet.leader())
            nodes = [node for node in range(NODE_COUNT) if node != leader]
            nodes = self.choices.sample(nodes, 3)
            nodes[on_leader] = leader
            kinds = [kind for i, kind in enumerate(kinds) if i == on_leader or "leader" not in kind]
        with contextlib.ExitStack() as lasting:
            for kind, worker, node in zip(kinds, workers, nodes, strict=False):
                time.sleep(self.choices.expovariate(30))
                lasting.enter_context(getattr(self, kind)(worker if "worker" in kind else node))
                self.counts[kind] += 1
            # Some are over before they can be noticed.
            is_brief = all(kind.startswith("kill") for kind in kinds)
            longest = 0.1 if is_brief else 1.6 * PEER_TIMEOUT
            time.sleep(self.choices.uniform(0, longest if on_leader is None else 3))

    def blackout(self):
        """All is killed. What was known to be on disk, or something newer, must be served."""
        with self.fleet.leader().connect() as client:
            saved = [info.serial for info in client.versions("m") if info.on_disk]
        self._check_alive()
        with contextlib.ExitStack() as dead_workers:
            with contextlib.ExitStack() as dead_daemons:
                for node in self.choices.sample(range(NODE_COUNT), NODE_COUNT):
                    dead_daemons.enter_context(self.kill_daemon(node))
                for index in range(len(NODES)):
                    dead_workers.enter_context(self.kill_worker(index))
            self.counts["blackout"] += 1
            with self.fleet[self.choices.randrange(NODE_COUNT)].connect() as client:
                assert not saved or roles.fetch_and_check(client) >= max(saved), "a version is LOST"

    @contextlib.contextmanager
    def kill_worker(self, index):
        worker = self.workers[index]
        worker.kill()
        worker.join()
        assert worker.exitcode == -9, f"worker {index} had failed"
        yield
        self.workers[index] = self._start_worker(index)

    @contextlib.contextmanager
    def kill_daemon(self, node):
        self.fleet[node].kill()
        assert self.fleet[node].process.returncode == -9, f"daemon {node} had DIED"
        yield
        self.fleet[node].start()

    def stop_worker(self, index):
        return frozen(self.workers[index].pid)

    def stop_daemon(self, node):
        return frozen(self.fleet[node].pid)

    kill_leader, stop_leader = kill_daemon, stop_daemon

    @contextlib.contextmanager
    def cut_off_leader(self, node):
        """From all the daemons, and perhaps from etcd."""
        others = range(NODE_COUNT + self.choices.choice([0, ETCD_COUNT]))
        cuts = [route for other in others for route in [(node, other), (other, node)]]
        self.network.cuts += cuts
        yield
        del self.network.cuts[-len(cuts) :]

    @contextlib.contextmanager
    def kill_etcd(self, node):
        """Two of these in a burst may cost etcd its quorum."""
        member = self.etcd[node % ETCD_COUNT]
        if member.process.poll() is not None:
            yield
            return
        member.kill()
        yield
        member.start()

    @contextlib.contextmanager
    def stop_etcd(self, node):
        process = self.etcd[node % ETCD_COUNT].process
        process.send_signal(signal.SIGSTOP)
        yield
        process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def partition(self, node):
        """From some of the others or from all, and in one direction or in both."""
        others = [other for other in range(len(self.network.hosts)) if other != node]
        others = self.choices.sample(others, self.choices.choice([1, 2, len(others)]))
        cuts = [(node, other) for other in others]
        if self.choices.random() < 0.8:
            cuts += [(other, node) for other in others]
        self.network.cuts += cuts
        yield
        del self.network.cuts[-len(cuts) :]

    @contextlib.contextmanager
    def delay(self, node):
        routes = [(node, other) for other in range(NODE_COUNT)]
        self.network.delays |= dict.fromkeys(routes, self.choices.uniform(0.005, PEER_TIMEOUT))
        yield
        self.network.delays |= dict.fromkeys(routes, 0)

    def close(self):
        for worker in self.workers:
            worker.kill()

    def _start_worker(self, index):
        role = roles.train if index < roles.TRAINER_COUNT else roles.read
        arguments = self.fleet.addresses[NODES[index]], index, self.board
        worker = self.processes.Process(target=role, args=arguments, daemon=True)
        worker.start()
        return worker

    def _check_alive(self):
        for node, daemon in enumerate(self.fleet):
            assert daemon.process.poll() is None, f"daemon {node} has DIED: {daemon.process}"
        for index, worker in enumerate(self.workers):
            assert worker.is_alive(), f"worker {index} has failed: {worker}"

    def _await_progress(self):
        def progress():
            return (
                self.board.commits[: roles.TRAINER_COUNT]
                + self.board.fetches[roles.TRAINER_COUNT :]
            )

        # By two, since one may have been under way.
        start, before = time.monotonic(), progress()
        while not all(now >= then + 2 for now, then in zip(progress(), before, strict=True)):
            self._check_alive()
            assert time.monotonic() < start + PATIENCE, f"a HANG, from {before} to {progress()}"
            time.sleep(0.005)
        self.slowest = max(self.slowest, time.monotonic() - start)


def main():
    parser = argparse.ArgumentParser(prog="./dev chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="default %(default)s")
    parser.add_argument("--seed", type=int, default=1, help="default %(default)s")
    parser.add_argument("--etcd", action="store_true", help="elect through three etcd members")
    options = parser.parse_args()
    if os.geteuid() != 0:  # Only root may make network namespaces, if only in a user namespace.
        os.execvp("unshare", ["unshare", "--user", "--map-root-user", sys.executable, *sys.argv])

    start = time.monotonic()
    with Network(NODE_COUNT + options.etcd * ETCD_COUNT) as network, contextlib.ExitStack() as own:
        etcd_hosts = network.fleet_hosts[NODE_COUNT:]
        etcd = own.enter_context(Etcd(ETCD_COUNT, hosts=etcd_hosts)) if etcd_hosts else None
        flags = f"--peer_timeout={PEER_TIMEOUT}s", "--memory_limit=256M", "--parcel_size=64K"
        flags += ("--etcd_plaintext",) if etcd else ()
        joining = {"hosts": network.fleet_hosts, "etcd": etcd and etcd.join}
        with Fleet(NODE_COUNT, *flags, saves=True, **joining) as fleet:
            with contextlib.closing(Chaos(fleet, network, options.seed, etcd)) as chaos:
                chaos.run(options.faults)
                assert not any(d.status()["weights"]["storage_problems"] for d in fleet)
                assert chaos.relayed_count > 0, "no reader took from a relay"
                left_count = sum(daemon.log.count("leaving relay") for daemon in fleet)
                elected_count = sum(daemon.log.count("elected as") for daemon in fleet)

    print(f"seed {options.seed}: {chaos.counts.total()} faults in {time.monotonic() - start:.0f} s")
    print(", ".join(f"{count} {kind}" for kind, count in sorted(chaos.counts.items())))
    print("by all workers:", ", ".join(f"{sum(n)} {k}" for k, n in chaos.board._asdict().items()))
    print(f"{chaos.relayed_count} sampled copies came from relays; {left_count} relays were left")
    if etcd:
        print(f"{elected_count} elections")
    print(f"the work got going again within {chaos.slowest:.1f} s of each burst")
    print("no wrong byte, no mixed version, no hang, and no death that was not injected")


if __name__ == "__main__":
    main()
