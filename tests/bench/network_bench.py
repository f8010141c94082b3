"""Relays and links, from daemon to daemon, with each node in a network namespace of its own.

A run lasts from the call of `prefetch` on all readers until the last has the version. Node 0 has
the trainer.
"""

import collections
import contextlib
import os
import re
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path
from statistics import median
from subprocess import PIPE

import numpy as np
from rows import Row, by_turns
from settings import MIB, Settings

import tensorferry as ferry
from daemons import Fleet
from harness import eventually, in_threads
from switch import Switch

SETTINGS = Settings.read()
READER_COUNT = 16

Run = collections.namedtuple("Run", "seconds sent_bytes")  # The bytes are the trainer's node's.


class Cluster:
    def __init__(self, stack, reader_count, size, *flags):
        self.switch = stack.enter_context(Switch(1 + reader_count))
        self.fleet = stack.enter_context(
            Fleet(1 + reader_count, *flags, hosts=self.switch.fleet_hosts)
        )
        self.clients = [stack.enter_context(daemon.connect()) for daemon in self.fleet]
        self.size, self.step, self.random = SETTINGS.size(size), 0, np.random.default_rng(0)
        self.words = self.random.integers(1 << 16, size=self.size // 2, dtype=np.uint16)

    def publish(self, share=1):
        self.step += 1
        self.words[slice(None) if share == 1 else self.random.random(len(self.words)) < share] += 1
        tensors = {f"w{i}": part for i, part in enumerate(np.split(self.words, 128))}
        self.clients[0].publish("m", tensors, self.step, 0, 1).wait()

    def check(self, client):
        with client.fetch("m") as got:
            for i, part in enumerate(np.split(self.words, 128)):
                assert got.bytes_received == 0 and np.array_equal(got.tensors[f"w{i}"], part)

    def sync(self, reader_count, megabits=None, share=1, kill_after=None):
        readers = self.clients[1 : 1 + reader_count]
        if share < 1:
            self.sync(reader_count)  # The base.
        self.publish(share)
        self.switch.limit(megabits)
        lost = []

        def prefetch(client):
            try:
                client.prefetch("m").wait()
            except ferry.Unavailable:
                if not lost or client is not self.clients[lost[0]]:
                    raise
                readers.remove(client)

        if kill_after is not None:
            (killer := threading.Timer(kill_after, self.kill_a_relay, [lost])).start()
        sent_before, start = self.switch.sent_bytes(0), time.monotonic()
        in_threads(prefetch, list(readers))
        run = Run(time.monotonic() - start, self.switch.sent_bytes(0) - sent_before)
        self.switch.limit(None)
        for client in readers:
            self.check(client)
        if kill_after is not None:
            killer.join()
            assert SETTINGS.quick or len(readers) < reader_count, "the relay was killed too late"
            self.fleet[lost[0]].restart()
            self.clients[lost[0]] = self.fleet[lost[0]].connect()
            eventually(lambda: len(self.clients[0].status()["members"]) == len(self.fleet))
        return run

    def kill_a_relay(self, lost):
        """The first of the chain, so that its child must resume from the shards."""
        feeds = [client.status()["weights"]["feeds"] for client in self.clients]
        lost.append(next((n for n, f in enumerate(feeds) if f and not f[0]["is_from_relay"]), 1))
        os.kill(self.fleet[lost[0]].pid, signal.SIGKILL)


def is_wanted(work):
    return re.search(SETTINGS.only, f"goals: {work}")


def relays(stack):
    """The rates are low enough for the cores to carry 17 daemons."""
    cluster = None
    for name, megabits, share, kills, most in [
        ("200 Mbit/s", 200, 1, False, 1.3),
        ("1% changed, 10 Mbit/s", 10, 0.01, False, 1.5),
        ("a relay killed halfway, 200 Mbit/s", 200, 1, True, 2),
    ]:
        if not is_wanted(work := f"relays, 134 MB to {READER_COUNT} nodes, {name}"):
            continue
        if cluster is None:
            cluster = Cluster(stack, READER_COUNT, 128 * MIB)
            for _ in range(3):  # So that no run faults memory in.
                cluster.sync(READER_COUNT)
        kill_after = cluster.size * 8 / megabits / 1e6 / 2 if kills else None
        contenders = {
            "ferry": partial(cluster.sync, READER_COUNT, megabits, share, kill_after),
            "1 node": partial(cluster.sync, 1, megabits, share),
        }
        runs = by_turns(contenders, SETTINGS.repeats(3), warm_ups=0)
        samples = {name: [run.seconds for run in own] for name, own in runs.items()}
        sent = median(run.sent_bytes for run in runs["ferry"]) / cluster.size
        note = f"the trainer's node sends {sent:.3f} of the model"
        Row.of("goals", work, samples, {"1 node": round(1 / most, 3)}, note=note).send()


def one_gigabit(stack):
    if is_wanted(work := "one reader, 268 MB, encrypted, 1 Gbit/s"):
        cluster = Cluster(stack, 1, 256 * MIB)
        contenders = {
            "ferry": lambda: cluster.sync(1, 1000).seconds,
            "the link": lambda: cluster.size * 8 / 1e9,
        }
        Row.of("goals", work, by_turns(contenders, SETTINGS.repeats(5)), {"the link": 0.9}).send()


def peer(stack, cluster, library):
    """Gives a function that reads the bytes in a number of parts."""
    ends = []
    for host in cluster.switch.hosts:
        script = [sys.executable, Path(__file__).with_name("transport_peers.py")]
        command = [*script, library, host.address, str(cluster.size)]
        command += [holder.stdout.readline() for holder in ends]
        ends.append(stack.enter_context(host.launch(command, stdin=PIPE, stdout=PIPE, text=True)))
        stack.callback(ends[-1].kill)

    def read(part_count):
        # Their threads poll, which would slow the other contenders.
        for end in ends:
            end.send_signal(signal.SIGCONT)
        print(part_count, file=ends[1].stdin, flush=True)
        seconds = float(ends[1].stdout.readline())
        for end in ends:
            end.send_signal(signal.SIGSTOP)
        return seconds

    return read


def beside_transports(stack):
    if not is_wanted(work := "one reader, 268 MB, --trusted_network"):
        return
    cluster = Cluster(stack, 1, 256 * MIB, "--trusted_network")
    contenders = {"ferry": lambda: cluster.sync(1).seconds}
    for library in "NIXL", "Mooncake":
        read = peer(stack, cluster, library)
        contenders |= {f"{library}/{count} parts": partial(read, count) for count in (1, 4, 128)}
    samples = by_turns(contenders, SETTINGS.repeats(9), warm_ups=3)
    Row.of("goals", work, samples, {"NIXL": 1, "Mooncake": 1}).send()


if __name__ == "__main__":
    for part in relays, one_gigabit, beside_transports:
        with contextlib.ExitStack() as opened:
            part(opened)
