"""A stored version is erased last, whatever the clocks say and whenever the daemons stop."""

import shutil

import pytest

import tensorferry as ferry
from daemons import Fleet
from harness import MIB, PATIENCE, eventually, frozen
from stored_versions import fetched, flip, folders, on_disk, publish, publish_and_save

HOUR = 3_600_000_000  # In serials.


def set_clock_ahead(client):
    """The coordinator goes on from any serial that a reader has seen, as it does from its clock."""
    publish([client], 0, model="clock")
    with pytest.raises(ferry.Timeout):
        client.fetch("clock", newer_than=client.versions("clock")[0].serial + HOUR, timeout=0)


@pytest.mark.parametrize("seen", [False, True], ids=["unseen", "seen by a reader"])
def test_versions_that_commit_after_the_clock_went_back_are_the_newest(seen):
    with Fleet(3, "--peer_timeout=2s", saves=True) as (hub, old, new):
        set_clock_ahead(old.connect())
        publish_and_save([old.connect()], 1, 2, run="old")
        serial = new.connect().fetch("m").serial if seen else 0
        old.kill()
        hub.kill()
        if not seen:
            new.restart()
        hub.start()
        publish_and_save([trainer := new.connect()], 3, 4, run="new")
        assert fetched(new, newer_than=serial) == 4
        serial = trainer.fetch("m").serial

        old.start()
        assert [info.version for info in trainer.versions("m")] == [1, 2, 3, 4]
        assert [fetched(old), fetched(old, version=1)] == [4, 1]
        with pytest.raises(ferry.Timeout):
            trainer.fetch("m", newer_than=serial, timeout=0)
        hub.restart()
        assert [fetched(new, version=version) for version in (1, 2, 3, 4)] == [1, 2, 3, 4]

        publish_and_save([trainer], 5, 6, run="third")
        assert fetched(old, newer_than=serial) == 6
        eventually(lambda: [sorted(folders(node)) for node in (old, new)] == [[0], [5, 6]])


def test_a_daemon_that_holds_nothing_still_keeps_the_serials_rising():
    with Fleet(3, "--peer_timeout=2s", saves=True) as (hub, old, idle):
        set_clock_ahead(hub.connect())
        idle.restart()
        publish_and_save([old.connect()], 1, 2, run="old")
        before = hub.connect().versions("m")[-1].serial
        old.kill()
        hub.kill()
        shutil.rmtree(hub.state_dir)
        hub.start()
        publish([trainer := hub.connect()], 3, run="new")
        assert trainer.versions("m")[-1].serial > before


def test_the_older_version_stays_until_the_newer_has_been_read_back(folder):
    with Fleet(2, saves=True) as (hub, holder):
        publish_and_save([trainer := holder.connect()], 1, keep=1)
        older = folders(holder)[1]
        shutil.copytree(older, folder / "older")
        publish_and_save([trainer], 2, count=16 * MIB, keep=1)
        eventually(lambda: not older.exists())
        hub.kill()
        holder.kill()
        shutil.copytree(folder / "older", older)  # As if the crash had come a moment sooner.
        flip(folders(holder)[2] / "rank-0.safetensors", -1)
        hub.start()
        holder.start()
        assert fetched(holder) == 1 and sorted(folders(holder)) == [1, 2]


def test_all_the_kept_versions_reach_the_disk_though_it_is_slower_than_the_trainer():
    with Fleet(2, saves=True) as fleet:
        clients = [daemon.connect() for daemon in fleet]
        publish(clients, 1, 16 * MIB, keep=3)
        for version in range(2, 7):
            publish(clients, version, keep=3)
        eventually(lambda: on_disk(clients[0]) == [4, 5, 6])
        fleet.restart()
        assert [fetched(fleet[0], version=version) for version in (4, 5, 6)] == [4, 5, 6]


def test_old_versions_go_though_each_coordinator_commits_only_one():
    with Fleet(1, saves=True) as fleet:
        for version in range(1, 5):
            publish_and_save([fleet[0].connect()], version, run=str(version))
            eventually(lambda: sorted(folders(fleet[0])) == [1, 2, 3, 4][:version][-2:])  # noqa: B023
            fleet.restart()


def test_a_folder_that_is_put_back_is_served_and_outlasts_a_commit(folder):
    with Fleet(2, saves=True) as (hub, holder):
        publish_and_save([holder.connect()], 1)
        first = folders(holder)[1]
        shutil.copytree(first, folder / "backup")
        publish_and_save([holder.connect()], 2, 3, 4, 5)
        eventually(lambda: sorted(folders(holder)) == [4, 5])
        holder.kill()
        shutil.copytree(folder / "backup", first)
        holder.start()
        assert [fetched(hub), fetched(hub, version=1)] == [5, 1]
        publish_and_save([holder.connect()], 6)
        eventually(lambda: sorted(folders(holder)) == [1, 5, 6])


@pytest.mark.parametrize("coordinator", ["stops too", "is frozen"])
def test_sigterm_saves_the_last_commit(coordinator):
    with Fleet(3, "--grace_period=10m", "--peer_timeout=2s", saves=True) as fleet:
        clients = [daemon.connect() for daemon in fleet[1:]]
        publish(clients, 1, 32 * MIB)
        publish(clients, 2)  # While the first is being written.
        with frozen(fleet[0].pid):
            for daemon in fleet[coordinator == "is frozen" :]:
                daemon.process.terminate()
            if coordinator == "is frozen":
                assert [daemon.process.wait(PATIENCE) for daemon in fleet[1:]] == [0, 0]
        assert [daemon.process.wait(PATIENCE) for daemon in fleet[1:]] == [0, 0]
        fleet.restart()
        assert fetched(fleet[0]) == 2
