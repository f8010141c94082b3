"""A version carries its small files, and its export loads as the trainer's model does."""

import json
import os
import pty
import subprocess

import numpy as np
import peft
import pytest
import torch
import transformers

import tensorferry as ferry
from architectures import ARCHITECTURES, new_model, new_tokenizer
from checkpoints import config_in, ferry_on
from harness import MIB, PATIENCE
from operator_tools import COMMAND
from tensorferry.torch import Publisher

TOKENS = torch.tensor([[3, 14, 15, 92, 65]])
CHAT = [{"role": "user", "content": "w7 w8"}]


def assert_loads_as(folder, whole, dtype):
    loaded, report = type(whole).from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not any(report.values()), report
    assert loaded.dtype == dtype and config_in(folder)["architectures"] == [type(whole).__name__]
    actual = loaded.state_dict()
    for name, value in whole.state_dict().items():
        assert torch.equal(actual[name], value.to(actual[name].dtype)), name
    return loaded


def assert_has_tokenizer(folder, tokenizer):
    loaded = type(tokenizer).from_pretrained(folder)
    assert loaded.chat_template == tokenizer.chat_template
    assert loaded.apply_chat_template(CHAT) == tokenizer.apply_chat_template(CHAT)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_any_family_loads_with_its_dtype_and_its_files(
    cluster, reader, model, architecture, tmp_path
):
    whole, tokenizer = new_model(architecture), new_tokenizer()
    whole.generation_config.update(do_sample=True, temperature=0.25)
    Publisher(whole, model, "bfloat16", client=reader, tokenizer=tokenizer).publish(1).wait()
    ferry_on(cluster, "export", model, tmp_path / "out")
    loaded = assert_loads_as(tmp_path / "out", whole, torch.bfloat16)
    assert loaded.generation_config.temperature == 0.25
    assert_has_tokenizer(tmp_path / "out", tokenizer)
    assert reader.readers(model) == []


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
@pytest.mark.parametrize("way", ["Publisher", "ferry publish"])
def test_the_files_of_the_models_folder_come_along(
    cluster, trainer, model, architecture, way, tmp_path
):
    whole, tokenizer = new_model(architecture), new_tokenizer()
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tools": "{{ tools }}"}
    for part in whole, tokenizer:
        part.save_pretrained(tmp_path / "in")
    if way == "Publisher":
        loaded = type(whole).from_pretrained(tmp_path / "in")
        Publisher(loaded, model, "float16", client=trainer).publish(1).wait()
    else:
        raw = ["--raw"] if architecture == "gemma3" else []
        ferry_on(cluster, "publish", model, tmp_path / "in", "--dtype=float16", *raw)
    ferry_on(cluster, "export", model, tmp_path / "out")
    assert_loads_as(tmp_path / "out", whole, torch.float16)
    assert_has_tokenizer(tmp_path / "out", tokenizer)


def test_the_config_has_the_dtype_of_the_weights_and_not_the_trainers(
    cluster, trainer, model, tmp_path
):
    whole = new_model("qwen3")
    config = json.loads(whole.config.to_json_string()) | {
        "torch_dtype": "float32",
        "dtype": "float32",
    }
    trainer.publish(
        model, whole.state_dict(), 1, dtype="bfloat16", metadata={"config": config}
    ).wait()
    ferry_on(cluster, "export", model, tmp_path / "out")
    assert [config_in(tmp_path / "out")[key] for key in ("dtype", "torch_dtype")] == [
        "bfloat16"
    ] * 2


def test_an_adapter_is_exported_as_peft_saves_one(cluster, trainer, model, tmp_path):
    tuned = peft.get_peft_model(new_model("llama"), peft.LoraConfig(target_modules=["q_proj"]))
    with torch.no_grad():
        for name, value in tuned.named_parameters():
            if "lora_" in name:
                value.normal_()
    Publisher(tuned, model, client=trainer).publish(1).wait()
    ferry_on(cluster, "export", model, tmp_path / "out")
    loaded = peft.PeftModel.from_pretrained(new_model("llama"), tmp_path / "out")
    assert torch.equal(loaded(TOKENS).logits, tuned.eval()(TOKENS).logits)


def test_files_are_no_part_of_the_model(client, reader, model):
    files = {"a.json": "é", "empty": b"", "sub/b.bin": bytes(range(256)) * 40_000}
    state = {"w": np.ones((2, 2), np.float32)}
    version = client.publish(model, state, 1, dtype="float16", files=files).wait()
    assert (version.tensor_count, version.nbytes) == (1, 8)
    described = reader.describe(model)
    assert list(described) == ["w"] and described.files == {
        "a.json": 2,
        "empty": 0,
        "sub/b.bin": 10_240_000,
    }
    got = reader.fetch(model)
    assert list(got.tensors) == ["w"] and got.bytes_received < MIB
    layout = ferry.Layout.build(described, [({"w": (2, 2)}, [ferry.Piece("w", (0, 0), (2, 2))])])
    assert list(reader.fetch(model, layout=layout).tensors) == ["w"]
    assert reader.fetch_files(model) == files | {"a.json": "é".encode()}
    client.publish(model, state, 2, files={"a.json": "ü"}).wait()
    assert client.fetch_files(model) == {"a.json": "ü".encode()}
    client.publish(model, state, 3).wait()
    assert client.fetch_files(model) == {}


@pytest.mark.parametrize(
    "files, phrase",
    [
        ({"../x": ""}, "no path within"),
        ({"/etc/x": ""}, "no path within"),
        ({"a\0": ""}, "no path within"),
        ({"": ""}, "no path within"),
        ({"model.safetensors": ""}, "taken for the weights"),
        ({"a": "", "a.b": "", "a/b": ""}, "both a file and a folder"),
        ({"a": 3}, r"files\['a'\] is 3"),
        (["a"], "give a dict"),
        ({str(n): "" for n in range(1025)}, "1025 files"),
    ],
)
def test_bad_files_are_refused(trainer, model, files, phrase):
    with pytest.raises(ferry.InvalidArgument, match=phrase):
        trainer.publish(model, {"w": np.ones(2)}, 1, files=files)
    assert trainer.versions(model) == []


def test_a_terminal_is_shown_the_progress(cluster, trainer, model, tmp_path):
    trainer.publish(model, {"w": np.ones(20 * MIB, np.uint8)}, 1).wait()
    ours, theirs = pty.openpty()
    words = [COMMAND, "--address", cluster.addresses[1], "export", model, tmp_path / "out"]
    subprocess.run(words, stderr=theirs, check=True, timeout=PATIENCE)
    shown = os.read(ours, 65536).decode()
    assert "  0% of 20 MiB" in shown and "100% of 20 MiB" in shown


def test_the_configs_are_those_of_the_model_as_it_is_now(cluster, trainer, model, tmp_path):
    base, tokenizer = new_model("llama"), new_tokenizer()
    base.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    reward = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    publisher = Publisher(reward, model, client=trainer, tokenizer=tmp_path / "tokenizer")
    for step in 1, 2:
        reward.config.eos_token_id = step
        config = publisher.publish(step).wait().metadata["config"]
        assert config["eos_token_id"] == step
        assert config["architectures"] == ["LlamaForSequenceClassification"]
    assert "tokenizer.json" in trainer.fetch_files(model)
    with pytest.raises(ferry.InvalidArgument, match="a folder that has one"):
        Publisher(reward, model, client=trainer, tokenizer=tmp_path / "base")
