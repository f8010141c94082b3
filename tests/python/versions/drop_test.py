"""A drop is durable before it returns, or it fails."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import tensorferry as ferry
from daemons import Daemon, Fleet
from harness import MIB, PATIENCE, eventually, frozen
from stored_versions import fetched, flip, folders, problems, publish, publish_and_save

FIXTURE = Path("tests/python/testdata/state_format_1_drops")


def await_loss(client, model="m"):
    eventually(lambda: client.versions(model)[-1].unavailable_reason)


@pytest.mark.parametrize("label", [2, None])
def test_a_drop_that_missed_a_holder_outlives_the_coordinator(label):
    with Fleet(2, "--peer_timeout=1s", saves=True) as (hub, holder):
        publish_and_save([holder.connect()], 1, 2)
        holder.kill()
        await_loss(client := hub.connect())
        client.drop("m", label)
        hub.kill()
        holder.start()
        with pytest.raises(ferry.Unavailable, match="not dropped"):
            holder.connect().fetch("m", timeout=0)
        hub.start()
        left = [1] if label else []
        eventually(lambda: sorted(folders(holder)) == left)
        eventually(lambda: [info.version for info in hub.connect().versions("m")] == left)
        publish_and_save([holder.connect()], 2, run="again")
        assert fetched(hub) == 2, "the label is free"


def test_a_dropped_folder_that_is_put_back_is_not_served(folder):
    with Fleet(2, saves=True) as fleet:
        publish_and_save([fleet[1].connect()], 1, 2)
        shutil.copytree(fleet[1].state_dir, folder / "snapshot")
        fleet[0].connect().drop("m", 2)
        assert sorted(folders(fleet[1])) == [1]
        fleet[1].kill()
        shutil.rmtree(fleet[1].state_dir)
        shutil.copytree(folder / "snapshot", fleet[1].state_dir)
        fleet.restart()
        assert fetched(fleet[1]) == 1


def test_a_drop_that_finds_nothing_holds_for_a_holder_that_is_down():
    with Fleet(2, "--peer_timeout=1s", saves=True) as (hub, holder):
        publish_and_save([holder.connect()], 1, 2)
        holder.kill()
        hub.restart()
        with pytest.raises(ferry.NotFound):
            hub.connect().drop("m", 2)
        holder.start()
        eventually(lambda: folders(holder)[2].name in problems(holder))
        eventually(lambda: hub.connect().versions("m"))
        assert fetched(hub) == 1


def test_a_version_that_the_drop_of_its_model_did_not_know_is_left_on_disk_and_not_served():
    with Fleet(2, "--peer_timeout=1s", saves=True) as (hub, holder):
        publish_and_save([holder.connect()], 1)
        holder.kill()
        hub.restart()
        publish([client := hub.connect()], 2)
        client.drop("m")
        holder.start()
        eventually(lambda: folders(holder)[1].name in problems(holder))
        with pytest.raises(ferry.NotFound):
            holder.connect().fetch("m", timeout=0)


def test_with_no_disk_at_the_coordinator_a_drop_that_misses_a_holder_fails():
    with Fleet(1, "--peer_timeout=1s") as fleet:
        flags = [*fleet[0].flags[3:], f"--join={fleet[0].tcp_address}"]
        fleet.append(Daemon(fleet.folder, "h", [*flags, f"--state_dir={fleet.folder}/h"]))
        hub, holder = fleet
        holder.start()
        publish_and_save([holder.connect()], 1, 2)
        holder.kill()
        await_loss(client := hub.connect())
        for _ in range(2):
            with pytest.raises(ferry.Unavailable, match="not durable.*node 'h'.*--state_dir"):
                client.drop("m", 2)
        holder.start()
        assert fetched(hub) == 1 and sorted(folders(holder)) == [1]
        with pytest.raises(ferry.NotFound):
            client.drop("m", 2)


def test_a_holder_with_no_disk_holds_a_drop_up_only_if_it_may_be_alive():
    with Fleet(3, "--peer_timeout=1s") as (hub, asleep, dead):
        client = hub.connect()
        for daemon, model in (asleep, "asleep"), (dead, "dead"):
            publish([daemon.connect()], 1, model=model)
        dead.kill()
        await_loss(client, "dead")
        assert [info.version for info in client.drop("dead")] == [1]
        with frozen(asleep.pid), pytest.raises(ferry.Unavailable, match="not durable"):
            client.drop("asleep")
        eventually(lambda: asleep.status()["weights"]["shard_count"] == "0")


def test_a_reader_that_slept_through_the_drop_does_not_serve_its_copy():
    with Fleet(2, "--peer_timeout=1s") as (hub, engine):
        publish([client := hub.connect()], 1)
        publish([client], 2)
        assert fetched(engine) == 2
        with frozen(engine.pid), pytest.raises(ferry.Unavailable, match="not reached node 'node1'"):
            client.drop("m", 2)
        assert fetched(engine) == 1
        eventually(lambda: engine.status()["weights"]["copy_count"] == "1")
        assert [info.version for info in client.drop("m")] == [1]


def test_a_silent_node_fails_only_the_drops_of_what_it_may_have():
    with Fleet(2, "--peer_timeout=1s") as (hub, engine):
        publish([client := hub.connect()], 1)
        publish([client], 1, model="other")
        assert fetched(engine) == 1
        with frozen(engine.pid):
            client.drop("other")  # By its end, the engine's node has been given up.
            publish([client], 2)
            client.drop("m", 2)
            for _ in range(2):
                with pytest.raises(ferry.Unavailable, match="not reached node 'node1'"):
                    client.drop("m", 1)
        eventually(lambda: engine.status()["weights"]["copy_count"] == "0")


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("label", [1, None])
def test_a_node_that_was_cut_off_before_the_coordinator_started_fails_the_drop(saves, label):
    with Fleet(3, "--peer_timeout=1s", saves=saves) as (hub, holder, engine):
        (publish_and_save if saves else publish)([holder.connect()], 1)
        assert fetched(engine) == 1
        with frozen(engine.pid):
            for daemon in (hub, holder) if saves else (hub,):
                daemon.restart()
            client = hub.connect()
            eventually(lambda: client.versions("m"))
            with pytest.raises(ferry.Unavailable, match="not reached node 'node2'"):
                client.drop("m", label)
        eventually(lambda: engine.status()["weights"]["copy_count"] == "0")


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_node_that_ended_while_the_coordinator_was_down_does_not_fail_the_drop(comes_back):
    with Fleet(2, "--peer_timeout=1s", saves=True) as (hub, engine):
        publish_and_save([hub.connect()], 1)
        assert fetched(engine) == 1
        hub.kill()
        engine.restart() if comes_back else engine.kill()
        hub.start()
        assert [info.version for info in hub.connect().drop("m")] == [1]


def test_a_copy_that_a_drop_could_not_know_of_is_served_only_with_a_coordinator():
    with Fleet(4, "--peer_timeout=1s") as (hub, holder, known, unknown):
        publish([holder.connect()], 1)
        assert fetched(known) == 1
        with frozen(holder.pid):
            await_loss(hub.connect())
            assert fetched(unknown) == 1
            hub.kill()
            assert fetched(known) == 1
            with pytest.raises(ferry.Unavailable, match="only the coordinator can say"):
                fetched(unknown)


def test_drops_fail_until_a_silent_reader_is_back_whatever_is_listed():
    with Fleet(2, "--peer_timeout=1s", saves=True) as (hub, engine):
        publish([client := hub.connect()], 1)
        assert fetched(engine) == 1

        def assert_fails(*label):
            with pytest.raises(ferry.Unavailable, match="not reached node 'node1'"):
                client.drop("m", *label)

        with frozen(engine.pid):
            assert_fails()
            publish([client], 2)
            assert_fails()
            hub.restart()
            client = hub.connect()
            assert_fails()
            assert_fails(1)
        eventually(lambda: engine.status()["weights"]["copy_count"] == "0")
        with pytest.raises(ferry.NotFound):
            client.drop("m")


def test_a_silent_reader_fails_the_drop_of_a_label_that_is_used_again_until_it_has_ended():
    with Fleet(2, "--peer_timeout=1s") as (hub, engine):
        publish([client := hub.connect()], 1)
        assert fetched(engine) == 1
        os.kill(engine.pid, signal.SIGSTOP)
        eventually(lambda: len(client.status()["members"]) == 1)
        for label in 0, 5, 6, 1:
            publish([client], label)
        with pytest.raises(ferry.Unavailable, match="not reached node 'node1'"):
            client.drop("m", 1)
        engine.kill()
        assert [info.version for info in client.drop("m")] == [6]


def test_a_running_fetch_does_not_deliver_a_retired_version_of_a_dropped_model():
    with Fleet(2, "--parcel_size=1K") as (hub, engine):
        publish([client := hub.connect()], 1, 16 * MIB)
        running = (reader := engine.connect()).prefetch("m")
        eventually(lambda: client.status()["weights"]["sent_bytes"] != "0")
        with frozen(engine.pid):
            for version in 2, 3:
                publish([client], version)
        assert [info.version for info in client.drop("m")] == [2, 3]
        with pytest.raises(ferry.Unavailable, match="dropped"):
            running.wait(PATIENCE)
        assert reader.status()["weights"]["copy_count"] == "0"


def test_a_copy_of_a_retired_version_can_be_dropped_too():
    with Fleet(2) as (hub, engine):
        publish([client := hub.connect()], 1, keep=1)
        assert fetched(engine) == 1
        publish([client], 2, keep=1)
        assert fetched(engine, version=1) == 1
        with pytest.raises(ferry.NotFound):
            client.drop("m", 1)
        assert engine.status()["weights"]["copy_count"] == "0"


def test_a_running_fetch_does_not_deliver_a_dropped_version():
    with Fleet(2, "--parcel_size=1K") as (hub, engine):
        publish([client := hub.connect()], 1)
        publish([client], 2, 16 * MIB)
        running = (reader := engine.connect()).prefetch("m", version=2)
        eventually(lambda: client.status()["weights"]["sent_bytes"] != "0")
        client.drop("m", 2)
        with pytest.raises(ferry.Unavailable, match="version 2"):
            running.wait(PATIENCE)
        assert reader.status()["weights"]["copy_count"] == "0" and fetched(engine) == 1


def start_from_the_fixture(fleet):
    """Versions 1 to 3 were kept, and 3 was dropped while their holder was down."""
    for daemon in fleet:
        daemon.kill()
        shutil.copytree(FIXTURE / daemon.state_dir.name, daemon.state_dir, dirs_exist_ok=True)


def test_stored_drops_open():
    with Fleet(2, saves=True) as fleet:
        start_from_the_fixture(fleet)
        assert sorted(folders(fleet[1])) == [1, 2, 3]
        fleet.restart()
        assert fetched(fleet[0]) == 2 and sorted(folders(fleet[1])) == [1, 2]
        assert not problems(fleet[0]) and not problems(fleet[1])


def test_a_damaged_list_of_drops_is_reported_and_kept():
    with Fleet(2, saves=True) as fleet:
        start_from_the_fixture(fleet)
        flip(path := fleet[0].state_dir / ".drops.json", -20)
        damaged = path.read_bytes()
        fleet.restart()
        assert ".drops.json" in problems(fleet[0])
        fleet[0].connect().drop("m")
        assert path.read_bytes() == damaged
        eventually(lambda: os.listdir(fleet[1].state_dir) == [".drops.json"])
