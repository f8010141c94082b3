"""Weight sync when processes die, memory is short, or an old run lingers."""

import os
import signal

import pytest
import torch

import tensorferry as ferry
from daemons import Fleet
from harness import DAEMON, MIB, PATIENCE, connect, eventually, frozen, in_threads, started
from weight_harness import assert_has, filled, held, publish, shards_of, used_bytes

TRAINER = """
    import os, sys, numpy as np, tensorferry as ferry
    client, model = ferry.connect(os.environ["ADDRESS"]), os.environ["MODEL"]
    rank, count = int(os.environ["OWN"]), int(os.environ["COUNT"])
    print("connected")
    for line in sys.stdin:
        version, added, *phase = line.split()
        values = (np.arange(count) * 1000 + int(added))[rank * count // 2 :][: count // 2]
        if phase == ["copying"]:  # The copy runs into memory that is not there.
            values = np.lib.stride_tricks.as_strided(values, values.shape, [1 << 30])
        shard = ferry.Shard(values, [count], [rank * count // 2])
        try:
            task = client.publish(model, {"w": shard}, int(version), rank, 2, run=os.getenv("RUN"))
            if phase == ["raise"]:
                1 / 0
            if phase == ["raise-in-with"]:
                with client:
                    1 / 0
            print(task.wait().version if phase == ["wait"] else "published")
        except ferry.Error as error:
            print(type(error).__name__)
"""


