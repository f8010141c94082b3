"""Real servers generate transformers' tokens after each update."""

import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tensorferry as ferry
from architectures import new_model, new_tokenizer, randomize
from operator_tools import command
from servers import BACKEND, Server, from_ferry, until
from tensorferry.torch import Publisher
from tensorferry.vllm import Engines
from weight_harness import quantized

OLDEST = Path(sys.prefix).with_name("engines-oldest")


def config_only(whole, folder):
    whole.config.architectures = [type(whole).__name__]
    whole.config.save_pretrained(folder)
    return folder


def serve_versions(server, publisher, whole, model, tolerance=2e-3):
    """The server has version 0. Returns what the last update says."""
    engines = Engines([server.url], model)
    server.wait().assert_serves(whole, tolerance=tolerance)
    for version in 1, 2:
        randomize(whole, version)
        publisher.publish(version).wait()
        served = engines.update().served[server.url]
        assert served.version == version
        server.assert_serves(whole, tolerance=tolerance)
    return served


@pytest.mark.parametrize(
    "architecture, flags",
    [
        ("qwen3_moe", ["-tp=2"]),
        ("qwen3_5", ["--language-model-only", "--dtype=bfloat16"]),  # Its CPU kernel's only dtype.
        ("qwen3_vl", ["--language-model-only"]),
        # With its CPU kernels, vLLM differs from transformers even on a checkpoint of this model.
        ("deepseek_v3", ["-cc", '{"custom_ops": ["none"]}']),
        ("gemma3", []),
        ("gpt_oss", []),
        ("gpt2", []),
    ],
)
def test_a_server_starts_with_no_checkpoint_and_is_updated(
    fleet, trainer, model, architecture, flags, tmp_path
):
    whole = new_model(architecture)
    publisher = Publisher(whole, model, client=trainer)
    flags = [*from_ferry(model, ignore=["model.visual.*"]), *flags]
    with Server(config_only(whole, tmp_path), fleet[2].address, *flags) as server:
        publisher.publish(0).wait()
        tolerance = 0.15 if "--dtype=bfloat16" in flags else 2e-3
        serve_versions(server, publisher, whole, model, tolerance)


def test_pipeline_stages_that_began_from_a_checkpoint_take_only_their_layers(
    fleet, trainer, model, tmp_path
):
    whole = new_model("qwen3")
    whole.save_pretrained(tmp_path)
    with Server(tmp_path, fleet[2].address, *BACKEND, "-pp=2") as server:
        served = serve_versions(server, Publisher(whole, model, client=trainer), whole, model)
        layout = Engines([server.url], model).layout()
    assert served.received_bytes < 1.05 * trainer.versions(model)[-1].nbytes
    for stage in range(2):
        assert not any(f"layers.{1 - stage}." in piece.tensor for piece in layout.pieces(stage))


