"""The copies that a sync takes: sealed shards, direct reads, and links that outlive a fetch."""

import mmap
import os
import random
import re
import signal
from pathlib import Path

import pytest
import torch

import tensorferry as ferry
from harness import MIB, PATIENCE, connect, eventually, frozen, in_threads, started
from weight_harness import assert_same, filled, held, publish, shards_of, used_bytes

COUNT = MIB  # Of `filled`, which is then 8 MiB: too large to share an arena.


def large_model(seed=0):
    torch.manual_seed(seed)
    shapes = {"wide": (1501, 2049), "deep": (7, 301, 1001), "bias": (33,), "one": ()}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def arena_mappings(pid="self", at_least=8 * MIB):
    """The permissions of each large one."""
    found = []
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if "ferry-arena" in line and end - start >= at_least:
            found.append(line.split()[1])
    return found


def descriptors(pid, kind):
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        try:
            target = os.readlink(path)
        except FileNotFoundError:
            continue
        if kind in target:
            found[path] = target
    return found


@pytest.mark.parametrize("seed", range(6))
def test_a_reader_on_the_trainers_node_copies_straight_from_the_shards(seed):
    chosen, state = random.Random(seed), large_model(seed)
    with ferry.LocalCluster() as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, 0)
        publish([trainer] * chosen.randint(1, 3), "m", state, 1, axis=chosen.randrange(2))
        size, axis = chosen.randint(1, 3), chosen.randrange(3)
        dtype = chosen.choice([torch.float32, torch.bfloat16])
        for rank in range(size):
            expected = shards_of({n: t.to(dtype) for n, t in state.items()}, rank, size, axis)
            local = {name: getattr(part, "local", part) for name, part in expected.items()}
            own = {name: torch.full(part.shape, 7, dtype=dtype) for name, part in local.items()}
            into = {
                name: own[name]
                if part is local[name]
                else ferry.Shard(own[name], part.global_shape, part.offset)
                for name, part in expected.items()
            }
            assert reader.fetch("m", into=into).bytes_received == 0
            assert_same(own, local)
        assert held(reader, "copy_count") == 0
        assert reader.status()["weights"]["fetched"][0]["version"] == "1"


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_direct_read_fuses_transposes_and_pads_as_a_cached_copy_does(model_type):
    config = {"model_type": model_type, "vocab_size": 4099, "intermediate_size": 512}
    config |= {"hidden_size": 512, "num_hidden_layers": 1, "num_attention_heads": 4}
    config |= {"n_embd": 512, "n_layer": 1, "n_head": 4, "n_positions": 16}
    whole, vllm = ferry.layout(config, "hf"), ferry.layout(config, "vllm", tp=2)
    state = {name: torch.randn(shape) for name, shape in whole.buffers(0).items()}
    with ferry.LocalCluster() as cluster, connect(cluster, 0) as client:
        client.publish("m", state, 1, layout=whole).wait(PATIENCE)
        into = {name: torch.full(shape, 7.0) for name, shape in vllm.buffers(1).items()}
        client.fetch("m", into=into, layout=vllm, rank=1)
        assert held(client, "copy_count") == 0
        copy = client.fetch("m", layout=vllm, rank=1).tensors
        assert_same(into, {name: tensor.torch() for name, tensor in copy.items()})
        assert any(not tensor[-1].any() for tensor in into.values()), "the vocabulary is padded"


def test_an_into_that_shards_cannot_fill_goes_through_a_cached_copy():
    state = large_model()
    state["twin"] = state["wide"] + 1
    with ferry.LocalCluster() as cluster, connect(cluster, 0) as client:
        publish([client], "m", state, 1)
        into = {"wide": torch.zeros(2049, 1501).T}
        client.fetch("m", into=into)
        assert torch.equal(into["wide"], state["wide"])
        publish([client], "m", state, 2)
        client.fetch("m", into={"wide": torch.zeros(1501, 2049)})
        assert held(client, "copy_count") == 1, "a dense one after it needs none"
        tied = torch.zeros_like(state["wide"])
        with pytest.raises(ferry.InvalidArgument, match="share their memory here"):
            client.fetch("m", into={"wide": tied, "twin": tied})
        assert not tied.any()


def test_one_node_needs_room_for_the_trainer_alone():
    with ferry.LocalCluster(1, ["--memory_limit=24M"]) as cluster:
        trainer, reader, into = connect(cluster, 0), connect(cluster, 0), filled(0, COUNT)
        for version in range(1, 8):
            publish([trainer], "m", filled(version, COUNT), version)
            reader.fetch("m", into=into)
            assert_same(into, filled(version, COUNT))


def test_a_large_shard_is_on_huge_pages():
    setting = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
    release = [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]]
    if release < [6, 1] or not setting.exists() or "[deny]" in setting.read_text():
        pytest.skip("this kernel gives shared memory no huge pages")
    with ferry.LocalCluster() as cluster, connect(cluster, 0) as client:
        publish([client], "m", filled(1, COUNT), 1)

        def huge_bytes():
            fields = Path(f"/proc/{cluster.pids[0]}/smaps_rollup").read_text().split()
            return int(fields[fields.index("ShmemPmdMapped:") + 1]) << 10

        assert huge_bytes() >= 2 * MIB
        x, before = client.zeros(8 * MIB, "uint8"), huge_bytes()
        gathered = client.group("alone", 0, 1).all_gather_shared(x)
        assert huge_bytes() - before >= gathered.nbytes // 2, "so is a collective's new output"