def torchrun(port=29500):
    """A job whose agents may restart it, and do not agree on how often they have."""
    return {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


class Trainer:
    """One of two ranks, in a process of its own."""

    def __init__(self, stack, address, model, rank, count=1000, **environment):
        environment = environment or torchrun()
        self.process = stack.enter_context(
            started(
                TRAINER,
                ADDRESS=address,
                MODEL=model,
                OWN=str(rank),
                COUNT=str(count),
                **environment,
            )
        )
        assert self.answer() == "connected"

    def start(self, version, phase="", added=None):
        print(version, added or version, phase, file=self.process.stdin, flush=True)

    def answer(self):
        return self.process.stdout.readline().strip()

    def publish(self, version, phase="", added=None):
        self.start(version, phase, added)
        return self.answer()

    def kill(self):
        self.process.kill()
        self.process.wait()


def commit(trainers, version):
    for trainer in trainers:
        trainer.start(version, "wait")
    assert [trainer.answer() for trainer in trainers] == [str(version)] * 2


def await_pending(client, model, version):
    def is_pending():
        with pytest.raises((ferry.NotFound, ferry.Timeout)) as absent:
            client.fetch(model, version=version, timeout=0)
        return absent.type is ferry.Timeout

    eventually(is_pending)


@pytest.mark.parametrize("phase", ["before", "copying", "pending", "committed"])
@pytest.mark.parametrize("first_back", [0, 1])
def test_a_trainer_dies_at_any_phase_and_starts_again(
    stack, cluster, reader, model, phase, first_back
):
    def launch():
        return [Trainer(stack, cluster.addresses[2 * rank], model, rank) for rank in range(2)]

    old = launch()
    commit(old, 1)
    if phase == "copying":
        old[0].start(2, "copying")
        assert old[0].process.wait() == -signal.SIGSEGV
    elif phase == "pending":
        old[0].publish(2, added=666)
        await_pending(reader, model, 2)
    elif phase == "committed":
        commit(old, 2)
    for trainer in old:
        trainer.kill()
    last = 2 if phase == "committed" else 1
    serial = assert_has(reader, model, last, timeout=0).serial

    new = launch()
    new[first_back].publish(last + 1)
    await_pending(reader, model, last + 1)
    assert_has(reader, model, last)
    new[1 - first_back].publish(last + 1)
    assert_has(reader, model, last + 1, newer_than=serial)


@pytest.mark.parametrize("end", ["", "raise", "raise-in-with"])
def test_the_first_version_takes_no_shard_of_a_launch_that_died(stack, cluster, reader, model, end):
    dead = Trainer(stack, cluster.addresses[0], model, 0)
    dead.publish(1, end, added=666)
    await_pending(reader, model, 1)
    dead.kill()
    new = [Trainer(stack, cluster.addresses[0], model, rank) for rank in range(2)]
    new[1].publish(1)
    new[0].publish(1)
    assert_has(reader, model, 1, newer_than=0)


def test_a_survivor_hears_of_the_death_and_goes_on_with_the_new_rank(stack, cluster, reader, model):
    ranks = [Trainer(stack, cluster.addresses[rank], model, rank, RUN="job") for rank in range(2)]
    commit(ranks, 1)
    ranks[0].start(2, "wait")
    await_pending(reader, model, 2)
    ranks[1].kill()
    assert ranks[0].answer() == "PeerLost"
    ranks[1] = Trainer(stack, cluster.addresses[1], model, 1, RUN="job")
    commit(ranks, 2)
    assert_has(reader, model, 2)


@pytest.mark.parametrize("run", ["job", None])
def test_ranks_may_connect_for_each_publish_and_not_wait(monkeypatch, cluster, reader, model, run):
    for name, value in torchrun().items():
        monkeypatch.setenv(name, value)
    serial = 0
    for version in 1, 2, 3:
        for rank in 0, 1:
            with connect(cluster, 2) as client:
                client.publish(
                    model, shards_of(filled(version), rank, 2), version, rank, 2, run=run
                )
        serial = assert_has(reader, model, version, newer_than=serial, timeout=PATIENCE).serial


@pytest.mark.parametrize(
    "old_run, new_run",
    [
        ({"RUN": "old"}, {"RUN": "new"}),
        (torchrun(29500), torchrun(29501)),
        (torchrun(), torchrun()),
    ],
)
@pytest.mark.parametrize("stale_goes_first", [False, True])
def test_a_restart_from_an_earlier_step_fences_the_old_run(
    stack, cluster, reader, model, old_run, new_run, stale_goes_first
):
    def launch(run):
        return [Trainer(stack, cluster.addresses[rank], model, rank, **run) for rank in (0, 1)]

    stale, other = launch(old_run)
    commit([stale, other], 120)
    other.kill()
    new = launch(new_run)
    if stale_goes_first:
        stale.start(101, "wait", added=666)
        await_pending(reader, model, 101)
    new[1].publish(101)
    if not stale_goes_first:
        await_pending(reader, model, 101)
        stale.start(101, "wait", added=666)
    assert stale.answer() in ("Mismatch", "PeerLost")
    serial = assert_has(reader, model, 120).serial
    new[0].publish(101)
    assert_has(reader, model, 101, newer_than=serial)
    assert stale.publish(121, "wait") == "Mismatch"
    assert stale.publish(122) == "Mismatch", "even if it does not wait"


def test_a_held_version_never_changes_and_the_others_are_freed():
    count = MIB
    with ferry.LocalCluster(2) as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, 1)
        publish([trainer], "m", filled(1, count), 1)
        with connect(cluster, 1) as gone:
            view = gone.fetch("m").tensors["w"].torch()
        with trainer.fetch("m") as beside:
            for version in range(2, 11):
                publish([trainer], "m", filled(version, count), version)
                assert_has(reader, "m", version, count)
            assert torch.equal(beside.tensors["w"].torch(), filled(1, count)["w"])
        assert torch.equal(view, filled(1, count)["w"])
        assert held(trainer, "shard_count") == 2 and held(reader, "copy_count") <= 4
        assert used_bytes(trainer) == (3 + 1) * 8 * MIB, "keep + 1 shards, and the first copy"
        trainer.drop("m")
        assert torch.equal(view, filled(1, count)["w"])
        del view
        eventually(lambda: used_bytes(trainer) == used_bytes(reader) == 0)


def test_publishing_past_the_budget_is_refused_and_the_older_version_stays():
    with ferry.LocalCluster(2, ["--memory_limit=20M"]) as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, 1)
        for version in 1, 2:
            publish([trainer], "m", filled(version, MIB), version)
        with pytest.raises(ferry.OutOfMemory, match="cannot publish model 'm'.*--memory_limit"):
            publish([trainer], "m", filled(3, MIB), 3)
        assert [info.version for info in trainer.versions("m")] == [1, 2]
        assert_has(reader, "m", 2, MIB)


def test_readers_cannot_starve_the_trainer_and_idle_copies_make_way():
    with ferry.LocalCluster(1, ["--memory_limit=33M"]) as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, 0)
        publish([trainer], "m", filled(1, MIB), 1)
        with reader.fetch("m"):
            with pytest.raises(ferry.OutOfMemory):
                reader.empty(8 * MIB, "uint8")
            for version in range(2, 6):
                publish([trainer], "m", filled(version, MIB), version)
            with pytest.raises(ferry.OutOfMemory):
                reader.fetch("m")
        assert_has(reader, "m", 5, MIB)
        reader.empty(8 * MIB, "uint8")
        assert held(reader, "copy_count") == 0


