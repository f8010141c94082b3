"""Publishing and fetching: what is asked for is what arrives, or else a clear error."""

import gc

import numpy as np
import pytest
import torch

import tensorferry as ferry
from harness import DTYPES, PATIENCE, Job, assert_error, connect, in_threads, random_bits
from weight_harness import (
    as_torch,
    assert_has,
    assert_same,
    filled,
    held,
    publish,
    shards_of,
)


def blank(state):
    return {name: torch.zeros_like(whole) for name, whole in state.items()}


@pytest.mark.parametrize("reader_node", [0, 2])
@pytest.mark.parametrize("remote", [False, True])
def test_rows_arrive_as_columns_in_every_dtype(cluster, model, reader_node, remote):
    state = {dtype: random_bits((7, 5, 3), dtype, seed) for seed, dtype in enumerate(DTYPES)}
    state |= {"scalar": torch.tensor(3), "empty": torch.empty(0, 4), "short": torch.ones(2, 1)}
    publish([connect(cluster, node, remote) for node in (0, 1, 1)], model, state, 7)
    with connect(cluster, reader_node, remote) as client:
        into = blank(state)
        for rank in range(2):
            got = client.fetch(model, into=shards_of(into, rank, 2, axis=1))
        assert (got.version, got.metadata) == (7, {})
        assert_same(into, state)
        assert_same(as_torch(client.fetch(model)), state)


def test_any_kind_of_tensor_is_published_and_filled_in_place(client, model):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    own = client.tensor(ferry.Shard(values, (3, 4), (0, 0)))
    state = {"numpy": values[::-1], "torch": torch.tensor(values).T, "ferry": own}
    state["parameter"] = torch.nn.Parameter(torch.tensor(values))
    client.publish(model, state, 1).wait()

    guarded, viewed = np.full((3, 9), -1, np.float32), client.zeros((4, 3), "float32")
    into = {
        "numpy": guarded[:, 1::2],
        "torch": viewed.torch(),
        "ferry": client.zeros((3, 4), "float32"),
    }
    into["parameter"] = torch.nn.Parameter(torch.zeros(3, 4))
    address = into["parameter"].data_ptr()
    assert client.fetch(model, into=into).tensors is into
    assert np.array_equal(guarded[:, 1::2], values[::-1]) and (guarded[:, ::2] == -1).all()
    assert np.array_equal(into["torch"], values.T) and np.array_equal(into["ferry"], values)
    assert np.array_equal(into["parameter"].detach(), values)
    assert into["parameter"].data_ptr() == address


def test_the_trainer_may_change_its_weights_as_soon_as_publish_returns(trainer, reader, model):
    state = filled(1)
    first = trainer.publish(model, shards_of(state, 0, 2), 1, rank=0, size=2, run="job")
    state["w"][:500] = 0
    assert not first.done()
    with pytest.raises(ferry.Timeout, match="waits for rank 1") as waiting:
        reader.fetch(model, version=1, timeout=0.05)
    assert waiting.value.ranks == [1] and reader.versions(model) == []
    trainer.publish(model, shards_of(state, 1, 2), 1, rank=1, size=2, run="job")
    first.wait(PATIENCE)
    assert_has(reader, model, 1)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_masters_are_cast_when_published_or_fetched(trainer, reader, model, narrow):
    state = {"w": torch.randn(300, 70).T, "d": torch.randn(5, 1).double(), "step": torch.tensor(9)}
    cast = state | {"w": state["w"].to(narrow), "d": state["d"].to(narrow)}
    publish([trainer], model, state, 1, dtype=narrow)
    wide = reader.fetch(model, dtype="float32")
    assert wide.bytes_received < 1.01 * 2 * 300 * 70, "widening belongs to the reader"
    assert_same(as_torch(wide), cast | {"w": cast["w"].float(), "d": cast["d"].float()})
    assert_same(as_torch(reader.fetch(model)), cast)

    publish([trainer], model, {"v": state["w"]}, 2)
    into = {"v": torch.zeros(70, 300, dtype=narrow)}
    assert reader.fetch(model, into=into).bytes_received < 1.01 * 2 * 300 * 70
    assert torch.equal(into["v"], cast["w"])


