"""ferry reshard and ferry plan transfer, on checkpoints as people have them."""

import fcntl
import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import termios

import pytest
import torch
import transformers
from safetensors.torch import save_file

import tensorferry as ferry
from checkpoints import as_hub_cache, assert_refused, edit
from harness import PATIENCE, eventually, run
from models import FERRY, SIZES, new_model, reshard, run_ferry, tiny_model, weights_of

NORM = "model.norm.weight"


@pytest.fixture
def own(saved, tmp_path):
    """A copy of a checkpoint that a test may spoil."""
    return shutil.copytree(saved("llama"), tmp_path / "my model; $x")


@pytest.fixture
def split(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "split", max_shard_size="50KB")
    return tmp_path / "split"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """350 MB, whose tensors are 8 MB at most, and span several of the writer's chunks."""
    folder = tmp_path_factory.mktemp("large")
    config = {"model_type": "gpt2", "vocab_size": 1100, "n_embd": 720, "n_layer": 14, "n_head": 6}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = ferry.layout(config, "hf").buffers(0)
    save_file(
        {k: torch.rand(s) for k, s in shapes.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    yield folder
    shutil.rmtree(folder)


def test_every_form_of_a_checkpoint_reads_alike(own, split, tmp_path):
    (own / "._model.safetensors").write_text("macOS")
    (own / "consolidated.safetensors").write_text("another format's")
    index = split / "model.safetensors.index.json"
    index.write_text(index.read_text(), "utf-8-sig", newline="\r\n")
    no_index = shutil.copytree(split, tmp_path / "no index", ignore=lambda *_: [index.name])
    snapshot = as_hub_cache(split, tmp_path / "models--a--b")
    forms = [own, own / "model.safetensors", split, index, no_index, snapshot, snapshot.parents[1]]
    for number, form in enumerate([*forms, snapshot / index.name]):
        reshard(form, tmp_path / "new" / str(number), "hf", "--from", "hf")
        assert weights_of(tmp_path / "new" / str(number)) == weights_of(own)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gpt2", lambda t: {k.removeprefix("transformer."): v for k, v in t.items()}),
        ("gpt2", lambda t: t | {"transformer.h.0.attn.bias": torch.ones(1, 1, 16, 16)}),
        ("gpt2", lambda t: t | {"lm_head.weight": t["transformer.wte.weight"].clone()}),
        ("gpt2", lambda t: {k.replace("transformer.wte", "lm_head"): v for k, v in t.items()}),
        ("llama", lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}),
        ("mixtral", lambda _: tiny_model("mixtral").state_dict()),
    ],
    ids=["no prefix", "masks", "both tied", "only the head", "frequencies", "stacked experts"],
)
def test_other_ways_of_saving_a_model_read_alike(saved, tmp_path, family, change):
    edit(shutil.copytree(saved(family), tmp_path / "in") / "model.safetensors", change)
    reshard(tmp_path / "in", tmp_path / "out", "hf")
    assert weights_of(tmp_path / "out") == weights_of(saved(family))


def test_each_tensor_keeps_its_dtype(own, tmp_path):
    edit(
        own / "model.safetensors",
        lambda t: {k: v if "norm" in k else v.bfloat16() for k, v in t.items()},
    )
    reshard(own, tmp_path / "shards", "megatron:tp=2,pp=2")
    reshard(tmp_path / "shards", tmp_path / "back", "hf")
    assert weights_of(tmp_path / "back") == weights_of(own)


def test_the_config_and_the_tokenizer_come_along(own, tmp_path):
    config = (own / "config.json").read_text()
    (own / "config.json").write_text(config, "utf-8-sig")
    (own / "tokenizer.model").write_bytes(b"\xff\xfe\0")
    (own / "pytorch_model.bin").write_text("stale weights")
    (tmp_path / "out").mkdir()
    reshard(own, f"{tmp_path}/out/", "hf")
    names = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.model"]
    assert sorted(os.listdir(tmp_path / "out")) == names
    assert (tmp_path / "out" / "config.json").read_text() == config
    assert (tmp_path / "out" / "tokenizer.model").read_bytes() == b"\xff\xfe\0"