def test_a_restarted_trainer_gets_the_room_of_its_dead_pending_shard(stack):
    with ferry.LocalCluster(2, ["--memory_limit=25M"]) as cluster:

        def launch():
            return [Trainer(stack, cluster.addresses[rank], "m", rank, 2 * MIB) for rank in (0, 1)]

        old = launch()
        commit(old, 1)
        commit(old, 2)
        old[0].publish(3)
        old[0].kill()
        eventually(lambda: connect(cluster, 0).status()["client_count"] == 1)
        new = launch()
        new[0].publish(3)
        assert new[1].publish(3, "wait") == "3"


def test_a_frozen_reader_gives_way_to_the_trainer_and_still_finishes():
    count = 8 * MIB
    with ferry.LocalCluster(
        2, ["--memory_limit=193M", "--parcel_size=1K", "--peer_timeout=60s"]
    ) as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, 1)
        publish([trainer], "m", filled(1, count), 1)
        slow = reader.prefetch("m")
        eventually(lambda: held(trainer, "sent_bytes") > 0)
        with frozen(cluster.pids[1]):
            assert held(trainer, "sent_bytes") < 8 * count
            for version in range(2, 6):
                publish([trainer], "m", filled(version, count), version)
        slow.wait(PATIENCE)
        assert held(trainer, "sent_bytes") < 1.02 * 8 * count, "one version, once"
        assert assert_has(reader, "m", 1, count, version=1).bytes_received == 0


def test_a_slow_reader_whose_versions_cannot_be_spilled_gives_up_and_says_why():
    count, flags = 8 * MIB, ["--memory_limit=129M", "--parcel_size=1K", "--peer_timeout=60s"]
    with ferry.LocalCluster(2, flags, environment=lambda _: {"TMPDIR": "/proc"}) as cluster:
        trainer, reader = connect(cluster, 0), connect(cluster, 1)
        publish([trainer], "m", filled(0, count), 0, keep=1)
        slow, sent = reader.prefetch("m"), 0
        for version in 1, 3, 5:
            eventually(lambda sent=sent: held(trainer, "sent_bytes") > sent + 64 * 1024)
            with frozen(cluster.pids[1]):
                for step in version, version + 1:
                    publish([trainer], "m", filled(step, count), step, keep=1)
                sent = held(trainer, "sent_bytes")
        with pytest.raises(ferry.OutOfMemory, match="3 versions .* gave way"):
            slow.wait(PATIENCE)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_remote_clients_into_is_whole_though_its_daemon_dies_at_the_first_write(ranks):
    count, names = 16 * MIB, [f"w{i}" for i in range(8)]
    with Fleet(ranks) as fleet:
        state = {name: torch.ones(count, dtype=torch.uint8) for name in names}
        fleet[0].connect().publish("m", state, 1).wait(PATIENCE)
        intos = [{name: torch.zeros_like(state[name]) for name in names} for _ in range(ranks)]

        def fetch(rank):
            if rank == ranks:
                eventually(lambda: any(tensor[0] for tensor in intos[-1].values()))
                return fleet[-1].kill()
            client = ferry.connect(fleet[rank].tcp_address, fleet.token)
            group = client.group("g", rank, ranks) if ranks > 1 else None
            return client.fetch("m", into=intos[rank], group=group).bytes_received

        received = in_threads(fetch, range(ranks + 1))
        assert all(tensor.all() for into in intos for tensor in into.values())
        assert received[0] == 8 * count


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_holder_that_is_lost_in_a_transfer_leaves_into_unchanged(fault):
    count = 8 * MIB
    with ferry.LocalCluster(3, ["--parcel_size=1K", "--peer_timeout=2s"]) as cluster:
        trainer, reader, into = connect(cluster, 2), connect(cluster, 1), filled(0, count)
        publish([trainer], "m", filled(1, count), 1)
        running = reader.prefetch("m", into=into)
        eventually(lambda: held(trainer, "sent_bytes") > 0)
        os.kill(cluster.pids[2], fault)
        with pytest.raises(ferry.Unavailable, match="version 1 of model 'm'.*node"):
            running.wait(PATIENCE)
        with pytest.raises(ferry.Unavailable, match="node"):
            reader.fetch("m", into=into, timeout=0)
        os.kill(cluster.pids[2], signal.SIGKILL)
        assert torch.equal(into["w"], filled(0, count)["w"])
        eventually(lambda: used_bytes(reader) == 0)


