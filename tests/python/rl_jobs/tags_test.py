"""A tagged version stays, and a rollback makes an earlier version the newest."""

import json
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import tensorferry as ferry
from daemons import Daemon, Fleet
from harness import MIB, PATIENCE, Job, connect, eventually, frozen, in_threads
from operator_tools import command
from stored_versions import fetched, flip, folders, publish, publish_and_save, values
from weight_harness import held

FIXTURE = Path("tests/python/testdata/state_format_1_marks")


def labels(client, model="m"):
    return [info.version for info in client.versions(model)]


def tags(client, model="m"):
    return {tag: info.version for info in client.versions(model) for tag in info.tags}


def publish_all(clients, versions, **options):
    for version in versions:
        publish(clients, version, **options)


def test_a_tagged_version_is_exempt_from_keep_until_its_last_tag_goes(trainer, reader, model):
    publish([trainer, reader], 1, model=model)
    assert reader.tag(model, "best").tags == ("best",)
    assert trainer.tag(model, "reference", version=1).tags == ("best", "reference")
    publish_all([trainer, reader], range(2, 6), model=model)
    assert labels(reader, model) == [1, 4, 5]
    got = reader.fetch(model, tag="best")
    assert got.version == 1 and np.array_equal(got.tensors["w"], values(1, 1000))
    assert reader.describe(model, tag="reference").version.version == 1
    assert reader.fetch(model).version == 5
    trainer.tag(model, "best", version=4)
    assert tags(reader, model) == {"reference": 1, "best": 4}
    trainer.untag(model, "reference")
    assert labels(reader, model) == [4, 5]
    with pytest.raises(ferry.NotFound, match="'reference'"):
        reader.fetch(model, tag="reference")


def test_a_trainer_tags_what_it_has_just_published_without_waiting(trainer, model):
    for step in range(20):
        trainer.publish(model, {"w": values(step, 1000)}, step)
        assert trainer.tag(model, "last", version=step if step % 2 else None).version == step


def test_a_tag_stays_with_its_version_when_a_new_run_uses_the_label_again(trainer, model):
    first = trainer.publish(model, {"w": np.zeros(3)}, 1, run="a").wait()
    trainer.publish(model, {"w": np.ones(3)}, 1, run="b").wait()
    trainer.tag(model, "old", version=first)
    assert trainer.fetch(model, tag="old").tensors["w"].numpy().sum() == 0
    assert trainer.fetch(model, version=first).run == "a"
    assert trainer.fetch(model, version=1).run == "b"


def test_a_group_fetches_by_tag_and_a_follower_waits_for_the_tag_to_move(cluster, trainer, model):
    publish_all([trainer], [1, 2], model=model)
    tagged = trainer.tag(model, "stable", 1)
    with Job(cluster, [1, 2]) as job:
        pairs = list(zip(job.clients, job.groups, strict=True))
        got = in_threads(lambda own: own[0].fetch(model, tag="stable", group=own[1]).version, pairs)
        assert got == [1, 1]
        moving = job.clients[0].prefetch(model, tag="stable", newer_than=tagged.serial)
        with pytest.raises(ferry.Timeout, match="later version"):
            trainer.fetch(model, tag="stable", newer_than=tagged.serial, timeout=0)
        trainer.tag(model, "stable", 2)
        assert moving.wait(PATIENCE).version == 2


def test_bad_requests_name_their_cause_and_change_nothing(trainer, model):
    publish_all([trainer], [1, 2, 3], model=model)
    before = trainer.versions(model)
    for kind, phrase, call in [
        (ferry.NotFound, "no version 1", lambda: trainer.tag(model, "x", 1)),
        (ferry.NotFound, "no version 1", lambda: trainer.rollback(model, 1)),
        (ferry.NotFound, "no tag 'x'", lambda: trainer.untag(model, "x")),
        (ferry.NotFound, "'x'", lambda: trainer.rollback(model, tag="x")),
        (ferry.InvalidArgument, "empty", lambda: trainer.tag(model, "")),
        (ferry.InvalidArgument, "tag is 3", lambda: trainer.tag(model, 3)),
        (ferry.InvalidArgument, "which version", lambda: trainer.rollback(model)),
        (ferry.InvalidArgument, "not both", lambda: trainer.fetch(model, 2, tag="x")),
        (ferry.InvalidArgument, "--state_dir", lambda: trainer.wait_for_disk(model)),
    ]:
        with pytest.raises(kind, match=phrase):
            call()
    assert trainer.versions(model) == before


def test_a_drop_takes_the_tags_of_its_versions(trainer, model):
    publish_all([trainer], [1, 2], model=model)
    trainer.tag(model, "a", 1)
    trainer.tag(model, "b", 2)
    trainer.drop(model, 1)
    with pytest.raises(ferry.NotFound):
        trainer.fetch(model, tag="a")
    assert tags(trainer, model) == {"b": 2}
    trainer.drop(model)
    publish([trainer], 2, model=model)
    with pytest.raises(ferry.NotFound):
        trainer.fetch(model, tag="b")