def test_tied_tensors_are_stored_and_sent_once(cluster, trainer, reader, model):
    shared, before = torch.randn(1000, 64), held(trainer, "shard_bytes")
    publish([trainer, trainer], model, {"embed": shared, "head": shared.detach()}, 1)
    assert held(trainer, "shard_bytes") - before == trainer.versions(model)[0].nbytes == 256_000
    got = reader.fetch(model)
    tensors = as_torch(got)
    assert got.bytes_received < 257_000 and torch.equal(tensors["head"], shared)
    assert tensors["embed"].data_ptr() == tensors["head"].data_ptr()

    one = torch.zeros_like(shared)
    publish([trainer], model, {"embed": shared, "head": shared.clone()}, 2)
    reader.fetch(model, into={"embed": one, "head": one})
    publish([trainer], model, {"embed": shared + 1, "head": shared + 2}, 3)
    with pytest.raises(ferry.InvalidArgument, match="'embed' and 'head' share their memory"):
        reader.fetch(model, into={"embed": one, "head": one})
    assert torch.equal(one, shared)


@pytest.mark.parametrize("published", ["embed", "head"])
def test_a_reader_that_ties_two_tensors_needs_only_one(trainer, reader, model, published):
    publish([trainer], model, {published: torch.ones(3)}, 1)
    one = torch.zeros(3)
    reader.fetch(model, into={"embed": one, "head": one.detach()})
    assert one.all()


def test_an_engine_that_waits_hears_at_once_of_a_rank_that_fails(cluster, model):
    with Job(cluster, [1, 2]) as job:

        def fetch(group):
            names = [] if group.rank else None
            job.clients[group.rank].fetch(
                model, newer_than=0, names=names, group=group, timeout=3600
            )

        for error in job.errors(fetch):
            assert_error(error, ferry.InvalidArgument, "give a list")
        job.clients[1].close()
        with pytest.raises(ferry.PeerLost):
            fetch(job.groups[0])


def test_views_of_one_buffer_are_not_taken_for_tied(trainer, reader, model):
    square = torch.randn(4, 4)
    state = {"a": square, "b": square.T, "c": square[:2], "d": square.view(torch.int32)}
    publish([trainer], model, state, 1)
    assert_same(as_torch(reader.fetch(model)), state)
    halves = {"x": [(0,), (4,)], "y": [(4,), (0,)]}  # The same memory, at other places.
    for rank, part in enumerate(square.view(4, 4)[:2]):
        shards = {name: ferry.Shard(part, (8,), places[rank]) for name, places in halves.items()}
        task = trainer.publish(model, shards, 2, rank, 2, run="job")
    task.wait()
    expected = {"x": square[[0, 1]].flatten(), "y": square[[1, 0]].flatten()}
    assert_same(as_torch(reader.fetch(model)), expected)


def test_versions_are_ordered_by_commit_kept_and_dropped(trainer, reader, model):
    for version in 30, 10, 20, 10:
        publish([trainer], model, filled(version), version, keep=3, metadata={"step": [version]})
    listed = reader.versions(model)
    first = listed[0].serial
    assert [(info.version, info.serial - first) for info in listed] == [(10, 0), (20, 1), (10, 2)]
    assert listed[1] == ferry.Version(model, 20, first + 1, {"step": [20]}, "job", 1, 1, 8000, None)
    assert listed[1] in reader.versions()
    assert assert_has(reader, model, 10).serial == first + 2
    assert assert_has(reader, model, 20, version=20).metadata == {"step": [20]}
    with pytest.raises(ferry.NotFound, match="has no version 30; its newest is 10"):
        reader.fetch(model, version=30, timeout=0)

    assert len(reader.drop(model, 10)) == 2
    assert_has(reader, model, 20)
    assert trainer.drop(model) == listed[1:2] and trainer.versions(model) == []
    with pytest.raises(ferry.NotFound, match=model):
        trainer.drop(model)
    publish([trainer], model, filled(1), 1)
    assert assert_has(reader, model, 1).serial > listed[-1].serial


def test_a_reader_waits_for_the_next_version_or_joins_late(trainer, reader, model):
    with pytest.raises(ferry.NotFound, match="give newer_than"):
        reader.fetch(model, timeout=0)
    first = reader.prefetch(model, newer_than=0)
    publish([trainer], model, filled(1), 1)
    first.wait(PATIENCE)
    got = assert_has(reader, model, 1)
    second = reader.prefetch(model, newer_than=got.serial)
    with pytest.raises(ferry.Timeout, match=f"no version after serial {got.serial}"):
        reader.fetch(model, newer_than=got.serial, timeout=0.05)
    assert got.bytes_received == 0 and not second.done()
    second.cancel()
    with pytest.raises(ferry.Cancelled):
        second.wait(PATIENCE)
    for version in range(2, 9):
        publish([trainer], model, filled(version), version)
    assert_has(reader, model, 8, newer_than=got.serial, timeout=0)


