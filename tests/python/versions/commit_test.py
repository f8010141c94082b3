"""What does not commit, and who hears of it."""

import os

import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorferry as ferry
from daemons import Fleet
from harness import MIB, PATIENCE, connect, eventually, frozen
from models import run_ferry
from operator_tools import command
from weight_harness import as_torch, assert_has, assert_same, filled, publish, shards_of


def publish_each(cluster, model, states, version=1, **options):
    """Returns the ranks' errors. Their nodes alternate."""
    clients = [connect(cluster, rank % 2) for rank in range(len(states))]
    tasks = [
        client.publish(model, state, version, rank, len(states), run="job", **options)
        for rank, (client, state) in enumerate(zip(clients, states, strict=True))
    ]
    errors = []
    for task in tasks:
        try:
            task.wait(PATIENCE)
        except ferry.Error as error:
            errors.append(error)
    return errors


def part(whole, rows, columns=None):
    columns = columns or slice(0, whole.shape[1])
    return ferry.Shard(whole[rows, columns], whole.shape, (rows.start, columns.start))


OVERLAPS = {
    "replicas": lambda w: [w, w, w],
    "replicas beside shards": lambda w: [part(w, slice(200, 300)), *[part(w, slice(0, 200))] * 2],
    "rows that overlap": lambda w: [part(w, slice(200, 300)), w[:0], part(w, slice(0, 201))],
    "columns of a whole": lambda w: [w, w[:0], part(w, slice(0, 300), slice(7, 9))],
}


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_ranks_that_differ_in_one_bit_of_a_box_commit_nothing(cluster, reader, model, overlap):
    def states(last_ranks_own):
        values = OVERLAPS[overlap](whole)[:2] + OVERLAPS[overlap](last_ranks_own)[2:]
        return [
            {"bias": torch.ones(3)} | ({"w": w} if getattr(w, "shape", [1])[0] else {})
            for w in values
        ]

    whole = torch.randn(300, 100)
    whole[0, 0] = torch.nan
    assert not publish_each(cluster, model, states(whole.clone()))
    other = whole.clone()
    other.view(torch.int32)[200 if overlap == "rows that overlap" else 199, 8] ^= 1
    errors = publish_each(cluster, model, states(other), 2)
    ranks = [1, 2] if overlap == "replicas beside shards" else [0, 2]
    assert [(type(error), error.ranks) for error in errors] == [(ferry.Mismatch, ranks)] * 3
    assert f"of 'w' is not the same on rank {ranks[0]} and on rank 2" in str(errors[0])
    assert reader.fetch(model).version == 1


def test_buffers_that_are_named_may_differ_and_all_readers_get_the_lowest_ranks(cluster, model):
    norms = [torch.nn.BatchNorm1d(4) for _ in range(2)]
    for norm in norms:
        norm(torch.randn(8, 4))
    states = [norm.state_dict() for norm in norms]
    assert "'running_mean'" in str(publish_each(cluster, model, states)[0])
    assert not publish_each(cluster, model, states, 2, per_rank=["running_*"])
    for node in range(3):
        assert_same(as_torch(connect(cluster, node).fetch(model)), dict(states[0]))
    states[1]["weight"] = torch.zeros(4)
    assert "'weight'" in str(publish_each(cluster, model, states, 3, per_rank=["running_*"])[0])


def test_a_failure_is_in_the_status_until_the_next_commit():
    with Fleet(2) as fleet, fleet[1].connect() as client:
        with pytest.raises(ferry.Mismatch):
            client.publish("m", shards_of(filled(1), 0, 2), 1).wait(PATIENCE)
        for daemon in fleet:
            assert "version 1 of model 'm' did not commit: no rank has" in command(daemon, "status")
        client.publish("m", filled(2), 2).wait(PATIENCE)
        assert "did not commit" not in command(fleet[0], "status")


