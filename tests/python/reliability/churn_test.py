"""Many groups and clients, in turn and at once."""

import numpy as np

import tensorferry as ferry
from daemons import Fleet
from harness import FULL_SIZE, MIB, SANITIZED, Job, eventually, started

DOOMED = """
    import os, sys, tensorferry as ferry
    for name in sys.stdin:
        if os.fork() == 0:
            client = ferry.connect(os.environ["AT"])
            group, x = client.group(name.strip(), 1, 2), client.zeros(1 << 20, "uint8")
            x.numpy()
            group.all_reduce(x)
            os.kill(os.getpid(), 9)
        os.wait()
"""


def churn(fleet, doomed, rounds):
    """Every other round ends with a killed client."""
    for turn in range(rounds):
        if turn % 2 == 0:
            with Job(fleet, [0, 1], remote=turn % 4 == 0) as job:
                job.assert_usable()
                job.clients[1].publish(job.name, {"w": np.arange(9)}, 1).wait()
                job.clients[0].fetch(job.name).close()
                job.clients[0].drop(job.name)
            continue
        print(turn, file=doomed.stdin, flush=True)
        with fleet[0].connect() as client, client.group(str(turn), 0, 2) as group:
            try:
                while True:
                    group.all_reduce(np.zeros(1 << 20, np.uint8))
            except ferry.PeerLost as lost:
                assert lost.ranks == [1]


def is_idle(status):
    return (status["client_count"], status["groups"], status["directory_entry_count"]) == (
        1,
        [],
        "0",
    ) and status["memory"][0]["reserved_bytes"] == "0"


def test_descriptors_threads_and_memory_stay_flat():
    rounds = 2000 if FULL_SIZE else 120
    with Fleet(2) as fleet, started(DOOMED, AT=fleet.addresses[1]) as doomed:

        def measure():
            figures = [
                (d.descriptor_count(), d.figure("Threads"), d.figure("RssAnon")) for d in fleet
            ]
            return np.array(figures)

        def settle():
            eventually(lambda: all(is_idle(daemon.status()) for daemon in fleet))

        churn(fleet, doomed, rounds // 5)
        settle()
        before = measure()
        churn(fleet, doomed, rounds)
        settle()
        # Idle threads take some seconds to exit, and their number follows the last burst.
        eventually(lambda: (measure()[:, :2] <= before[:, :2] + [0, 4]).all())
        after = measure()
        print(f"descriptors, threads and KiB of each daemon: {before.tolist()}, {after.tolist()}")
        assert SANITIZED or (after[:, 2] - before[:, 2] < 2048).all()


def test_a_killed_clients_memory_comes_back():
    hog = """
        import os, tensorferry as ferry
        view = ferry.connect(os.environ["AT"]).zeros(56 << 20, "uint8").numpy()
        print("holding"), input()
    """
    with Fleet(1, "--memory_limit=64M") as (daemon,), started(hog, AT=daemon.address) as process:
        client = daemon.connect()
        assert process.stdout.readline() == "holding\n"
        assert int(client.status()["memory"][0]["used_bytes"]) == 56 * MIB
        process.kill()
        eventually(lambda: client.status()["memory"][0]["reserved_bytes"] == "0")
        client.empty(60 * MIB, "uint8")


def check_gather_and_sum(group):
    out, x = np.zeros((group.size, 1000), np.int64), np.arange(1000) * 100 + group.rank
    group.all_gather(out, x)
    assert np.array_equal(out, np.arange(1000) * 100 + np.arange(group.size)[:, None])
    large = np.arange(50_000) + group.rank
    group.all_reduce(large)
    assert np.array_equal(large, np.arange(50_000) * group.size + sum(range(group.size)))


def test_64_clients_at_once():
    with Fleet(2) as fleet, Job(fleet, [0] * 64 + [1]) as job:
        assert job.clients[0].status()["client_count"] == 64
        job.run(check_gather_and_sum)


def test_16_daemons_in_one_group():
    with Fleet(16, "--threads=1") as fleet, Job(fleet, range(16)) as job:
        job.run(check_gather_and_sum)
        fleet[5].kill()
        assert all(error.ranks == [5] for error in job.errors(ferry.Group.barrier)[6:])
        del job.groups[5]
        job.run(lambda group: check_gather_and_sum(group.shrink()))