def test_a_rollback_moves_followers_with_no_copy_and_the_trainer_goes_on(cluster, reader, model):
    with connect(cluster, 0) as first, connect(cluster, 2) as second:
        ranks = [first, second]
        publish(ranks, 1, model=model, count=MIB)
        good = reader.fetch(model)
        publish(ranks, 2, model=model, count=MIB)
        into = {"w": np.zeros(MIB, np.int64)}
        bad = reader.fetch(model, into=into)
        following = reader.prefetch(model, newer_than=bad.serial)
        # Half of the trainer's next version is pending meanwhile.
        half = [
            ferry.Shard(part, [MIB], [r * MIB // 2])
            for r, part in enumerate(np.split(values(3, MIB), 2))
        ]
        pending = first.publish(model, {"w": half[0]}, 3, 0, 2, run="job")
        shard_bytes = held(second, "shard_bytes")
        restored = reader.rollback(model, version=1)
        assert (restored.version, restored.run) == (1, "job") and restored.serial > bad.serial
        assert following.wait(PATIENCE).serial == restored.serial
        got = reader.fetch(model, newer_than=bad.serial, into=into)
        assert (got.version, got.serial, got.bytes_received) == (good.version, restored.serial, 0)
        assert np.array_equal(into["w"], values(1, MIB))
        assert labels(reader, model) == [2, 1] and held(second, "shard_bytes") == shard_bytes
        second.publish(model, {"w": half[1]}, 3, 1, 2, run="job")
        assert pending.wait(PATIENCE).serial > restored.serial
        assert labels(reader, model) == [1, 3]


def test_a_reader_that_waits_for_a_step_does_not_get_another_runs_through_a_rollback(
    trainer, model
):
    publish([trainer], 8, model=model, run="old", keep=3)
    publish([trainer], 6, model=model, run="resumed", keep=3)
    trainer.rollback(model, 8)
    assert trainer.fetch(model, version=6, newer_than=0, timeout=0).run == "resumed"
    with pytest.raises(ferry.Timeout, match="current run"):
        trainer.fetch(model, version=8, newer_than=0, timeout=0)


def test_a_tagged_version_is_on_disk_when_tag_returns_and_then_leaves_memory():
    with Fleet(2, saves=True) as fleet:
        clients = [daemon.connect() for daemon in fleet]
        publish_all(clients, [1, 2], count=MIB)
        assert clients[0].tag("m", "best", 1).on_disk
        publish_and_save(clients, 3, 4, 5, count=MIB)
        eventually(lambda: sorted(folders(fleet[1])) == [1, 4, 5])
        assert held(clients[1], "shard_count") == 2
        fleet.restart()
        assert fetched(fleet[0], tag="best") == 1
        publish_and_save(clients := [daemon.connect() for daemon in fleet], 6, 7, run="again")
        eventually(lambda: sorted(folders(fleet[1])) == [1, 6, 7])
        clients[1].untag("m", "best")
        eventually(lambda: sorted(folders(fleet[0])) == sorted(folders(fleet[1])) == [6, 7])
        fleet.restart()
        assert fetched(fleet[0]) == 7 and tags(fleet[0].connect()) == {}


@pytest.mark.parametrize("saves", [False, True])
def test_tags_and_a_rollback_outlive_the_coordinator_and_fence_no_run(saves):
    with Fleet(2, "--peer_timeout=1s", saves=saves) as (hub, holder):
        trainer = holder.connect()
        publish([trainer], 1, run="old", keep=1)
        trainer.tag("m", "reference")
        publish_all([trainer], [2, 3, 4], run="new", keep=3)
        restored = trainer.rollback("m", tag="reference")
        hub.restart()
        eventually(lambda: labels(hub.connect()) == [3, 4, 1])
        assert hub.connect().fetch("m").serial == restored.serial
        publish_all([trainer], [5, 6, 7, 8], run="new", keep=3)
        assert fetched(hub, tag="reference") == 1
        with pytest.raises(ferry.Mismatch, match="newer run"):
            publish([holder.connect()], 2, run="old")


def test_with_no_coordinator_a_node_serves_the_rollback_and_refuses_to_guess_a_tag():
    with Fleet(3, "--peer_timeout=1s", saves=True) as (hub, holder, node):
        for version in 1, 2:
            publish([holder.connect()], version)
            assert fetched(node) == version
        holder.connect().tag("m", "best", 1)
        holder.connect().rollback("m", 1)
        recorded = node.state_dir / ".marks.json"
        eventually(
            lambda: recorded.exists() and len(json.loads(recorded.read_text())["marks"]) == 2
        )
        hub.kill()
        assert fetched(node) == fetched(holder) == 1
        with pytest.raises(ferry.Unavailable, match="which version has the tag"):
            node.connect().fetch("m", tag="best", timeout=0)


def test_with_no_disk_at_the_coordinator_a_rollback_that_misses_a_holder_fails():
    with Fleet(2, "--peer_timeout=1s") as (hub, holder):
        publish([holder.connect()], 1)
        with frozen(holder.pid), pytest.raises(ferry.Unavailable, match="not durable.*'node1'"):
            hub.connect().rollback("m", 1)


def tag_one_and_fail_to_save_another(daemon):
    """Version 1 is "best", and version 2 is only in memory."""
    client = daemon.connect()
    for version in -1, 0, 1:  # The limit also stops the daemon from making more shared memory.
        publish_and_save([client], version, count=100_000, keep=1)
    client.tag("m", "best")
    daemon.limit(resource.RLIMIT_FSIZE, 200_000)  # Room for the tags, and not for a shard.
    publish([client], 2, count=100_000, keep=1)
    return client


def test_a_tag_whose_version_cannot_be_written_fails_and_both_versions_stay():
    with Fleet(1, saves=True) as (daemon,):
        client = tag_one_and_fail_to_save_another(daemon)
        with pytest.raises(ferry.Unavailable, match="is set, but is not durable"):
            client.tag("m", "best")
        with pytest.raises(ferry.Unavailable, match="version 2 .* is not on disk"):
            client.wait_for_disk("m")
        assert labels(client) == [1, 2] and sorted(folders(daemon)) == [1]
        daemon.limit(resource.RLIMIT_FSIZE, resource.RLIM_INFINITY)
        eventually(lambda: client.versions("m")[-1].on_disk)
        client.tag("m", "best")
        eventually(lambda: sorted(folders(daemon)) == [2])


def test_a_crash_while_a_tag_moves_leaves_it_on_its_old_version():
    with Fleet(1, "--peer_timeout=1s", saves=True) as (daemon,):
        with pytest.raises(ferry.Unavailable, match="not durable"):
            tag_one_and_fail_to_save_another(daemon).tag("m", "best")
        daemon.kill()
        daemon.start()
        assert fetched(daemon, tag="best") == 1


def test_a_rollback_returns_only_when_its_version_is_on_disk():
    with Fleet(1, saves=True) as (daemon,):
        client = tag_one_and_fail_to_save_another(daemon)
        with pytest.raises(ferry.Unavailable, match="rollback is set, but is not durable"):
            client.rollback("m", 2)
        daemon.limit(resource.RLIMIT_FSIZE, resource.RLIM_INFINITY)
        publish_all([client], [3, 4, 5], count=4 * MIB, keep=3)
        assert client.rollback("m", 4).on_disk
        daemon.kill()
        daemon.start()
        assert fetched(daemon) == 4


def test_dropping_a_version_spares_the_others_with_its_label():
    with Fleet(1, saves=True) as (daemon,):
        client = daemon.connect()
        publish([client], 7, run="a")
        good = client.tag("m", "best")
        publish([client], 7, run="b")
        bad = client.wait_for_disk("m")
        with pytest.raises(ferry.InvalidArgument, match="of the model 'm'"):
            client.drop("other", bad)
        assert client.drop("m", bad) == [bad]
        with pytest.raises(ferry.NotFound):
            client.drop("m", bad)
        daemon.restart()
        assert daemon.connect().fetch("m").serial == good.serial


def test_a_version_that_is_waited_for_is_on_disk_whatever_the_trainer_does_next():
    with Fleet(2, saves=True) as fleet:
        clients = [daemon.connect() for daemon in fleet]
        publish_all(clients, range(1, 6), count=4 * MIB)
        assert clients[1].wait_for_disk("m", 4).on_disk
        fleet.restart()
        assert fetched(fleet[0], version=4) == 4


def test_a_daemon_does_not_start_with_damaged_tags():
    with Fleet(1, saves=True) as (daemon,):
        publish([client := daemon.connect()], 1)
        client.tag("m", "best")
        daemon.kill()
        marks = daemon.state_dir / ".marks.json"
        flip(marks, marks.read_text().index("best"))
        with pytest.raises(AssertionError, match=r"marks.json.*give up the tags"):
            daemon.start()
        assert sorted(folders(daemon)) == [1]


def test_the_stored_sample_opens_with_its_tag_and_its_rollback(folder):
    shutil.copytree(FIXTURE, folder / "state")
    daemon = Daemon(folder, "n", [f"--state_dir={folder}/state", "--insecure"])
    daemon.start()
    try:
        assert fetched(daemon) == 3 and fetched(daemon, tag="best") == 1
        assert daemon.connect().fetch_files("m", tag="best") == {"note.txt": b"the first"}
    finally:
        daemon.kill()


def test_the_command_shows_a_tag_as_text(cluster, trainer, model):
    publish([trainer], 1, model=model)
    command(cluster.addresses[1], "tag", model, "a\nb \x1b[2J")
    assert command(cluster.addresses[1], "versions", model).count("\n") == 2
    listed = json.loads(command(cluster.addresses[1], "versions", model, "--json"))
    assert listed["versions"][0]["tags"] == ["a\nb \x1b[2J"]
    assert "--version" in command(
        cluster.addresses[1], "rollback", model, "--version=1", "--tag=a", exit_code=2
    )