def test_padding_never_leaks(own, tmp_path):
    name = "embedding.word_embeddings.weight"
    reshard(own, tmp_path / "megatron", "megatron")
    (file,) = (tmp_path / "megatron").glob("*.safetensors")
    edit(file, lambda t: t | {name: t[name].index_fill(0, torch.arange(131, 256), torch.nan)})
    (vllm,) = reshard(tmp_path / "megatron", tmp_path / "vllm", "vllm", "--from", "megatron")
    embedding = vllm["model.embed_tokens.weight"]
    assert len(embedding) == 192 and not embedding[131:].any()


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        (lambda t: {k: v for k, v in t.items() if k != NORM}, ["model.safetensors' lacks", NORM]),
        (lambda t: t | {NORM: torch.ones(33)}, [NORM, "model.safetensors", "[33]", "[32]"]),
        (lambda t: t | {"score.weight": torch.ones(1)}, ["'score.weight'", "would be lost"]),
        (
            lambda t: t | {"lm_head.weight": torch.ones(131, 32)},
            ["set tie_word_embeddings to false"],
        ),
        (
            lambda t: {k: v.half() if "k_proj" in k else v for k, v in t.items()},
            ["k_proj", "one dtype"],
        ),
    ],
    ids=["missing", "shape", "unknown", "not tied", "fused dtypes"],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(own, change, phrases):
    edit(own / "model.safetensors", change)
    assert_refused(own, *phrases)


def test_a_damaged_file_is_refused_by_name(own):
    whole = weights_of(own)
    for damaged in (
        b"",
        whole[:5],
        whole[:100],
        whole[:-1],
        whole + b"\0",
        whole[:9] + b"!" + whole[10:],
    ):
        (own / "model.safetensors").write_bytes(damaged)
        assert_refused(own, f"'{own}/model.safetensors'")
    (own / "model.safetensors").write_bytes(whole)
    (own / "config.json").write_text('{"model_type": "llama",')
    assert_refused(own, "config.json", "not JSON")
    (own / "config.json").unlink()
    assert_refused(own, "config.json", "give its path")
    (own / "model.safetensors").unlink()
    assert_refused(own, "no .safetensors file")


def test_an_index_that_disagrees_with_its_files_is_refused(split):
    path = split / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    first = index["weight_map"]["model.embed_tokens.weight"]
    for file, phrase in (
        (first, "which lacks it"),
        ("gone", "gone"),
        ("../" + first, "within its folder"),
    ):
        path.write_text(json.dumps({"weight_map": index["weight_map"] | {NORM: file}}))
        assert_refused(split, path.name, phrase)
    path.unlink()
    shutil.copy(split / first, split / "copy.safetensors")
    assert_refused(split, "copy.safetensors", first)


def test_shards_that_do_not_belong_together_are_refused(own, tmp_path):
    shards = tmp_path / "shards"
    reshard(own, shards, "vllm:tp=2,pp=1")
    reshard(shards, tmp_path / "same layout", "hf", "--from", "vllm:tp=2")
    assert_refused(
        shards, "written as 'vllm:pp=1,tp=2'", flags=("--from", "vllm:pp=2", "--to", "hf")
    )
    first, second = sorted(shards.glob("*.safetensors"))
    first.rename(shards / "z.safetensors")
    assert_refused(shards, second.name, "is the file of rank 1")
    (shards / "z.safetensors").rename(first)
    edit(second, lambda t: t | {NORM: t[NORM] + 1})
    assert_refused(shards, NORM, "differs from its copy")
    second.unlink()
    assert_refused(shards, "has 1 .safetensors files", "needs 2")


def test_copies_that_differ_are_refused(own, tmp_path):
    name = "output_layer.weight"
    reshard(own, tmp_path / "shards", "megatron:pp=2")
    last = max((tmp_path / "shards").glob("*.safetensors"))
    edit(last, lambda t: t | {"decoder.final_layernorm._extra_state": torch.zeros(0)})
    reshard(tmp_path / "shards", tmp_path / "back", "hf")
    edit(last, lambda t: t | {name: t[name].index_fill(0, torch.tensor(130), 9)})
    assert_refused(tmp_path / "shards", name, "differs from its copy", "word_embeddings")


def test_files_in_another_order_of_ranks_are_refused(saved, tmp_path):
    spec, shards = "megatron:tp=2,ep=2", tmp_path / "shards"
    ranks = reshard(saved("mixtral"), shards, spec)
    for name, phrase in [
        (lambda rank: f"mp_rank_0{rank % 2}_00{rank // 2}", "counts by several numbers"),
        (lambda rank: f"rank{rank % 2 * 2 + rank // 2}", "in rank order"),
    ]:
        for path in shards.glob("*.safetensors"):
            path.unlink()
        for rank, tensors in enumerate(ranks):
            save_file(tensors, shards / f"{name(rank)}.safetensors")
        assert_refused(shards, phrase, flags=("--from", spec, "--to", "hf"))