@pytest.mark.parametrize("step", [1, 10, 10**12, 1_800_000_000 * 10**9])
def test_a_step_or_a_time_is_refused_as_newer_than(trainer, model, step):
    publish([trainer], model, filled(1), step)
    for call in trainer.fetch, lambda *a, **k: trainer.prefetch(*a, **k).wait(PATIENCE):
        with pytest.raises(
            ferry.InvalidArgument, match=f"newer_than is {step}, which is no serial"
        ):
            call(model, newer_than=step)


def test_two_jobs_never_make_one_version(cluster, reader, model):
    clients = {(job, rank): connect(cluster, rank) for job in (1, 2) for rank in (0, 1)}
    with pytest.raises(ferry.InvalidArgument, match="run="):
        clients[1, 0].publish(model, shards_of(filled(1), 0, 2), 7, 0, 2)

    def offer(job, rank):
        shard = shards_of(filled(job), rank, 2)
        return clients[job, rank].publish(model, shard, 2, rank, 2, run=str(job))

    first = offer(1, 0)
    with pytest.raises(ferry.Timeout, match="waits for rank 1"):
        reader.fetch(model, version=2, newer_than=0, timeout=0.2)
    second = offer(2, 1)
    with pytest.raises(ferry.Mismatch, match="a newer run"):
        first.wait(PATIENCE)
    with pytest.raises(ferry.Mismatch, match="a newer run"):
        offer(1, 1).wait(PATIENCE)
    for task in offer(2, 0), second:
        task.wait(PATIENCE)
    assert_has(reader, model, 2)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_reader_that_waits_for_a_step_does_not_get_the_one_that_a_fenced_run_left(restarts):
    with Fleet(2, "--peer_timeout=1s") as fleet:
        client = fleet[1].connect()
        for step in 9, 10, 11:
            publish([client], "m", filled(step), step, run="first", keep=5)
        assert_has(client, "m", 11)
        publish([client], "m", filled(10), 10, run="second", keep=5)
        if restarts:
            fleet[0].restart()
        assert_has(client, "m", 9, version=9, newer_than=0)
        with pytest.raises(ferry.Timeout, match="no version 11 of its current run"):
            client.fetch("m", version=11, newer_than=0, timeout=0.1)
        waiting = client.prefetch("m", version=11, newer_than=0)
        publish([client], "m", {"w": torch.ones(1)}, 11, run="second", keep=5)
        waiting.wait(PATIENCE)
        got = client.fetch("m", version=11, newer_than=0)
        assert (got.run, got.bytes_received) == ("second", 0)


def test_a_stored_step_is_not_taken_for_the_awaited_one_before_the_other_nodes_are_back():
    with Fleet(2, "--peer_timeout=60s", saves=True) as (hub, other):
        publish([hub.connect()], "m", filled(11), 11, run="first")
        publish([other.connect()], "m", filled(10), 10, run="second")
        eventually(lambda: all(version.on_disk for version in hub.connect().versions("m")))
        other.kill()
        hub.restart()
        assert_has(client := hub.connect(), "m", 11, version=11)
        with pytest.raises(ferry.Timeout, match="no version 11 of its current run"):
            client.fetch("m", version=11, newer_than=0, timeout=0.1)


def test_ferry_publish_keeps_the_history_of_a_node_that_is_not_back_yet(folder):
    safetensors.numpy.save_file({"w": np.ones(4)}, os.fspath(folder / "model.safetensors"))
    with Fleet(2) as (hub, other):
        trainer = other.connect()
        for step in 1, 2, 3:
            publish([trainer], "m", filled(step), step, keep=5)
        with frozen(other.pid):
            hub.restart()
            for label in 100, 101:
                command(hub, "publish", "m", folder, f"--version={label}")
        client = hub.connect()
        eventually(lambda: [v.version for v in client.versions("m")] == [1, 2, 3, 100, 101])