def test_no_client_can_write_to_a_published_shard():
    with ferry.LocalCluster() as cluster, connect(cluster, 0) as client:
        before = arena_mappings()
        for version in range(5):  # The later ones reuse the sealed arenas.
            publish([client], "m", filled(version, COUNT), version)
        assert sorted(arena_mappings()) == sorted(before + ["r--s"] * 3)
        arenas = descriptors(cluster.pids[0], "ferry-arena")
        assert len(arenas) == 3
        for path in arenas:
            with open(path, "r+b", buffering=0) as arena:
                with pytest.raises(PermissionError):
                    arena.write(b"x")
                with pytest.raises(PermissionError):
                    mmap.mmap(arena.fileno(), 4096)


@pytest.mark.parametrize("reader_node", [0, 1])
def test_idle_clients_unmap_what_the_daemon_has_given_up(reader_node):
    with ferry.LocalCluster(2) as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, reader_node)
        size = 13 * MIB  # Unlike any other test's.
        publish([trainer], "m", filled(1, size // 8), 1)
        reader.fetch("m", into=filled(0, size // 8))
        kept = len(arena_mappings(at_least=size))
        connect(cluster, 0).drop("m")
        eventually(lambda: len(arena_mappings(at_least=size)) <= kept - 2)


STOPS_MIDWAY = """
    import os, signal, sys, threading, numpy as np, tensorferry as ferry
    into = np.zeros(128 << 20, np.uint8)
    def stop():
        while not into[:: 1 << 20].any():
            pass
        os.kill(os.getpid(), signal.SIGSTOP)
    client = ferry.connect()
    threading.Thread(target=stop).start()
    client.fetch("m", into={"w": into})
    print(into.min(), into.max())
"""


def freeze_a_reader_midway(cluster, trainer, stack):
    """Returns one that has stopped before it gave its shard back."""
    for _ in range(20):
        reader = stack.enter_context(started(STOPS_MIDWAY, FERRY_ADDRESS=cluster.addresses[0]))
        stat = Path(f"/proc/{reader.pid}/stat")
        eventually(lambda stat=stat: stat.read_text().split()[2] == "T")
        if int(trainer.status()["tensor_count"]) > 0:
            return reader
        reader.kill()
    raise AssertionError("every reader finished before it was stopped")


@pytest.mark.parametrize("has_room", [True, False])
def test_a_frozen_reader_keeps_its_version_and_the_trainer_gets_new_room_or_an_error(
    has_room, stack
):
    def step(version):
        state = {"w": torch.full([128 * MIB], version, dtype=torch.uint8)}
        publish([trainer], "m", state, version, keep=1)

    with ferry.LocalCluster(1, [f"--memory_limit={384 if has_room else 256}M"]) as cluster:
        trainer = connect(cluster, 0)
        step(1)
        reader = freeze_a_reader_midway(cluster, trainer, stack)
        step(2)
        if has_room:
            step(3)
            step(4)
        else:
            with pytest.raises(ferry.OutOfMemory, match="a reader on this node is still copying"):
                step(3)
        os.kill(reader.pid, signal.SIGCONT)
        assert reader.stdout.readline() == "1 1\n"
        step(5)


def test_a_reader_that_dies_midway_gives_the_shard_back(stack):
    state = {"w": torch.ones(128 * MIB, dtype=torch.uint8)}
    with ferry.LocalCluster(1, ["--memory_limit=256M"]) as cluster:
        trainer, other = connect(cluster, 0), connect(cluster, 0)
        publish([trainer], "m", state, 1, keep=1)
        other.fetch("m", into={"w": torch.zeros_like(state["w"])})  # It keeps its mapping.
        freeze_a_reader_midway(cluster, trainer, stack).kill()
        for version in 2, 3, 4:
            publish([trainer], "m", state, version, keep=1)


def test_a_send_from_a_shard_that_the_trainer_has_reused_is_repeated_from_the_spill():
    count = 32 * MIB
    flags = ["--memory_limit=513M", "--parcel_size=64K", "--peer_timeout=60s"]
    with ferry.LocalCluster(2, flags) as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, 1)
        publish([trainer], "m", filled(1, count), 1, keep=1)
        slow = reader.prefetch("m")
        eventually(lambda: held(trainer, "sent_bytes") > 0)
        with frozen(cluster.pids[1]):
            assert held(trainer, "sent_bytes") < 8 * count
            for version in 2, 3, 4:
                publish([trainer], "m", filled(version, count), version, keep=1)
        slow.wait(PATIENCE)
        assert held(trainer, "sent_bytes") < 1.01 * 8 * count
        into = filled(0, count)
        reader.fetch("m", version=1, into=into)
        assert_same(into, filled(1, count))


@pytest.mark.parametrize("nodes", [(0, 0), (0, 1)])
def test_a_group_reads_shards_only_if_no_rank_waits_for_a_transfer(nodes):
    """A rank that held them meanwhile would keep their room from the trainer."""
    with ferry.LocalCluster(2) as cluster:
        publish([trainer := connect(cluster, 0)], "m", filled(1, COUNT), 1)

        def fetch(rank):
            client, into = connect(cluster, nodes[rank]), filled(0, COUNT)
            client.fetch("m", into=into, group=client.group("engine", rank, 2))
            assert_same(into, filled(1, COUNT))

        in_threads(fetch, range(2))
        assert held(trainer, "copy_count") == nodes[1]


def test_links_outlive_a_fetch():
    def sync(version):
        publish([trainer], "m", state := large_model(version), version)
        assert_same({n: t.torch() for n, t in reader.fetch("m").tensors.items()}, state)
        return set(descriptors(cluster.pids[1], "socket").values())

    with ferry.LocalCluster(2) as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, 1)
        publish([trainer], "m", filled(0), 0)
        reader.versions()
        before = set(descriptors(cluster.pids[1], "socket").values())
        first = sync(1)
        assert len(first - before) >= 4
        assert sync(2) <= first and sync(3) <= first


def change_a_little(state, version):
    state["w"][version::1000] += 1


def sync_of(trainer, reader, state, version, **options):
    """The share of the model that travels."""
    change_a_little(state, version)
    publish([trainer], "m", state, version)
    with reader.fetch("m", **options) as got:
        assert all(torch.equal(t.torch(), state[name]) for name, t in got.tensors.items())
        return got.bytes_received / state["w"].nbytes


def skip_versions(trainer, state, versions):
    for version in versions:
        change_a_little(state, version)
        publish([trainer], "m", state, version)


def test_a_reader_that_skips_versions_gets_a_delta():
    with ferry.LocalCluster(2) as cluster:
        trainer, reader, state = connect(cluster, 0), connect(cluster, 1), filled(0, COUNT)
        assert sync_of(trainer, reader, state, 1) > 1
        for first in 2, 10, 20:
            skip_versions(trainer, state, range(first, first + 5))
            trainer.drop("m", first + 3)
            assert sync_of(trainer, reader, state, first + 5) < 0.01
        assert used_bytes(trainer) <= 4 * 8 * MIB


@pytest.mark.parametrize("end", ["for room", "by a drop", "with its reader"])
def test_a_base_is_given_up(end):
    with ferry.LocalCluster(2, ["--memory_limit=32M"]) as cluster:
        trainer, reader, state = connect(cluster, 0), connect(cluster, 1), filled(0, COUNT)
        sync_of(trainer, reader, state, 1)
        skip_versions(trainer, state, range(2, 7))
        assert used_bytes(trainer) == 32 * MIB
        if end == "for room":
            own = trainer.empty(8 * MIB, "uint8")
            with pytest.raises(ferry.OutOfMemory):
                trainer.empty(8 * MIB, "uint8")  # The trainer's three slots stay its own.
            assert sync_of(trainer, reader, state, 7) > 1 and own.nbytes
        elif end == "by a drop":
            trainer.drop("m")
            eventually(lambda: used_bytes(trainer) == 0)
        else:
            os.kill(cluster.pids[1], signal.SIGKILL)
            eventually(lambda: used_bytes(trainer) == 24 * MIB)


def test_a_base_gives_way_to_the_room_of_another_model():
    with ferry.LocalCluster(2, ["--memory_limit=48M"]) as cluster:
        trainer, reader, state = connect(cluster, 0), connect(cluster, 1), filled(0, COUNT)
        sync_of(trainer, reader, state, 1)
        skip_versions(trainer, state, range(2, 7))
        publish([trainer], "other", state, 1)
        with pytest.raises(ferry.OutOfMemory):
            trainer.empty(8 * MIB, "uint8")


def test_an_older_copy_is_the_base_if_the_newest_lacks_the_tensors():
    with ferry.LocalCluster(2) as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, 1)
        state = filled(0, COUNT) | {"other": torch.arange(COUNT // 8)}
        sync_of(trainer, reader, state, 1)
        sync_of(trainer, reader, state, 2, names=["other"])
        assert sync_of(trainer, reader, state, 3, names=["w"]) < 0.01


def test_a_copy_of_other_tensors_or_another_cut_is_a_base():
    with ferry.LocalCluster(2) as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, 1)
        state = filled(0, COUNT) | {"other": torch.arange(COUNT // 8)}
        assert sync_of(trainer, reader, state, 1, names=["w"]) > 1
        assert 0.12 < sync_of(trainer, reader, state, 2) < 0.14, "it had all but 'other'"
        change_a_little(state, 3)
        publish([trainer], "m", state, 3)
        half = torch.zeros(COUNT // 2, dtype=torch.int64)
        got = reader.fetch("m", into={"w": ferry.Shard(half, (COUNT,), (COUNT // 4,))})
        assert torch.equal(half, state["w"][COUNT // 4 : -COUNT // 4])
        assert got.bytes_received < 0.01 * half.nbytes
