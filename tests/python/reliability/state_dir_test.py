"""Versions that outlive their daemons."""

import json
import os
import random
import resource
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tensorferry as ferry
from daemons import Fleet
from harness import DAEMON, MIB, PATIENCE, WITH_OWN_MOUNTS, eventually
from stored_versions import fetched, flip, folders, on_disk, problems, publish, publish_and_save

FIXTURE = Path("tests/python/testdata/state_format_1")


@pytest.mark.parametrize("killed", [[0], [1], [0, 2], [0, 1, 2]], ids=str)
def test_the_newest_version_is_served_after_any_daemons_are_killed(killed):
    with Fleet(3, saves=True) as fleet:
        publish_and_save(
            [fleet[node].connect() for node in (1, 0, 1, 0)], 1, 2, 3, metadata={"a": "é"}
        )
        before = fleet[2].connect().versions("m")
        for node in killed:
            fleet[node].kill()
        for node in killed:
            fleet[node].start()
        assert [fetched(daemon) for daemon in fleet] == [3, 3, 3]
        assert fetched(fleet[2], version=2) == 2
        clients = [fleet[node].connect() for node in (0, 1)]
        assert clients[0].versions("m") == before

        publish_and_save(clients, 1, 2)  # A job that has gone back to a checkpoint.
        assert fetched(fleet[2]) == 2
        eventually(lambda: [len(folders(daemon)) for daemon in fleet] == [2, 2, 0])


@pytest.mark.parametrize("holders", [[0, 1], [1]], ids=str)
def test_a_restarted_coordinator_does_not_pass_its_own_older_version_off_as_the_newest(holders):
    with Fleet(2, saves=True) as fleet:
        publish_and_save([fleet[0].connect()], 1)
        publish_and_save([fleet[node].connect() for node in holders], 2)
        fleet[0].restart()
        assert fetched(fleet[0]) == 2


def test_an_old_run_stays_fenced_when_the_coordinator_restarts():
    with Fleet(3) as fleet:
        old, new = fleet[1].connect(), fleet[2].connect()
        publish([old], 120, run="old")
        for version in 101, 102, 103:
            publish([new], version, run="new")
        fleet[0].restart()
        with pytest.raises(ferry.Mismatch, match="a newer run"):
            publish([old], 121, run="old")
        publish([new], 104, run="new")
        publish([old], 1, run="third")
        assert fetched(fleet[0]) == 1


def test_kills_in_the_middle_of_writes_leave_the_newest_whole_version():
    choices, version, count = random.Random(1), 0, MIB
    with Fleet(2, "--peer_timeout=5s", saves=True) as fleet:
        publish_and_save([daemon.connect() for daemon in fleet], version, count=count)
        for _ in range(12):
            clients = [daemon.connect() for daemon in fleet]
            for _ in range(choices.randint(1, 5)):
                publish(clients, version := version + 1, count, keep=1)
            for _ in range(choices.randrange(20)):
                saved = on_disk(clients[0])
                assert saved, "one is always on all disks"
            victims = choices.sample(fleet, choices.randint(1, 2))
            for daemon in victims:
                daemon.kill()
            whole = set.intersection(*(set(folders(daemon)) for daemon in victims))
            for daemon in sorted(victims, key=fleet.index):
                daemon.start()
            assert fetched(fleet[1]) >= max(saved or whole)
            assert len(victims) == 1 or fetched(fleet[0]) == max(whole)
        publish([daemon.connect() for daemon in fleet], version + 1, count, keep=1)
        eventually(lambda: all(len(folders(daemon)) == 1 for daemon in fleet))


def test_a_version_stays_on_disk_until_every_holder_has_written_a_newer_one():
    with Fleet(2, saves=True) as fleet:
        clients = [daemon.connect() for daemon in fleet]
        publish_and_save(clients, 1, count=100_000, keep=1)
        fleet[1].limit(resource.RLIMIT_FSIZE, 200_000)  # Room for a ring, and not for a shard.
        for version in range(2, 8):
            publish(clients, version, 100_000, keep=1)
        eventually(lambda: "version 7 of model 'm' is only in memory" in problems(fleet[1]))
        eventually(lambda: [sorted(folders(daemon)) for daemon in fleet] == [[1, 7], [1]])
        assert [fetched(fleet[0]), on_disk(clients[0])] == [7, [1]]
        assert clients[0].status()["weights"]["shard_count"] == "1", "version 1 has left memory"

        fleet[1].restart()
        assert fetched(fleet[1], version=1) == 1
        fleet.restart()  # Or the cached copy of version 7 would serve.
        assert fetched(fleet[1]) == 1