def test_a_version_that_has_lost_a_shard_does_not_count_and_its_copies_still_serve():
    with ferry.LocalCluster(3) as cluster:
        first, reader, doomed = (connect(cluster, node) for node in range(3))
        for version, ranks in (1, [first]), (2, [first, doomed]):
            publish(ranks, "m", filled(version) | {"v": torch.ones(4)}, version, run="one")
        assert_has(reader, "m", 2, names=["w"])
        os.kill(cluster.pids[2], signal.SIGKILL)
        eventually(lambda: first.versions("m")[1].unavailable_reason)
        with pytest.raises(ferry.Unavailable, match="version 2 of model 'm' lacks a shard"):
            first.fetch("m", version=2, timeout=0)
        assert_has(first, "m", 1)
        assert_has(reader, "m", 2, names=["w"])
        assert reader.fetch("m", names=["v"]).version == 1, "its copy lacks that"
        publish([first], "m", filled(3), 3, run="one")
        assert [info.version for info in first.versions("m")] == [1, 2, 3]


def test_a_holder_that_slept_through_the_commit_is_told_when_it_wakes():
    with ferry.LocalCluster(2, ["--peer_timeout=1s"]) as cluster:
        awake, asleep = connect(cluster, 0), connect(cluster, 1)
        publish([awake, asleep], "m", filled(1), 1)
        task = asleep.publish("m", shards_of(filled(2), 1, 2), 2, 1, 2, run="job")
        await_pending(awake, "m", 2)
        with frozen(cluster.pids[1]):
            awake.publish("m", shards_of(filled(2), 0, 2), 2, 0, 2, run="job").wait(PATIENCE)
            eventually(lambda: awake.versions("m")[1].unavailable_reason)
        task.wait(PATIENCE)
        eventually(lambda: not awake.versions("m")[1].unavailable_reason)
        assert_has(awake, "m", 2)
        awake.drop("m")
        assert held(asleep, "shard_count") == 0


def restart_coordinator(stack, cluster, folder):
    (folder / "token").write_text(cluster.token)
    flags = [f"--socket={folder}/s", f"--token_file={folder}/token"]
    daemon = stack.enter_context(started([DAEMON, *flags, f"--listen={cluster.tcp_addresses[0]}"]))
    assert daemon.stdout.readline().startswith("ferryd ready")
    return ferry.connect(f"unix:{folder}/s")


def test_weights_are_served_while_the_coordinator_is_down_and_listed_when_it_returns(stack, folder):
    with ferry.LocalCluster(3, ["--peer_timeout=3s"]) as cluster:
        trainer, reader = connect(cluster, 1), connect(cluster, 2)
        publish([trainer], "m", filled(1), 1)
        serial = assert_has(reader, "m", 1).serial
        os.kill(cluster.pids[0], signal.SIGKILL)
        eventually(lambda: reader.status()["coordinator_error"])
        assert_has(reader, "m", 1)
        pending = trainer.publish("m", filled(2), 2, run="job")
        with pytest.raises(ferry.Unavailable, match="coordinator"):
            reader.fetch("m", newer_than=serial, timeout=0.2)
        assert not pending.done()

        restart_coordinator(stack, cluster, folder)
        assert_has(reader, "m", 2, newer_than=serial)
        eventually(lambda: [info.version for info in reader.versions("m")] == [1, 2])


@pytest.mark.parametrize("holder", [0, 1])
def test_a_new_coordinators_first_commit_is_newer_than_all_before(stack, folder, holder):
    with ferry.LocalCluster(2, ["--peer_timeout=3s"]) as cluster:
        trainer, reader = connect(cluster, holder), connect(cluster, 1)
        for version in 1, 2, 3:
            publish([trainer], "m", filled(version), version)
        serial = assert_has(reader, "m", 3).serial
        with frozen(cluster.pids[1]):
            os.kill(cluster.pids[0], signal.SIGKILL)
            os.waitid(os.P_PID, cluster.pids[0], os.WEXITED | os.WNOWAIT)
            publish([restart_coordinator(stack, cluster, folder)], "m", filled(4), 4)
        assert_has(reader, "m", 4, newer_than=serial)
        eventually(lambda: [info.version for info in reader.versions("m")] == [3, 4][1 - holder :])
