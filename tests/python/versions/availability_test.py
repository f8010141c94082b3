"""A version is served for as long as its bytes are in some replica, cached copy or file."""

import threading

import numpy as np
import pytest
import torch

import tensorferry as ferry
from daemons import Fleet
from harness import MIB, PATIENCE, Job, assert_error, eventually, in_threads
from weight_harness import assert_has, filled, held, publish, shards_of


def publish_replicas(clients, version, shard_count, count=1000):
    """As HSDP does, or with one shard, DDP."""
    tasks = [
        client.publish(
            "m",
            shards_of(filled(version, count), rank % shard_count, shard_count),
            version,
            rank,
            len(clients),
            run="job",
        )
        for rank, client in enumerate(clients)
    ]
    for task in tasks:
        task.wait(PATIENCE)


def kill(fleet, *nodes):
    for node in nodes:
        fleet[node].kill()
    alive = sum(daemon.process.poll() is None for daemon in fleet)
    eventually(lambda: len(fleet[0].status()["members"]) == alive)


def half(rank, dtype=torch.int64):
    return shards_of({"w": torch.zeros(1000, dtype=dtype)}, rank, 2)


@pytest.mark.parametrize("shard_count, dead", [(1, [1, 2, 4]), (2, [1, 4])])
def test_replicas_serve_until_the_last_of_some_shard_has_died(shard_count, dead):
    with Fleet(5) as fleet:
        publish_replicas([daemon.connect() for daemon in fleet[1:]], 1, shard_count)
        kill(fleet, *dead)
        far = fleet[0].connect()
        assert far.versions("m")[0].unavailable_reason is None
        assert_has(fleet[3].connect(), "m", 1, timeout=0)
        kill(fleet, 3)
        with pytest.raises(ferry.Unavailable, match="version 1 of model 'm' lacks a shard"):
            far.fetch("m", timeout=0)


def test_replicas_serve_from_their_disks_when_one_node_never_returns():
    with Fleet(3, "--peer_timeout=1s", saves=True) as fleet:
        publish_replicas([daemon.connect() for daemon in fleet[1:]], 1, 1)
        eventually(lambda: fleet[0].connect().versions("m")[0].on_disk)
        for daemon in fleet:
            daemon.kill()
        for daemon in fleet[0], fleet[2]:
            daemon.start()
        assert_has(fleet[0].connect(), "m", 1)


def test_a_fetch_goes_on_from_a_replica_when_its_holder_dies_midway():
    count = 8 * MIB
    with Fleet(3, "--parcel_size=1K") as fleet:
        trainers, reader = [daemon.connect() for daemon in fleet[1:]], fleet[0].connect()
        publish_replicas(trainers, 1, 1, count)
        running = reader.prefetch("m")
        eventually(lambda: any(held(trainer, "sent_bytes") for trainer in trainers))
        fleet[1 if held(trainers[0], "sent_bytes") else 2].kill()
        running.wait(PATIENCE)
        assert assert_has(reader, "m", 1, count).bytes_received == 0


def test_a_group_counts_the_bytes_of_a_version_that_it_lost_midway():
    count = 8 * MIB
    with Fleet(3, "--parcel_size=1K") as fleet, Job(fleet, [0, 0]) as job:
        publish([job.clients[0]], "m", filled(1, count), 1)
        publish([trainer := fleet[2].connect()], "m", filled(2, count), 2, run="later")

        def fetch(rank):
            if rank == job.size:
                eventually(lambda: held(trainer, "sent_bytes") > MIB)
                return fleet[2].kill()
            options = {"group": job.groups[rank], "timeout": PATIENCE}
            return assert_has(job.clients[rank], "m", 1, count, **options).bytes_received

        assert sum(in_threads(fetch, range(3))[:2]) > MIB // 2


def test_other_nodes_cached_copies_serve_when_the_trainers_node_has_died():
    with Fleet(4) as fleet:
        publish([fleet[3].connect()], "m", filled(1), 1)
        for node in 1, 2:
            fleet[node].connect().fetch("m", into=half(node - 1))
        eventually(lambda: fleet[0].connect().versions("m"))
        kill(fleet, 3)
        got = assert_has(fleet[0].connect(), "m", 1, newer_than=0, timeout=PATIENCE)
        assert got.bytes_received > 8000


def test_a_copy_that_was_cast_serves_only_the_same_cast():
    whole = {"w": torch.randn(64, 64)}
    with Fleet(3) as fleet:
        publish([fleet[2].connect()], "m", whole, 1)
        (engine := fleet[1].connect()).fetch("m", dtype="bfloat16")
        kill(fleet, 2)
        part = torch.zeros(32, 64, dtype=torch.bfloat16)
        engine.fetch("m", into={"w": ferry.Shard(part, (64, 64), (32, 0))}, timeout=0)
        assert torch.equal(part, whole["w"][32:].bfloat16())
        for client in engine, fleet[0].connect():
            with pytest.raises(ferry.Unavailable, match="lacks a shard"):
                client.fetch("m", timeout=0)