def test_a_cached_step_is_not_taken_for_the_awaited_one_while_the_current_run_is_unknown():
    with Fleet(3) as (hub, trainers, engines):
        trainer, reader = trainers.connect(), engines.connect()
        publish([trainer], "m", filled(11), 11, run="first")
        assert_has(reader, "m", 11)
        publish([trainer], "m", filled(10), 10, run="second")
        hub.kill()
        with pytest.raises(ferry.Unavailable, match="which run is current"):
            reader.fetch("m", version=11, newer_than=0, timeout=0)
        assert_has(reader, "m", 11, version=11)
        with frozen(trainers.pid):
            hub.start()
            with pytest.raises((ferry.Timeout, ferry.Unavailable), match="current"):
                reader.fetch("m", version=11, newer_than=0, timeout=1)


def test_ferry_publish_neither_fences_a_trainer_nor_cuts_its_history_unless_told_to(folder):
    safetensors.numpy.save_file({"w": np.ones(4)}, os.fspath(folder / "model.safetensors"))
    with Fleet(1) as (daemon,):

        def labels():
            with daemon.connect() as client:
                return [info.version for info in client.versions("m")]

        with daemon.connect() as trainer:
            for step in 1, 2, 3:
                publish([trainer], "m", filled(step), step, keep=5)
            assert "--take_over" in command(daemon, "publish", "m", folder, exit_code=1)
            publish([trainer], "m", filled(4), 4, keep=5)
        eventually(lambda: daemon.status()["client_count"] == 1)
        command(daemon, "publish", "m", folder)
        assert labels() == [1, 2, 3, 4, 5]

        trainer = daemon.connect()
        publish([trainer], "m", filled(6), 6, keep=5)
        command(daemon, "publish", "m", folder, "--take_over", "--keep=2")
        assert labels() == [6, 7]
        with pytest.raises(ferry.Mismatch, match="a newer run"):
            publish([trainer], "m", filled(8), 8)


def test_a_drop_leaves_a_fenced_run_fenced_while_its_successor_lives(cluster, trainer, model):
    with connect(cluster, 1) as stale, connect(cluster, 2) as twin:
        publish([stale], model, filled(1), 1, run="old")
        publish([trainer], model, filled(2), 2, run="new")
        trainer.drop(model)
        with pytest.raises(ferry.Mismatch, match="a newer run has taken over"):
            publish([twin], model, filled(3), 3, run="old")
    publish([trainer], model, filled(4), 4, run="new")


def test_the_cli_does_not_publish_over_a_trainer_that_outlived_the_coordinator(folder):
    safetensors.numpy.save_file({"w": np.ones(3)}, folder / "model.safetensors")
    with Fleet(2) as fleet, fleet[1].connect() as trainer:
        publish([trainer], "m", filled(1), 1)
        fleet[0].restart()
        with fleet[0].connect() as reader:
            assert_has(reader, "m", 1, newer_than=0)
        assert (
            "--take_over" in run_ferry("--address", fleet[0].address, "publish", "m", folder).stderr
        )
        trainer.close()
        eventually(
            lambda: not run_ferry("--address", fleet[0].address, "publish", "m", folder).returncode
        )


def test_a_model_that_has_never_committed_keeps_no_room():
    half = ferry.Shard(np.ones(8 * MIB, np.uint8), (16 * MIB,), (0,))
    with Fleet(1, "--memory_limit=26M") as fleet, fleet[0].connect() as client:
        with pytest.raises(ferry.Timeout):
            client.publish("stuck", {"w": half}, 1, 0, 2, run="job", timeout=0).wait(PATIENCE)
        client.publish("other", {"w": np.ones(20 * MIB, np.uint8)}, 1).wait(PATIENCE)


def test_placeholders_of_experts_are_refused_among_whole_tensors(trainer, model):
    state = {"mlp.experts.down_proj": np.ones(0), "a.weight": np.ones(2), "b.weight": np.ones(2)}
    with pytest.raises(ferry.InvalidArgument, match="placeholders"):
        trainer.publish(model, state, 1)
