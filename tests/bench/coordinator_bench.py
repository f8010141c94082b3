"""Measures what each member of a cluster costs its coordinator, as the slope between two sizes."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from daemons import Fleet

RANKS_PER_MEMBER = 8
SIZES = 8, 32


def processor_time(daemon):
    threads = Path(f"/proc/{daemon.pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def cost_of(daemon, work, repeats):
    work()
    start = processor_time(daemon)
    for _ in range(repeats):
        work()
    return (processor_time(daemon) - start) / repeats


def measure(member_count):
    """The coordinator itself has no ranks."""
    size, steps = member_count * RANKS_PER_MEMBER, itertools.count()
    with Fleet(1 + member_count) as fleet, ThreadPoolExecutor(size) as threads:
        clients = [member.connect() for member in fleet[1:] for _ in range(RANKS_PER_MEMBER)]

        def form_a_group():
            name = f"g{next(steps)}"
            for group in list(threads.map(lambda r: clients[r].group(name, r, size), range(size))):
                group.close()

        def commit():
            step, state = next(steps), {"w": np.zeros(4)}
            tasks = [c.publish("m", state, step, r, size, run="job") for r, c in enumerate(clients)]
            for task in tasks:
                task.wait()

        costs = {
            "idle, µs of a core each second": 1e6 * cost_of(fleet[0], lambda: time.sleep(1), 15),
            "forming and closing a group, µs": 1e6 * cost_of(fleet[0], form_a_group, 3),
            "committing a version, µs": 1e6 * cost_of(fleet[0], commit, 10),
            "memory, KB": fleet[0].figure("RssAnon") * 1.024,
        }
        for client in clients:
            client.close()
        return costs


if __name__ == "__main__":
    few, many = map(measure, SIZES)
    print(f"# {f'members, of {RANKS_PER_MEMBER} ranks':34} {SIZES[0]:9} {SIZES[1]:9}  each more")
    for name, cost in few.items():
        slope = (many[name] - cost) / (SIZES[1] - SIZES[0])
        print(f"  {name:34} {cost:9.0f} {many[name]:9.0f} {slope:10.0f}")