def test_fetched_tensors_are_read_only_and_outlive_the_with(trainer, reader, model):
    publish([trainer], model, filled(1) | {"other": torch.ones(3)}, 1)
    with reader.fetch(model, names=["w"]) as got:
        (tensor,) = got.tensors.values()
    with pytest.raises(ferry.InvalidArgument, match="closed"):
        got.tensors["w"]
    with pytest.raises(ferry.InvalidArgument, match="read-only"):
        reader.move(np.zeros(1000), tensor)
    view = tensor.torch()
    assert torch.equal(view, filled(1)["w"])
    view.zero_()  # PyTorch knows no read-only memory.
    assert_has(reader, model, 1, names=["w"])


def test_the_ranks_of_an_engine_switch_together_while_the_trainer_races_on(cluster, model):
    def train():
        with connect(cluster, 0) as client:
            for version in range(1, 101):
                publish([client], model, filled(version), version, keep=1)

    def follow(group):
        seen, serial, into = [], 0, filled(0)
        while into["w"][0] < 100:
            got = job.clients[group.rank].fetch(model, newer_than=serial, into=into, group=group)
            assert torch.equal(into["w"], filled(got.version)["w"])
            seen.append(serial := got.serial)
        return seen

    with Job(cluster, [0, 1, 2]) as job:
        _, (first, *others) = in_threads(lambda work: work(), [train, lambda: job.run(follow)])
    assert others == [first, first]


@pytest.mark.parametrize(
    "fault, kind, phrase",
    [
        ({"into": {"w": torch.zeros(9, dtype=torch.int64)}}, ferry.InvalidArgument, "[1000]"),
        ({"into": {"w": "text"}}, ferry.InvalidArgument, "into['w']"),
        ({"version": 5, "timeout": 0}, ferry.NotFound, "no version 5"),
    ],
)
def test_if_one_rank_of_an_engine_fails_none_switches(cluster, trainer, model, fault, kind, phrase):
    publish([trainer], model, filled(1), 1)
    into = filled(0)
    with Job(cluster, [1, 2]) as job:

        def fetch(group):
            job.clients[group.rank].fetch(
                model, group=group, **(fault if group.rank else {"into": into})
            )

        innocent, guilty = job.errors(fetch)
        job.assert_usable()
    assert_error(guilty, kind, phrase)
    assert_error(innocent, kind, "rank 1: ", phrase)
    assert torch.equal(into["w"], filled(0)["w"])


@pytest.mark.parametrize(
    "third, kind, phrase",
    [
        ({"c": torch.zeros(3, 2)}, ferry.InvalidArgument, "'c' has the shape [2,3], and not [3,2]"),
        ({"d": torch.zeros(2, 3)}, ferry.NotFound, "no tensor 'd'"),
        ({"c": torch.zeros(2, 3).int()}, ferry.InvalidArgument, "cannot be fetched as int32"),
        ({"c": torch.zeros(3).expand(2, 3)}, ferry.InvalidArgument, "share memory"),
        ({"c": np.broadcast_to(np.float32(0), (2, 3))}, ferry.InvalidArgument, "read-only"),
        ({"c": ferry.Shard(torch.zeros(2, 3), (2, 3), (1, 0))}, ferry.InvalidArgument, "'c'"),
        ({"c": torch.zeros(2, 3).to(torch.float8_e4m3fn)}, ferry.InvalidArgument, "quantize"),
        ({3: torch.zeros(2, 3)}, ferry.InvalidArgument, "a key of into is 3"),
    ],
)
def test_a_bad_third_tensor_is_refused_before_any_write(client, model, third, kind, phrase):
    publish([client], model, {name: torch.ones(2, 3) for name in "abc"}, 1)
    into = {"a": torch.zeros(2, 3), "b": torch.zeros(2, 3)}
    with pytest.raises(kind) as refused:
        client.fetch(model, into=into | third)
    assert phrase in str(refused.value) and not into["a"].any() and not into["b"].any()


@pytest.mark.parametrize(
    "second, size, phrase",
    [
        (
            ferry.Shard(torch.ones(4), (9,), (4,)),
            2,
            "float32[8] on rank 0 and float32[9] on rank 1",
        ),
        (ferry.Shard(torch.ones(4).half(), (8,), (4,)), 2, "float16[8] on rank 1"),
        (ferry.Shard(torch.ones(3), (8,), (5,)), 2, "no rank has [4:5] of 'w'"),
        (ferry.Shard(torch.ones(4), (8,), (4,)), 3, "the size"),
    ],
)
def test_ranks_that_disagree_commit_nothing(trainer, reader, model, second, size, phrase):
    publish([trainer, trainer], model, filled(1), 1)
    before = held(trainer, "shard_count")
    first = trainer.publish(
        model, {"w": ferry.Shard(torch.ones(4), (8,), (0,))}, 2, 0, 2, run="job"
    )
    for task in trainer.publish(model, {"w": second}, 2, 1, size, run="job"), first:
        with pytest.raises(ferry.Mismatch) as refused:
            task.wait(PATIENCE)
        assert phrase in str(refused.value) and "version 2" in str(refused.value)
    serial = assert_has(reader, model, 1).serial
    assert held(trainer, "shard_count") == before
    with pytest.raises(ferry.Timeout, match="version 2 of .* did not commit"):
        reader.fetch(model, newer_than=serial, timeout=0)