def test_a_full_disk_costs_only_durability_and_says_so(folder):
    def with_small_disk(command, **options):
        script = 'mount -t tmpfs -o size=1m none "$0" && exec "$@"'
        return subprocess.Popen([*WITH_OWN_MOUNTS, "sh", "-c", script, folder, *command], **options)

    with Fleet(1, f"--state_dir={folder}", hosts=[(None, with_small_disk)]) as (daemon,):
        client, ballast = daemon.connect(), Path(f"/proc/{daemon.pid}/root{folder}/ballast")
        ballast.write_bytes(bytes(MIB // 2))
        for version in 1, 2, 3:
            publish([client], version, 80_000, keep=1)
        eventually(lambda: "version 3 of model 'm' is only in memory" in problems(daemon))
        assert "too full" in problems(daemon) and "too full" in daemon.log
        assert [fetched(daemon), on_disk(client)] == [3, []]
        ballast.unlink()
        eventually(lambda: on_disk(client) == [3])
        assert problems(daemon) == ""


def replace(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


DAMAGE = {
    "a value": lambda at: flip(at / "rank-1.safetensors", -100),
    "a header": lambda at: replace(at / "rank-1.safetensors", b"I64", b"U64"),
    "a cut file": lambda at: os.truncate(at / "rank-1.safetensors", 1000),
    "a missing file": lambda at: (at / "rank-1.safetensors").unlink(),
    "a layout": lambda at: flip(at / "rank-1.layout", -1),
    "a label": lambda at: replace(at / "manifest.json", b'"version":"2"', b'"version":"3"'),
    "an empty manifest": lambda at: os.truncate(at / "manifest.json", 0),
    "a later format": lambda at: replace(at / "manifest.json", b'"format":1', b'"format":2'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_reported_and_never_served(damage):
    with Fleet(2, "--peer_timeout=1s", saves=True) as fleet:
        publish_and_save([daemon.connect() for daemon in fleet], 1, 2)
        fleet[1].kill()
        damaged = folders(fleet[1])[2]
        DAMAGE[damage](damaged)
        fleet[1].start()
        assert [fetched(daemon) for daemon in fleet] == [1, 1]
        with pytest.raises(ferry.Unavailable, match="version 2"):
            fleet[0].connect().fetch("m", version=2, timeout=0)
        finding = "is of format 2" if damage == "a later format" else "is damaged"
        assert finding in problems(fleet[1]) and finding in fleet[1].log
        assert damaged.name in problems(fleet[1])
        publish_and_save([daemon.connect() for daemon in fleet], 3, 4)
        assert damaged.exists(), "what to do with it is for people to decide"


def test_damage_after_the_start_is_found_too():
    with Fleet(2, saves=True) as fleet:
        publish_and_save([daemon.connect() for daemon in fleet], 1, 2)
        fleet.restart()
        assert fetched(fleet[0], version=1) == 1
        flip(folders(fleet[1])[2] / "rank-1.safetensors", -1)
        assert fetched(fleet[0]) == 1
        assert "does not have the bytes that were written" in problems(fleet[1])


def test_the_files_are_safetensors_and_no_name_is_in_a_path():
    name, weight = "../../x/\n%s", np.arange(6, dtype=np.float32).reshape(2, 3)
    state = {name: weight, "tied": weight, "empty": np.zeros((0, 2), bool), "scalar": np.array(3)}
    odd = {"__metadata__": np.arange(3) * 1j}
    with Fleet(1, saves=True) as fleet, fleet[0].connect(namespace="/../etc") as client:
        for version, (model, tensors) in enumerate([(name, state), ("odd", odd)]):
            client.publish(model, tensors, version).wait(PATIENCE)
            eventually(lambda: on_disk(client, model))  # noqa: B023
        paths = [str(path.relative_to(fleet.folder)) for path in fleet.folder.rglob("*")]
        assert not [path for path in paths if "x" in path or "etc" in path or "odd" in path]
        read = safetensors.numpy.load_file(folders(fleet[0])[0] / "rank-0.safetensors")
        assert read.keys() == state.keys() - {"tied"} and np.array_equal(read[name], weight)

        fleet.restart()
        for model, tensors in (name, state), ("odd", odd):
            with fleet[0].connect(namespace="/../etc").fetch(model) as got:
                np.testing.assert_equal({k: v.numpy() for k, v in got.tensors.items()}, tensors)


def test_a_folder_that_cannot_be_used_is_refused_and_other_files_are_left_alone(folder):
    def complaint(state_dir):
        command = [DAEMON, f"--socket={folder}/s", f"--state_dir={state_dir}", "--exit_with_stdin"]
        ended = subprocess.run(command, input="", capture_output=True, text=True, timeout=PATIENCE)
        return ended.returncode and ended.stderr

    (folder / "notes").write_text("precious")
    (folder / ".version-1-0.partial").mkdir()
    assert "is no folder" in complaint(folder / "notes")
    with Fleet(1, f"--state_dir={folder}"):
        assert "another daemon is using" in complaint(folder)
    assert (folder / "notes").read_text() == "precious"
    assert not (folder / ".version-1-0.partial").exists()


@pytest.mark.parametrize("as_an_editor_saves_it", [False, True])
def test_format_1_opens(as_an_editor_saves_it):
    with Fleet(2, saves=True) as fleet:
        for daemon in fleet:
            daemon.kill()
            shutil.copytree(FIXTURE / daemon.state_dir.name, daemon.state_dir, dirs_exist_ok=True)
            for path in daemon.state_dir.glob("*/manifest.json") if as_an_editor_saves_it else ():
                text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
                path.write_text(text, "utf-8-sig", newline="\r\n")
        fleet.restart()
        client = fleet[1].connect(namespace="fixture")
        (info,) = client.versions("policy")
        assert (info.version, info.size, info.metadata, info.run) == (7, 3, {"note": "é"}, "first")
        assert info.on_disk and not problems(fleet[0]) and not problems(fleet[1])
        with client.fetch("policy") as got:
            np.testing.assert_equal(
                {name: tensor.numpy() for name, tensor in got.tensors.items()},
                {
                    "embed": np.arange(24, dtype=np.float32).reshape(6, 4),
                    "head": np.arange(24, dtype=np.float32).reshape(6, 4),
                    "step": np.array(7),
                    "phases": np.arange(3) * 1j,
                },
            )
