"""Clusters too large for the coordinator to tell each member about all the others itself."""

import numpy as np
import pytest

import tensorferry as ferry
from daemons import Fleet
from harness import PATIENCE, Job, assert_error, eventually, frozen, in_threads

COUNT = 18


@pytest.fixture
def fleet():
    """Node 0 has no ranks."""
    with Fleet(1 + COUNT, "--peer_timeout=8s", "--threads=1") as running:
        yield running


def assert_served(daemon, version):
    with daemon.connect() as client, client.fetch("m", timeout=PATIENCE) as got:
        expected = np.repeat(100 * version + np.arange(COUNT), 4)
        assert got.version == version and (np.asarray(got.tensors["w"]) == expected).all()


def test_every_holder_learns_of_a_commit_and_tells_the_next_coordinator(fleet):
    clients = [daemon.connect() for daemon in fleet[1:]]

    def publish(rank, version):
        state = {"w": ferry.Shard(np.full(4, 100 * version + rank), (4 * COUNT,), (4 * rank,))}
        return clients[rank].publish("m", state, version, rank, COUNT, run="job")

    def awaits_the_other_ranks():
        with pytest.raises((ferry.Timeout, ferry.NotFound)) as raised:
            clients[1].fetch("m", version=2, timeout=0.2)
        return "waits for" in str(raised.value)

    tasks = [publish(rank, 1) for rank in range(COUNT)]
    assert len({task.wait(PATIENCE).serial for task in tasks}) == 1

    # Rank 0's node would pass the manifest on to those of ranks 8 to 15.
    first = publish(0, 2)
    eventually(awaits_the_other_ranks)
    with frozen(fleet[1].pid):
        for task in [publish(rank, 2) for rank in range(1, COUNT)]:
            task.wait(PATIENCE)
    first.wait(PATIENCE)

    fleet[0].restart()
    assert_served(fleet[0], 2)
    for client in clients:
        client.close()


def test_all_ranks_hear_of_a_lost_node_though_few_watch_it(fleet):
    with Job(fleet, range(1, 1 + COUNT)) as job:
        job.assert_usable()
        del job.groups[12]
        with frozen(fleet[13].pid):
            for error in job.errors(ferry.Group.barrier):
                assert_error(error, ferry.PeerLost, "node 'node13'", ranks=[12])
            job.groups = in_threads(lambda group: group.shrink(timeout=PATIENCE), job.groups)
            job.size -= 1
            job.assert_usable()


def test_all_ranks_hear_of_a_leave_though_its_node_calls_few(fleet):
    with Job(fleet, range(1, 1 + COUNT)) as job:
        job.assert_usable()
        descriptors = fleet[COUNT].descriptor_count()
        # The last rank's leave passes through the nodes of ranks 2 and 0, which have left before.
        for rank in 2, 0, -1:
            job.groups.pop(rank).close()
        for error in job.errors(lambda group: group.recv(np.zeros(1), COUNT - 1)):
            assert_error(error, ferry.PeerLost, f"rank {COUNT - 1} has left", ranks=[COUNT - 1])
        assert fleet[COUNT].descriptor_count() < descriptors + 4