@pytest.mark.parametrize("nested", [False, True])
def test_transformers_loads_the_output_of_an_untidy_config(saved, tmp_path, nested):
    config = json.loads((saved("qwen3_moe") / "config.json").read_text())
    config |= dict.fromkeys(["attention_bias", "tie_word_embeddings", "decoder_sparse_step"])
    untidy = {"model_type": "llava", "text_config": config} if nested else config
    (tmp_path / "untidy.json").write_text(json.dumps(untidy), "utf-8-sig")
    reshard(saved("qwen3_moe"), tmp_path / "out", "hf", "--config", tmp_path / "untidy.json")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(loaded, tiny_model("qwen3_moe").state_dict(), rtol=0, atol=0)


def test_nothing_that_exists_is_replaced(own, tmp_path):
    (tmp_path / "out").write_text("mine")
    assert_refused(own, "exists already")
    assert "exists already" in run_ferry("reshard", own, own, "--to", "hf").stderr
    (tmp_path / "out").unlink()
    (tmp_path / ".out.partial").mkdir()
    lock = os.open(tmp_path / ".out.partial", os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    assert_refused(own, "another process is writing")
    os.close(lock)


def test_a_failed_write_leaves_nothing(own):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    assert_refused(own, "cannot write", "rank-0000", code=1, preexec_fn=limit)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_output_is_whole_or_absent_after_a_signal(large, own, tmp_path, how):
    # The progress bar blocks on a terminal that is stopped, so the run cannot end too soon.
    master, terminal = pty.openpty()
    termios.tcflow(terminal, termios.TCOOFF)
    command = [FERRY, "reshard", large, tmp_path / "out", "--to", "vllm:tp=2"]
    with subprocess.Popen(command, stderr=terminal) as process:
        eventually(lambda: list(tmp_path.glob(".out.partial/*.safetensors")))
        process.send_signal(how)
        termios.tcflow(terminal, termios.TCOON)
        assert process.wait(PATIENCE) == -how
    os.close(master), os.close(terminal)
    assert not (tmp_path / "out").exists()
    assert (tmp_path / ".out.partial").exists() == (how == signal.SIGKILL)
    reshard(own, tmp_path / "out", "hf")
    assert not list(tmp_path.glob(".*")) and not list(tmp_path.glob("out/rank*"))


def test_a_terminal_gets_a_progress_bar(own, tmp_path):
    master, terminal = pty.openpty()
    command = [FERRY, "reshard", own, tmp_path / "out", "--to", "vllm:tp=2"]
    subprocess.run(command, stderr=terminal, check=True, timeout=PATIENCE)
    shown = b""
    while b"100%" not in shown:
        shown += os.read(master, 4096)
    os.close(master), os.close(terminal)
    assert b"[" + b"#" * 24 + b"] 100% of " in shown


def test_memory_is_bounded_by_a_few_tensors(large, tmp_path):
    # A process that starts from this one would count this one's memory as its peak.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    source = large
    for spec in "vllm:tp=3", "zero3:dp=5", "hf":
        command = [FERRY, "reshard", source, tmp_path / spec, "--to", spec]
        peak = int(run([sys.executable, "-c", measure, *command]).split()[-1]) * 1024
        assert peak < (large / "model.safetensors").stat().st_size / 3
        if source != large:
            shutil.rmtree(source)
        source = tmp_path / spec
    assert weights_of(source) == weights_of(large)
    shutil.rmtree(source)


def test_a_dry_run_counts_each_link(tmp_path):
    config = SIZES | {"model_type": "qwen2", "vocab_size": 128, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = new_model("qwen2", vocab_size=128)
    size = 2 * sum(p.numel() for p in model.parameters())
    norms = 2 * sum(p.numel() for name, p in model.named_parameters() if "norm" in name)
    command = ["plan", "transfer", tmp_path / "config.json", "--from=fsdp2:dp=4", "--to=vllm:tp=2"]

    apart = json.loads(run_ferry(*command, "--ranks_per_node=2", "--json").stdout)
    assert apart["links"] == [{"from": node, "to": 2, "bytes": size // 2} for node in (0, 1)]
    assert apart["peak_memory_bytes"] == apart["written_bytes"] == size + norms
    together = json.loads(run_ferry(*command, "--colocated", "--dtype=float32", "--json").stdout)
    assert (together["links"], together["local_bytes"]) == ([], 2 * size)
    assert together["peak_memory_bytes"] == 4 * size + 2 * norms

    table = run_ferry(*command).stdout
    assert "4 ranks on node 0" in table and table.split()[-4:] == [
        "0",
        "1",
        f"{size / 1024:.4g}",
        "KiB",
    ]
    refused = run_ferry(*command[:-1], "--to=vllm:tp=3")
    assert refused.returncode == 2 and "tp can be 1, 2, 4 or 8" in refused.stderr
