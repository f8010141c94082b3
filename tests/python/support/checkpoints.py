"""Checkpoints on disk, and the commands that read and write them."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from models import run_ferry


def write_checkpoint(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def tensors_in(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.safetensors")}


def edit(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})


def assert_same_bits(got, expected):
    def bits(tensors):
        return {
            name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).numpy().tobytes())
            for name, t in tensors.items()
        }

    assert bits(got) == bits(expected)


def assert_refused(source, *phrases, flags=("--to", "vllm:tp=2"), code=2, **options):
    parent = source.parent
    before = sorted(parent.iterdir())
    done = run_ferry("reshard", source, parent / "out", *flags, **options)
    assert done.returncode == code and all(phrase in done.stderr for phrase in phrases), done.stderr
    assert sorted(parent.iterdir()) == before


def ferry_on(cluster, *arguments, refusal=()):
    """Returns what it prints. With phrases for `refusal`, it must fail with them."""
    done = run_ferry("--address", cluster.addresses[0], *arguments)
    assert done.returncode == (2 if refusal else 0), done.stderr
    assert all(phrase in done.stderr for phrase in refusal), done.stderr
    return done.stdout


def as_hub_cache(folder, cache):
    snapshot = cache / "snapshots" / "abc123"
    for made in snapshot, cache / "snapshots" / "older", cache / "blobs", cache / "refs":
        made.mkdir(parents=True)
    (cache / "refs" / "main").write_text("abc123\n")
    for number, path in enumerate(folder.iterdir()):
        shutil.copy(path, cache / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    return snapshot