def test_a_version_that_a_rank_skips_repeats_or_never_sends_fails(trainer, model):
    def part(version, rank, **options):
        return trainer.publish(
            model, shards_of(filled(version), rank, 2), version, rank, 2, run="job", **options
        )

    with pytest.raises(ferry.Timeout, match="rank 1 did not publish it in time") as late:
        part(1, 0, timeout=0.05).wait(PATIENCE)
    assert late.value.ranks == [1]
    for task in part(2, 0), part(2, 0):
        with pytest.raises(ferry.Mismatch, match="rank 0 has published it twice"):
            task.wait(PATIENCE)
    behind = part(2, 1)
    with pytest.raises(ferry.Mismatch, match="rank 0 has published it twice"):
        part(2, 0).wait(PATIENCE)
    skipped, *ahead = part(3, 0), part(4, 0), part(5, 0), part(4, 1)
    with pytest.raises(ferry.PeerLost, match="rank 1 went on to version 4"):
        skipped.wait(PATIENCE)
    with pytest.raises(ferry.PeerLost, match="rank 0 went on"):
        behind.wait(PATIENCE)
    for task in *ahead, part(5, 1):
        task.wait(PATIENCE)
    assert [info.version for info in trainer.versions(model)] == [4, 5]


@pytest.mark.parametrize(
    "options, phrase",
    [
        ({"rank": 2, "size": 2, "run": "job"}, "the rank is 2; give 0 to 1"),
        ({"size": 0}, "the size is 0"),
        ({"keep": 0}, "keep is 0"),
        ({"keep": 5000}, "keep is 5000"),
        ({"version": "7"}, "version is '7'"),
        ({"dtype": "int8"}, "the dtype is int8"),
        ({"metadata": {"set": {1}}}, "what JSON can hold"),
        ({"metadata": "x" * 300_000}, "256 KiB"),
        ({"model": ""}, "the model name is empty"),
        ({"model": "m" * 2000}, "the limit of 1024"),
        ({"layout": "vllm"}, "tensorferry.layout"),
        ({"state_dict": [torch.ones(1)]}, "a dict of tensors"),
        ({"state_dict": {"w": None}}, "state_dict['w']"),
        ({"state_dict": {"w": torch.ones(2, device="meta")}}, "meta"),
    ],
)
def test_a_bad_publish_is_refused_and_leaves_nothing(trainer, model, options, phrase):
    gc.collect()
    before = held(trainer, "shard_count")
    with pytest.raises(ferry.InvalidArgument) as refused:
        trainer.publish(**{"model": model, "state_dict": filled(1), "version": 1} | options)
    assert phrase in str(refused.value) and held(trainer, "shard_count") == before


@pytest.mark.parametrize(
    "options, phrase",
    [
        ({"names": "w"}, "give a list"),
        ({"names": []}, "give a list"),
        ({"quantize": "int4"}, "fp8_block"),
        ({"dtype": "int8"}, "the dtype is int8"),
        ({"into": filled(0), "dtype": "float16"}, "their own dtypes"),
        ({"into": filled(0), "names": ["v"]}, "into has no tensor 'v'"),
        ({"into": filled(0), "quantize": "fp8"}, "no float8_e4m3fn tensor"),
        ({"group": 3}, "Client.group"),
        ({"timeout": -1}, "timeout is -1"),
    ],
)
def test_a_bad_fetch_is_refused(trainer, model, options, phrase):
    publish([trainer], model, filled(1), 1)
    with pytest.raises(ferry.InvalidArgument) as refused:
        trainer.fetch(model, **options)
    assert phrase in str(refused.value)


def test_namespaces_keep_models_apart_and_names_stay_text(cluster):
    name = "../ü\n'%s'"
    with connect(cluster, 0, namespace="a") as a, connect(cluster, 1, namespace="b") as b:
        publish([a], name, filled(1), 1)
        publish([b], name, filled(2), 2)
        assert_has(a, name, 1)
        assert [(info.model, info.version) for info in b.drop(name)] == [(name, 2)]
        assert [info.version for info in a.versions()] == [1]
