"""Reader nodes that pass a version on. Node 0 coordinates, and node 1 has the trainer."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorferry as ferry
from daemons import Fleet
from harness import MIB, PATIENCE, eventually, frozen, in_threads
from operator_tools import command, metrics
from switch import Switch
from weight_harness import as_torch, assert_same, damage, publish, quantized

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make namespaces")

SIZE = 8 * MIB
FORMS = {"as published": {}, "cast": {"dtype": "float16"}, "FP8": {"quantize": "fp8_block"}}


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {f"layers.{i}.up_proj.weight": (1021, 1027) for i in range(4)} | {"norm": (33,)}
    return {
        name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()
    }


def nudged(state, step):
    state = {name: tensor.clone() for name, tensor in state.items()}
    for tensor in state.values():
        tensor.view(-1)[step::100] *= 0.5
    return state


def in_form(state, form):
    expected = {}
    for name, tensor in state.items():
        if tensor.dim() == 1 or form == "as published":
            expected[name] = tensor
        else:
            expected |= {name: tensor.half()} if form == "cast" else quantized(name, tensor)
    return expected


def release(fleet, state, version):
    """Two ranks that split columns, so that no block comes from one parcel."""
    with fleet[1].connect() as first, fleet[1].connect() as second:
        publish([first, second], "m", state, version, axis=1)


def fetch(daemon, state, form="as published"):
    """Gives the bytes that it received."""
    with daemon.connect() as client, client.fetch("m", timeout=PATIENCE, **FORMS[form]) as got:
        assert_same(as_torch(got), in_form(state, form))
        return got.bytes_received


def sent(daemon):
    return int(daemon.status()["weights"]["sent_bytes"])


def feed(daemon):
    return next(iter(daemon.status()["weights"]["feeds"]), {"nodes": [], "missing_bytes": SIZE})


@pytest.mark.parametrize("form", FORMS)
def test_each_node_sends_a_version_once_whole_or_as_a_delta(form):
    with Fleet(7) as fleet:
        state, size = weights(), SIZE // 2 if form == "FP8" else SIZE
        for version, least, most in (1, 0.99 * size, 1.01 * size), (2, 1, 0.1 * size):
            state, before = nudged(state, version), [sent(daemon) for daemon in fleet]
            release(fleet, state, version)
            received = in_threads(lambda daemon, s=state: fetch(daemon, s, form), fleet[2:])
            amounts = [
                sent(daemon) - earlier for daemon, earlier in zip(fleet, before, strict=True)
            ]
            assert least <= min(received) and max(received + amounts) <= most
            assert (
                sorted(feed(daemon)["is_from_relay"] for daemon in fleet[2:])
                == [False] + [True] * 4
            )


def test_status_and_metrics_show_who_feeds_whom():
    with Fleet(4, "--metrics=127.0.0.1:0") as fleet:
        release(fleet, state := weights(), 7)
        for daemon in fleet[2:]:
            fetch(daemon, state)
        shown = command(fleet[0], "status")
        assert "'node2' took version 7 from the shards on 'node1'" in shown
        assert "'node3' took version 7 from relay 'node2'" in shown
        assert (
            metrics(fleet[3])[
                'weights_feed{job_namespace="",model="m",peer="node2",source="relay"}'
            ]
            == 1
        )
        assert metrics(fleet[2])['sent_bytes_total{peer="node3",purpose="weights"}'] >= 0.99 * SIZE


@pytest.mark.parametrize("form", FORMS)
def test_a_late_node_takes_from_a_reader_when_the_trainers_node_has_gone(form):
    with Fleet(5) as fleet:
        release(fleet, state := weights(), 1)
        fetch(fleet[2], state, form)
        fleet[1].kill()
        fetch(fleet[3], state, form)
        fleet[2].kill()
        eventually(lambda: len(fleet[0].status()["members"]) == 3)
        fetch(fleet[4], state, form)
        assert feed(fleet[4])["nodes"] == ["node3"]


def test_padding_stays_zero_through_relays_deltas_and_a_resumed_fill():
    name = "layers.0.up_proj.weight"
    piece = ferry.Piece(name, (0, 0), (1021, 1027), buffer="padded", position=(3, 5))
    layout = ferry.Layout.build(
        {name: ((1021, 1027), "bfloat16")}, [({"padded": (1100, 1100)}, [piece])]
    )
    with Fleet(5, "--parcel_size=64K") as fleet:
        state = {name: weights()[name]}
        for version in range(1, 5):
            release(fleet, state := nudged(state, version), version)
            expected = torch.nn.functional.pad(state[name], (5, 68, 3, 76))
            for daemon in fleet[2:]:
                with daemon.connect() as client, client.fetch("m", layout=layout, rank=0) as got:
                    assert_same(as_torch(got), {"padded": expected})
                    assert version == 1 or got.bytes_received < MIB or daemon is fleet[4]
                if version == 4 and daemon is fleet[3]:
                    damage(daemon.pid, expected[903, 9:25].view(torch.uint8).numpy().tobytes())
        assert "leaving relay 'node3'" in fleet[4].log


def test_a_reader_with_another_base_still_gets_a_delta():
    with Fleet(4) as fleet:
        state = weights()
        for version, readers in (1, [2, 3]), (2, [2]), (3, [2, 3]):
            release(fleet, state := nudged(state, version), version)
            received = [fetch(fleet[node], state) for node in readers]
        assert max(received) < SIZE / 10


def test_readers_that_change_their_form_still_relay():
    with Fleet(5) as fleet:
        for version, form in (1, "as published"), (2, "cast"):
            release(fleet, state := weights(version), version)
            for daemon in fleet[2:]:
                fetch(daemon, state, form)
        assert sent(fleet[1]) < 2.1 * SIZE


def damage_at(daemon, state):
    part = state["layers.2.up_proj.weight"][500, :16]
    damage(daemon.pid, part.view(torch.uint8).numpy().tobytes())


def test_a_damaged_copy_is_never_the_source_of_another_form():
    with Fleet(4) as fleet:
        release(fleet, state := weights(), 1)
        fetch(fleet[2], state)
        damage_at(fleet[2], state)
        for daemon in fleet[2:]:
            fetch(daemon, state, "cast")


def test_a_holder_that_also_reads_never_passes_its_own_damaged_shard_on():
    with Fleet(3) as fleet, fleet[1].connect() as first, fleet[2].connect() as second:
        state = {name: tensor.float() for name, tensor in weights().items()}  # Sealed shards.
        publish([first, second], "m", state, 1)
        damage_at(fleet[1], state)
        for daemon in fleet[1], fleet[0]:
            with pytest.raises(ferry.DataLoss, match="has changed"):
                fetch(daemon, state)


def test_a_relays_damaged_copy_is_never_passed_on():
    with Fleet(5) as fleet:
        release(fleet, state := weights(), 1)
        fetch(fleet[2], state)
        damage_at(fleet[2], state)
        fetch(fleet[3], state)
        assert "did not arrive as it was published" in fleet[3].log
        for node in 1, 3:
            fleet[node].kill()
        eventually(lambda: len(fleet[0].status()["members"]) == 3)
        with pytest.raises((ferry.DataLoss, ferry.Unavailable)):
            fetch(fleet[4], state)


@contextlib.contextmanager
def slow_chain(form="as published", peer_timeout=4):
    """Nodes 2, 3, 4 and 5 are a chain on slow links, which have carried part of the copy."""
    flags = f"--peer_timeout={peer_timeout}s", "--parcel_size=64K"
    with (
        Switch(6) as switch,
        ThreadPoolExecutor(4) as threads,
        Fleet(6, *flags, hosts=switch.fleet_hosts) as fleet,
    ):
        release(fleet, state := weights(), 1)
        switch.limit(8)
        fetches = {}
        for node in range(2, 6):
            fetches[node] = threads.submit(fetch, fleet[node], state, form)
            eventually(lambda n=node: feed(fleet[n])["nodes"] == [f"node{n - 1}"])
        eventually(
            lambda: int(feed(fleet[5])["missing_bytes"]) < (0.4 if form == "FP8" else 0.75) * SIZE
        )
        assert int(feed(fleet[2])["missing_bytes"]) > 0, "a relay passes on what it is receiving"
        yield switch, fleet, fetches


@needs_root
@pytest.mark.parametrize(
    "fault, relay, form",
    [
        ("dies", 2, "as published"),
        ("dies", 2, "FP8"),
        ("dies", 3, "as published"),
        ("freezes", 3, "as published"),
    ],
)
def test_a_lost_relays_child_resumes_from_the_next_node_up(fault, relay, form):
    # Lag probes start after half the peer timeout, and on busy cores they may reorder the chain.
    with slow_chain(form, 20) as (switch, fleet, fetches), contextlib.ExitStack() as lasting:
        fleet[relay].kill() if fault == "dies" else lasting.enter_context(frozen(fleet[relay].pid))
        switch.limit(1000)
        for node in range(relay + 1, 6):
            assert fetches[node].result(PATIENCE) < (0.58 if form == "FP8" else 1.15) * SIZE
        assert feed(fleet[relay + 1])["nodes"] == [f"node{relay - 1}"]
        assert feed(fleet[5])["nodes"] == ["node4"]


@needs_root
@pytest.mark.parametrize("relay, direction", [(2, "down"), (3, "down"), (3, "up")])
def test_a_slow_relays_child_goes_around_it(relay, direction):
    with slow_chain() as (switch, fleet, fetches):
        switch.limit(100)
        switch.limit(2.5, [relay], [direction])
        for node in range(relay + 1, 6):
            fetches[node].result(PATIENCE)
        assert "it is slower than node" in fleet[relay + 1].log
        assert direction == "up" or not fetches[relay].done()
        switch.limit(1000)
        fetches[relay].result(PATIENCE)


@needs_root
def test_a_child_probes_the_source_that_its_relay_has_now():
    with slow_chain() as (switch, fleet, fetches):
        fleet[2].kill()
        eventually(lambda: feed(fleet[3])["nodes"] == ["node1"])
        switch.limit(100)
        switch.limit(2.5, [3], ["up"])
        for node in 4, 5:
            fetches[node].result(PATIENCE)
        assert "it is slower than node 'node1'" in fleet[4].log


@needs_root
def test_a_child_behind_two_slow_relays_goes_around_both():
    with slow_chain() as (switch, fleet, fetches):
        switch.limit(100)
        switch.limit(2.5, [2, 3])
        for node in 4, 5:
            fetches[node].result(PATIENCE)
        assert not fetches[3].done()
        switch.limit(1000)
