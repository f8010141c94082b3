"""Measures how a coordinator's processor time grows when its cluster grows tenfold."""

import contextlib
import itertools
import json
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import tensorferry as ferry
from daemons import Fleet

RANKS_PER_MEMBER = 8
MOST_GROWTH = 12
ROWS = {
    "idle": "each idle second",
    "first commit": "a job's first commit",
    "commit": "a later commit",
    "lookup": "a fetch's lookup",
    "group": "forming a group",
}


def thread_times(daemon):
    times = {}
    for thread in Path(f"/proc/{daemon.pid}/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            times[thread] = int((thread / "schedstat").read_text().split()[0]) / 1e9
    return times


def cost_of(daemon, work, repeats=1):
    """The median."""
    costs = []
    for _ in range(repeats):
        before = thread_times(daemon)
        work()
        costs.append(sum(now - before.get(task, 0) for task, now in thread_times(daemon).items()))
    return statistics.median(costs)


def on_real_daemons(member_count):
    """The coordinator itself has no ranks."""
    with Fleet(1 + member_count, "--threads=1") as fleet:
        costs = {"idle": cost_of(fleet[0], lambda: time.sleep(10)) / 10}

    # All members share this host's few cores, so a busy one may be silent for long.
    size, steps = member_count * RANKS_PER_MEMBER, itertools.count()
    flags = "--threads=1", "--peer_timeout=30m"
    with Fleet(1 + member_count, *flags) as fleet, ThreadPoolExecutor(size) as threads:
        clients = [member.connect() for member in fleet[1:] for _ in range(RANKS_PER_MEMBER)]

        def commit():
            step, tasks = next(steps), []
            for rank, client in enumerate(clients):
                state = {"w": ferry.Shard(np.zeros(8), (8 * size,), (8 * rank,))}
                tasks.append(client.publish("m", state, step, rank, size, run="job"))
            for task in tasks:
                task.wait()

        def look_up():
            for _ in range(200):
                clients[0].fetch("m").close()

        def join(rank, name):
            return clients[rank].group(name, rank, size, timeout=900)

        def form():
            groups.extend(threads.map(join, range(size), itertools.repeat(f"g{next(steps)}")))

        groups = []
        costs["first commit"] = cost_of(fleet[0], commit)
        costs["commit"] = cost_of(fleet[0], commit, 9)
        costs["lookup"] = cost_of(fleet[0], look_up, 3) / 200
        costs["group"] = cost_of(fleet[0], form, 3)
        for daemon in fleet:
            daemon.process.kill()
        return costs


def in_one_process(member_count):
    return json.loads(subprocess.check_output([sys.argv[1], str(member_count)]))


def print_table(title, measure, sizes):
    few, many = map(measure, sizes)
    print(f"# {title:32} {sizes[0]:9} {sizes[1]:9}  growth")
    for name, text in ROWS.items():
        growth = many[name] / few[name]
        verdict = "" if growth <= MOST_GROWTH else f"  over {MOST_GROWTH}x"
        print(f"  {text:32} {1e3 * few[name]:9.2f} {1e3 * many[name]:9.2f} {growth:6.1f}x{verdict}")
    sys.stdout.flush()


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print(f"# the coordinator's processor time in ms, by members of {RANKS_PER_MEMBER} ranks each")
    print_table("real daemons", on_real_daemons, (20, 200))
    print_table("in one process", in_one_process, (102, 1024))