def as_block_fp8(whole):
    """Returns its checkpoint, and leaves the model with the values that those codes stand for."""
    state = dict(whole.state_dict())
    for name, weight in list(state.items()):
        if name.endswith("_proj.weight"):
            state |= quantized(name, weight)
            scales = state[name + "_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
            weight.copy_(state[name].float() * scales)
    return {name: value.contiguous() for name, value in state.items()}


WIDE = {"hidden_size": 256, "head_dim": 128, "intermediate_size": 512}


def test_a_block_fp8_checkpoint_is_sharded_with_its_scales(fleet, trainer, model, tmp_path):
    whole = new_model("qwen3", **WIDE)
    settings = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128] * 2,
    }
    config = json.loads((config_only(whole, tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    with Server(
        tmp_path, fleet[2].address, *from_ferry(model), "-tp=2", dtype="bfloat16"
    ) as server:
        for version in range(3):
            randomize(whole, version)
            trainer.publish(model, as_block_fp8(whole), version).wait()
            Engines([server.wait().url], model).update()
            server.assert_serves(whole, tolerance=0.15)
        assert "whole, since" not in server.log


def test_online_quantization_is_applied_to_each_update(fleet, trainer, model, tmp_path):
    whole = new_model("qwen3", **WIDE)
    publisher = Publisher(whole, model, client=trainer)
    flags = [*from_ferry(model), "--quantization=fp8_per_block"]
    with Server(config_only(whole, tmp_path), fleet[2].address, *flags, dtype="bfloat16") as server:
        for version in range(3):
            randomize(whole, version)
            whole.bfloat16().float()
            publisher.publish(version).wait()
            Engines([server.wait().url], model).update()
            as_block_fp8(whole)
            server.assert_serves(whole, tolerance=0.15)


def test_an_adapter_travels_alone_and_its_base_can_change_too(fleet, trainer, model, tmp_path):
    import peft

    base = new_model("llama")
    base.save_pretrained(tmp_path)
    config = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules="all-linear", init_lora_weights=False
    )
    whole = peft.get_peft_model(new_model("llama"), config)
    publisher = Publisher(whole, model, client=trainer)
    flags = [*BACKEND, "--enable-lora", "--lora-dtype=bfloat16", "-tp=2"]
    with Server(
        tmp_path, fleet[2].address, *flags, dtype="bfloat16", VLLM_ALLOW_RUNTIME_LORA_UPDATING="1"
    ) as server:
        for version in range(2):
            torch.manual_seed(version)
            for parameter in whole.parameters():
                if parameter.requires_grad:
                    parameter.data.normal_(0, 0.1)
            publisher.publish(version).wait()
            served = Engines([server.wait().url], model).update().served[server.url]
            assert served.received_bytes < 2.1 * 4 * whole.get_nb_trainable_parameters()[0]
            server.assert_serves(whole, model, tolerance=0.15)
            assert server.get("/weight_info") == {"weight_version": str(version)}
        server.assert_serves(base, tolerance=0.15)
        engines = Engines([server.url], model)
        server.post("/v1/unload_lora_adapter", lora_name=model)
        engines.update()
        server.assert_serves(whole, model, tolerance=0.15)

        for module in "embed_tokens", "lm_head":
            other = peft.get_peft_model(
                new_model("llama"), peft.LoraConfig(target_modules=[module])
            )
            Publisher(other, module + model, client=trainer).publish(0).wait()
            with pytest.raises(ferry.InvalidArgument, match=f"would ignore .*{module}"):
                Engines([server.url], module + model).update()

        Publisher(whole, model, client=trainer, merge=True).publish(7).wait()
        engines.update()
        server.assert_serves(whole, tolerance=0.15)
        assert [one["id"] for one in server.get("/v1/models")["data"]] == ["served"]
        with pytest.raises(ferry.InvalidArgument, match="have one merged"):
            engines.update(1)

        server.post("/collective_rpc", method="reload_weights")
        server.post("/reset_prefix_cache")
        server.assert_serves(base, tolerance=0.15)
        engines.update()
        server.assert_serves(whole, tolerance=0.15)


def test_the_oldest_release_starts_and_is_updated(fleet, trainer, model, tmp_path):
    whole = new_model("llama")
    publisher = Publisher(whole, model, client=trainer)
    flags = [*from_ferry(model), "-tp=2"]
    with Server(config_only(whole, tmp_path), fleet[2].address, *flags, venv=OLDEST) as server:
        publisher.publish(0).wait()
        serve_versions(server, publisher, whole, model)
        loaded = [
            int(size) for size in re.findall(r"Loaded version 2 .*?: (\d+) bytes", server.log)
        ]
        assert loaded and max(loaded) < 0.55 * trainer.versions(model)[-1].nbytes
        trainer.publish(model, {"model.norm.weight": torch.ones(128)}, 3).wait()
        with pytest.raises(ferry.InvalidArgument, match="has nothing for all or part of"):
            Engines([server.url], model).update()
        server.assert_serves(whole)


def test_workers_are_readers_and_follow_a_rollback_or_a_tag(fleet, trainer, model, tmp_path):
    whole = new_model("llama")
    publisher = Publisher(whole, model, client=trainer)
    first = publisher.publish(0).wait()
    trainer.tag(model, "reference")
    flags = [*from_ferry(model, tag="reference"), "-tp=2"]
    for version in 1, 2, 3:
        randomize(whole, version)
        publisher.publish(version).wait()
    with Server(config_only(whole, tmp_path), fleet[2].address, *flags) as server:
        engines = Engines([server.url], model)
        server.wait().assert_serves(new_model("llama"))
        assert [one.lag for one in trainer.wait_for_readers(model, first.serial, 2)] == [3, 3]
        trainer.wait_for_readers(model, engines.update().served[server.url].serial, 2)
        server.assert_serves(whole)
        assert engines.update(tag="reference").served[server.url].version == 0
        server.assert_serves(new_model("llama"))
        until(lambda: [one.version for one in trainer.readers(model)] == [0, 0])
        stop = threading.Event()
        with ThreadPoolExecutor() as threads:
            threads.submit(engines.follow, stop, trainer)
            try:
                trainer.wait_for_readers(model, trainer.versions(model)[-1].serial, timeout=120)
                trainer.wait_for_readers(model, trainer.rollback(model, 2).serial, timeout=120)
            finally:
                stop.set()
        server.assert_serves(new_model("llama", seed=2))
    until(lambda: not trainer.readers(model))


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gemma3"])
def test_vllm_serves_an_export_with_its_dtype_and_its_chat_template(
    fleet, trainer, model, architecture, tmp_path
):
    whole = new_model(architecture)
    Publisher(whole, model, "bfloat16", client=trainer, tokenizer=new_tokenizer()).publish(1).wait()
    command(fleet[2], "export", model, tmp_path / "out")
    with Server(tmp_path / "out", fleet[2].address, dtype="auto") as server:
        server.wait().assert_serves(whole, tolerance=0.15)
        assert "dtype=torch.bfloat16" in server.log
        chat = server.post(
            "/tokenize", model="served", messages=[{"role": "user", "content": "w7"}]
        )
        assert chat["tokens"] == [1, 7, 3]
