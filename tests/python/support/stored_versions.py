"""Publishing to a Fleet, and what its daemons then have on their disks."""

import contextlib
import json

import numpy as np

import tensorferry as ferry
from harness import PATIENCE, eventually


def values(version, count):
    return np.arange(count) * 1000 + version


def publish(clients, version, count=1000, model="m", run="job", **options):
    """Each client has an equal part."""
    size, whole = len(clients), values(version, count)
    parts = [
        ferry.Shard(part, [count], [rank * count // size])
        for rank, part in enumerate(np.split(whole, size))
    ]
    tasks = [
        c.publish(model, {"w": parts[r]}, version, r, size, run=run, **options)
        for r, c in enumerate(clients)
    ]
    for task in tasks:
        task.wait(PATIENCE)


def fetched(daemon, model="m", **options):
    """The version's number, after its values have been checked."""
    with daemon.connect() as client, client.fetch(model, timeout=PATIENCE, **options) as got:
        assert np.array_equal(got.tensors["w"], values(got.version, got.tensors["w"].numel()))
        return got.version


def on_disk(client, model="m"):
    return [info.version for info in client.versions(model) if info.on_disk]


def publish_and_save(clients, *versions, model="m", **options):
    for version in versions:
        publish(clients, version, model=model, **options)
        eventually(lambda: version in on_disk(clients[0], model))  # noqa: B023


def folders(daemon):
    """By version."""
    manifests = daemon.state_dir.glob("version-*/manifest.json")
    found = {}
    for path in manifests:
        with contextlib.suppress(FileNotFoundError):  # The daemon has erased it meanwhile.
            found[int(json.loads(path.read_text())["version"])] = path.parent
    return found


def problems(daemon):
    return "\n".join(daemon.status()["weights"]["storage_problems"])


def flip(path, where):
    data = bytearray(path.read_bytes())
    data[where] ^= 1
    path.write_bytes(data)
