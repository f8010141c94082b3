"""Weight sync's pending versions, threads, records and descriptors are bounded."""

import contextlib
import resource

import numpy as np
import pytest

import tensorferry as ferry
from daemons import Fleet
from harness import MIB, PATIENCE, SANITIZED, eventually, frozen
from weight_harness import assert_has, filled, held, publish, shards_of


def publish_regardless(client, *arguments, **options):
    """Each earlier failure is raised once."""
    for _ in range(8):
        with contextlib.suppress(ferry.PeerLost):
            return client.publish(*arguments, **options)
    raise AssertionError("it never published")


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_publishes_that_wait_for_the_coordinator_keep_only_the_newest_few(fault):
    count = 2 * MIB
    with Fleet(2, "--memory_limit=256M") as (hub, node), contextlib.ExitStack() as outage:
        client = node.connect()
        publish([client], "m", filled(0, count), 0)
        client.prefetch("m").wait(PATIENCE)
        hub.kill() if fault == "killed" else outage.enter_context(frozen(hub.pid))
        for step in range(1, 40):
            last = publish_regardless(client, "m", filled(step, count), step, run="job")
        outage.close()
        assert held(client, "shard_count") <= 1 + 5 and held(client, "copy_count") == 1
        assert client.zeros(128 * MIB, "uint8").numel()
        if fault == "killed":
            assert "superseded" in client.status()["weights"]["publish_failures"][0]
            hub.start()
        last.wait(PATIENCE)
        assert_has(client, "m", 39, count)


def test_publishes_that_wait_for_a_rank_keep_only_the_newest_few(trainer, reader, model):
    def offer(step, rank):
        shard = shards_of(filled(step), rank, 2)
        return publish_regardless((trainer, reader)[rank], model, shard, step, rank, 2, run="job")

    before, first = held(trainer, "shard_count"), offer(0, 0)
    for step in range(1, 30):
        offer(step, 0)
    with pytest.raises(ferry.PeerLost, match="superseded .* before rank 1"):
        first.wait(PATIENCE)
    eventually(lambda: held(trainer, "shard_count") - before <= 4)
    offer(29, 1).wait(PATIENCE)
    assert_has(reader, model, 29)


def test_a_quick_trainer_that_never_waits_loses_no_publish():
    with Fleet(2) as (_, node), node.connect() as client:
        tasks = [client.publish("m", filled(step), step) for step in range(200)]
        for task in tasks:
            task.wait(PATIENCE)


def test_fetches_that_wait_for_a_version_or_for_their_turn_take_no_thread():
    state = {str(i): np.full(MIB // 8, i) for i in range(250)}
    with Fleet(2) as (holder, engine):
        readers = [daemon.connect() for daemon in (holder, engine)]
        before = [daemon.figure("Threads") for daemon in (holder, engine)]
        tasks = [one.prefetch("m", newer_than=0, names=[name]) for name in state for one in readers]
        eventually(lambda: all(one.status()["running_op_count"] == "250" for one in readers))
        holder.connect().publish("m", state, 1).wait(PATIENCE)
        for task in tasks:
            task.wait(PATIENCE)
        # Idle threads linger, so this counts the most that there have been.
        after = [daemon.figure("Threads") for daemon in (holder, engine)]
        assert max(np.subtract(after, before)) < 60
        assert (readers[1].fetch("m", names=["249"]).tensors["249"].numpy() == 249).all()


def test_reading_a_model_name_by_name_does_not_fill_the_heap_or_cost_the_whole_copy():
    state = {f"layers.{i // 100}.experts.{i}.weight": np.full(256, i) for i in range(5000)}
    with Fleet(2, "--memory_limit=64M") as (holder, engine):
        holder.connect().publish("m", state, 1).wait(PATIENCE)
        client = engine.connect()
        client.prefetch("m").wait(PATIENCE)
        before = engine.figure("RssAnon")
        for name in list(state)[:1200]:
            with client.fetch("m", names=[name]) as got:
                assert np.array_equal(got.tensors[name], state[name])
        assert SANITIZED or engine.figure("RssAnon") - before < 32 * 1024
        assert held(client, "copy_count") <= 1024 and client.fetch("m").bytes_received == 0


def test_idle_copies_leave_descriptors_for_others():
    state = {str(i): np.full(5 * MIB, i, np.uint8) for i in range(100)}
    with Fleet(1) as (daemon,), daemon.connect() as client:
        daemon.limit(resource.RLIMIT_NOFILE, 128)
        client.publish("m", state, 1).wait(PATIENCE)
        for name in state:
            client.prefetch("m", names=[name]).wait(PATIENCE)
        assert daemon.descriptor_count() < 64


def test_versions_and_drop_work_past_the_size_of_a_message():
    with Fleet(2) as (hub, other):
        trainer, client = hub.connect(), other.connect()
        for step in range(270):
            publish([trainer], "m", filled(step, 1), step, keep=1024, metadata=f"{step:>260000}")
        publish([trainer], "n", filled(0), 0)
        expected = [(step, step) for step in range(270)]
        assert [(info.version, int(info.metadata)) for info in client.versions("m")] == expected
        assert [info.model for info in client.versions()] == ["m"] * 270 + ["n"]
        assert [(info.version, int(info.metadata)) for info in client.drop("m")] == expected
