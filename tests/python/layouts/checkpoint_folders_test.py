"""Finding one checkpoint: in untidy folders, among rank files, and in the hub cache."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import tensorferry as ferry
from checkpoints import (
    as_hub_cache,
    assert_refused,
    config_in,
    ferry_on,
    tensors_in,
    write_checkpoint,
)
from models import new_model, reshard, run_ferry, tiny_model, weights_of

INDEX = "model.safetensors.index.json"


@pytest.fixture
def split(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "split", max_shard_size="50KB")
    return tmp_path / "split"


@pytest.mark.parametrize(
    "stray", ["model.safetensors", "adapter_model.safetensors", "model-00001-of-00099.safetensors"]
)
def test_a_file_beside_shards_is_refused_with_or_without_their_index(
    cluster, model, saved, split, tmp_path, stray
):
    save_file({"other.weight": torch.ones(2)}, split / stray)
    assert_refused(split, INDEX, stray)
    ferry_on(cluster, "publish", model, split, "--raw", refusal=[INDEX, stray])
    done = run_ferry("reshard", split / INDEX, tmp_path / "chosen", "--to=hf")
    assert f"not copied: '{stray}'" in done.stdout
    assert weights_of(tmp_path / "chosen") == weights_of(saved("llama"))
    (split / INDEX).unlink()
    assert_refused(split, "has both", "model-00001-of-0000", stray)


def test_other_ambiguous_folders_are_refused(saved, split, tmp_path):
    shutil.copy(split / INDEX, split / "old.safetensors.index.json")
    assert_refused(split, INDEX, "old.safetensors.index.json")

    whole = shutil.copytree(saved("llama"), tmp_path / "whole")
    shutil.copy(split / INDEX, whole)
    assert_refused(whole, INDEX, "'model.safetensors'")
    (whole / INDEX).unlink()
    reshard(whole, tmp_path / "ranks", "vllm:tp=2")
    shutil.copytree(tmp_path / "ranks", whole, dirs_exist_ok=True)
    assert_refused(whole, "'model.safetensors'", "rank-00000-of-00002")


def test_a_series_with_no_index_must_be_complete(cluster, model, split):
    (split / INDEX).unlink()
    max(split.glob("*.safetensors")).unlink()
    ferry_on(cluster, "publish", model, split, "--raw", refusal=["model-00001-of-", "calls for"])


def test_side_files_are_copied_or_named(saved, tmp_path):
    folder = shutil.copytree(saved("llama"), tmp_path / "in")
    copied = ["chat_template.jinja", "preprocessor_config.json", "modeling_x.py", "spiece.model"]
    named = ["optimizer.pt", "adapter_config.json"]
    for name in copied + named:
        (folder / name).write_text(json.dumps(name))
    (folder / "1_Pooling").mkdir()
    done = run_ferry("reshard", folder, tmp_path / "out", "--to=hf")
    assert all((tmp_path / "out" / name).read_text() == json.dumps(name) for name in copied)
    assert done.stdout.splitlines()[1:] == [
        f"not copied: '{name}'" for name in sorted([*named, "1_Pooling"])
    ]


def save_ranks(folder, ranks):
    """As another program would, with nothing in their metadata."""
    for path, tensors in zip(sorted(folder.glob("*.safetensors")), ranks, strict=True):
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)


@pytest.mark.parametrize(
    ("family", "spec", "copies"),
    [
        ("qwen2", "vllm:tp=2", [0, 0]),
        ("qwen2", "zero3:dp=3", [0, 1, 1]),
        ("qwen2", "fsdp2:dp=4", [0, 1, 0, 3]),
        ("qwen2", "megatron:pp=4", [0, 1, 1, 3]),
        ("qwen2", "megatron:tp=2,dp=2", [0, 0, 0, 0]),
        ("mixtral", "megatron:ep=2", [1, 1]),
        ("mixtral", "vllm:ep=6", [0, 1, 2, 3, 4, 4]),
    ],
)
def test_one_shard_saved_for_two_ranks_is_refused(saved, tmp_path, family, spec, copies):
    ranks = reshard(saved(family), tmp_path / "shards", spec)
    save_ranks(tmp_path / "shards", [{k: v.clone() for k, v in ranks[i].items()} for i in copies])
    assert_refused(tmp_path / "shards", "same bytes", "rank-0", flags=("--from", spec, "--to=hf"))


@pytest.mark.parametrize("spec", ["vllm:tp=2", "zero3:dp=2", "megatron:ep=2", "vllm:ep=2"])
def test_ranks_may_be_alike_if_the_weights_are(tmp_path, spec):
    new_model("mixtral", vocab_size=128).save_pretrained(tmp_path / "in")
    tensors = tensors_in(tmp_path / "in")
    if "ep" in spec:  # As when a dense model has just been turned into one with experts.
        first = lambda name: name[: name.index("experts")] + "experts.0." + name[-9:]  # noqa: E731
        tensors |= {k: tensors[first(k)].clone() for k in tensors if "experts" in k}
    else:
        tensors = {k: torch.full_like(v, len(k)) for k, v in tensors.items()}
    write_checkpoint(tmp_path / "in", config_in(tmp_path / "in"), tensors)
    first, second = reshard(tmp_path / "in", tmp_path / "shards", spec)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    reshard(tmp_path / "shards", tmp_path / "back", "hf")
    assert weights_of(tmp_path / "back") == weights_of(tmp_path / "in")


@pytest.fixture
def no_cache(monkeypatch, tmp_path):
    for variable in "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "nobody"))


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("HF_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ],
)
def test_a_cached_hub_name_serves_as_a_folder(
    cluster, model, saved, tmp_path, monkeypatch, no_cache, variable, below
):
    name, folder = "some-org/tiny-1.5b", saved("llama")
    as_hub_cache(folder, tmp_path / "cache" / below / "models--some-org--tiny-1.5b")
    monkeypatch.setenv(variable, str(tmp_path / "cache"))
    assert ferry.layout(name, "hf").tensors == ferry.layout(folder, "hf").tensors
    assert "llama" in run_ferry("plan", "transfer", name, "--from=hf", "--to=vllm").stdout
    reshard(name, tmp_path / "out", "hf")
    assert (tmp_path / "out" / "generation_config.json").exists()
    ferry_on(cluster, "publish", model, name)
    ferry_on(cluster, "export", model, tmp_path / "back", "--config", name)
    assert weights_of(tmp_path / "out") == weights_of(tmp_path / "back") == weights_of(folder)


def test_a_name_that_is_not_cached_says_how_to_download_it(saved, tmp_path, monkeypatch, no_cache):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    stale = as_hub_cache(saved("llama"), tmp_path / "models--org--stale").parents[1]
    (stale / "snapshots" / "older").rmdir()
    (stale / "refs" / "main").write_text("newer")
    for name in "org/absent", "org/stale":
        with pytest.raises(ferry.NotFound, match=f"hf download {name}"):
            ferry.layout(name, "hf")
        done = run_ferry("reshard", name, tmp_path / "out", "--to=hf")
        assert done.returncode == 2 and f"hf download {name}" in done.stderr