@pytest.mark.parametrize("keep", [2, 1], ids=["listed", "retired"])
def test_an_older_cached_copy_is_served_when_the_newest_cannot_be_had(keep):
    with Fleet(3) as fleet, Job(fleet, [0, 1]) as job:
        trainer, (ahead, behind) = fleet[2].connect(), job.clients
        publish([trainer], "m", filled(4), 4, keep=keep)
        ahead.fetch("m", into=half(0))
        behind.fetch("m", into=half(1))
        publish([trainer], "m", filled(5), 5, keep=keep)
        ahead.fetch("m", into=half(0))
        kill(fleet, 2)

        def fetch(rank, **options):
            into = half(rank)
            got = job.clients[rank].fetch("m", into=into, timeout=PATIENCE, **options)
            assert torch.equal(into["w"].local, filled(got.version)["w"][500 * rank :][:500])
            return got.version

        assert [fetch(0), fetch(1)] == [5, 4]
        assert job.run(lambda group: fetch(group.rank, group=group)) == [4, 4]
        assert job.run(lambda group: fetch(group.rank, group=group, newer_than=0)) == [4, 4]


def test_a_group_that_waits_passes_over_a_version_that_one_rank_cannot_have():
    with Fleet(3) as fleet, Job(fleet, [0, 1]) as job:
        publish([fleet[2].connect()], "m", filled(1), 1)
        job.clients[0].fetch("m", into=half(0))
        kill(fleet, 2)

        def wait(group, timeout=PATIENCE):
            client, into = job.clients[group.rank], half(group.rank)
            return client.fetch("m", newer_than=0, into=into, group=group, timeout=timeout).version

        for error in job.errors(lambda group: wait(group, 0.2)):
            assert_error(error, ferry.Unavailable, "lacks a shard")
        steps = [lambda: job.run(wait), lambda: publish([fleet[0].connect()], "m", filled(2), 2)]
        assert in_threads(lambda step: step(), steps)[0] == [2, 2]


def test_a_missing_tensor_is_not_taken_from_an_older_version(cluster, trainer, model):
    publish([trainer], model, filled(1) | {"head": torch.ones(2)}, 1)
    publish([trainer], model, filled(2), 2)
    with Job(cluster, [1, 2]) as job:
        for error in job.errors(
            lambda g: job.clients[g.rank].fetch(model, names=["head"], group=g)
        ):
            assert_error(error, ferry.NotFound, "version 2", "'head'")


def test_a_groups_fetch_waits_for_a_late_rank_by_its_own_timeout(cluster, trainer, model):
    publish([trainer], model, filled(1), 1)
    with Job(cluster, [1, 2]) as job:
        groups = in_threads(lambda r: job.clients[r].group(model, r, 2, timeout=1), [0, 1])

        def fetch(rank):
            if rank == 1:  # It comes once the group's own timeout has passed.
                with pytest.raises(ferry.Timeout):
                    job.clients[1].fetch("nothing", newer_than=0, timeout=1.5)
            return job.clients[rank].fetch(model, group=groups[rank], timeout=PATIENCE).version

        assert in_threads(fetch, [0, 1]) == [1, 1]
        errors = []
        alone = threading.Thread(
            target=lambda: errors.extend(
                job.errors(lambda g: g.rank or job.clients[0].fetch(model, group=g, timeout=0.1))
            )
        )
        alone.start()
        alone.join(PATIENCE / 2)  # The job's group would wait for twice as long.
        assert_error(errors[0], ferry.Timeout, ranks=[1])


@pytest.mark.parametrize("size", [32 * MIB, MIB], ids=["own arena", "shared arena"])
def test_a_refused_allocation_evicts_nothing(size):
    with Fleet(2, "--memory_limit=256M") as fleet:
        fleet[1].connect().publish("m", {"w": np.ones(size, np.uint8)}, 1).wait(PATIENCE)
        client = fleet[0].connect()
        client.prefetch("m").wait(PATIENCE)
        kill(fleet, 1)
        taken = client.empty(100 * MIB, "uint8")
        with pytest.raises(ferry.OutOfMemory):
            client.empty(200 * MIB, "uint8")
        with pytest.raises(ferry.OutOfMemory):
            client.publish("other", {"w": np.zeros(200 * MIB, np.uint8)}, 1)
        assert client.fetch("m", timeout=0).tensors["w"].numpy().all() and taken.numel()
