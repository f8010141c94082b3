"""TRL, verl, DeepSpeed and megatron-core themselves. Ray is imported by verl, and never started."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import tensorferry as ferry
from architectures import new_model, randomize
from tensorferry.torch import Publisher
from weight_harness import as_torch, assert_same
from workers import Workers


@pytest.fixture(scope="module")
def pair():
    with Workers(2) as workers:
        yield workers


def test_the_grpo_example():
    example = Path(__file__).parents[2] / "examples/grpo.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "the engine came back with no checkpoint" in done.stdout


def test_verl_sends_and_receives_through_its_registry(fleet, model, monkeypatch):
    from verl.checkpoint_engine import CheckpointEngineRegistry
    from verl.utils.import_utils import import_external_libs
    from verl.workers.config import CheckpointEngineConfig
    from verl.workers.rollout.utils import ensure_async_iterator

    config = CheckpointEngineConfig(
        backend="ferry",
        custom_backend_module="tensorferry.verl",
        engine_kwargs={"ferry": {"model": model}},
    )
    import_external_libs(config.custom_backend_module)
    settings = {"bucket_size": 1 << 20, **config.engine_kwargs[config.backend]}
    actors = [CheckpointEngineRegistry.new("ferry", is_master=r == 0, **settings) for r in range(3)]
    rollouts = [CheckpointEngineRegistry.new("ferry", **settings) for _ in range(2)]

    async def receive(engine, step):
        return {n: t async for n, t in ensure_async_iterator(engine.receive_weights(step))}

    async def sync(state, step):
        """In the order of CheckpointEngineManager.update_weights."""
        metadata = []
        for engine in actors + rollouts:
            monkeypatch.setenv("FERRY_ADDRESS", fleet[1 + (engine in rollouts)].address)
            metadata.append(engine.prepare())
        topology = CheckpointEngineRegistry.get("ferry").build_topology(3, 2, metadata)
        for engines, arguments in zip((actors, rollouts), topology, strict=True):
            for rank, engine in enumerate(engines):
                engine.init_process_group(**{key: own[rank] for key, own in arguments.items()})
        received = await asyncio.gather(
            *(receive(engine, step) for engine in rollouts),
            *(engine.send_weights(iter(state.items()), global_steps=step) for engine in actors),
        )
        for engine in actors + rollouts:
            engine.finalize()
        return received[:2]

    whole = new_model("qwen3")
    for seed, step in enumerate([None, None, 5, 5]):
        randomize(whole, seed)
        for got in asyncio.run(sync(whole.state_dict(), step)):
            assert_same(got, whole.state_dict())
    assert not sys.modules["ray"].is_initialized()


def train_with_zero3(name, architecture):
    """Publishes after a real step. Returns the gathered model's files, and this rank's shards."""
    os.environ |= {"LOCAL_RANK": "0", "RANK": str(dist.get_rank()), "WORLD_SIZE": "2"}
    import deepspeed

    model = new_model(architecture).train()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    config |= {"zero_allow_untested_optimizer": True}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    with Publisher(engine, name) as publisher:
        for step in range(2):
            tokens = torch.arange(3, 11)[None] + dist.get_rank()
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()
            publisher.publish(step).wait()
    shards = {key: parameter.ds_tensor.clone() for key, parameter in model.named_parameters()}
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {key: value.clone() for key, value in model.state_dict().items()}, shards


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_deepspeeds_shards_are_published_and_are_the_presets(
    pair, fleet, trainer, model, architecture, tmp_path
):
    results = pair.run([fleet[1].address] * 2, train_with_zero3, model, architecture)
    whole = new_model(architecture)
    assert not torch.equal(whole.lm_head.weight, results[0][0]["lm_head.weight"])
    whole.load_state_dict(results[0][0])
    whole.save_pretrained(tmp_path)
    assert_same(as_torch(trainer.fetch(model)), load_file(tmp_path / "model.safetensors"))
    layout = ferry.layout(whole.config, "zero3:dp=2")
    for rank, (_, shards) in enumerate(results):
        assert_same(as_torch(trainer.fetch(model, layout=layout, rank=rank)), shards)


def run_megatron(name, config, tokens):
    """Returns this rank's part of the logits."""
    import contextlib
    from unittest import mock

    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(2)
    settings = TransformerConfig(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        kv_channels=config.head_dim,
        layernorm_epsilon=config.rms_norm_eps,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        qk_layernorm=True,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
    )
    tracker = mock.Mock(fork=contextlib.nullcontext)
    with (  # Megatron takes a GPU for granted.
        mock.patch.object(torch.cuda, "current_device", lambda: "cpu"),
        mock.patch.object(tensor_parallel, "get_cuda_rng_tracker", lambda: tracker),
    ):
        spec = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=True)
        rope = {
            "position_embedding_type": "rope",
            "rotary_base": config.rope_parameters["rope_theta"],
        }
        model = GPTModel(settings, spec, 512, 256, **rope).eval()
        # The preset has Transformer Engine's names, in which a norm is part of the next layer.
        into = {
            key.replace(
                "input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"
            ).replace("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"): value
            for key, value in model.state_dict().items()
        }
        with ferry.connect() as client:
            layout = ferry.layout(config, "megatron:tp=2")
            client.fetch(name, into=into, layout=layout, rank=dist.get_rank())
        future = torch.ones(1, 1, *[tokens.shape[1]] * 2, dtype=torch.bool).triu(1)
        with torch.no_grad():
            return model(tokens, torch.arange(tokens.shape[1])[None], future)


def test_megatron_core_gives_transformers_logits_from_the_presets_shards(
    pair, fleet, trainer, model
):
    whole, tokens = new_model("qwen3"), torch.arange(3, 19)[None]
    Publisher(whole, model, client=trainer).publish(1).wait()
    parts = pair.run([fleet[2].address] * 2, run_megatron, model, whole.config, tokens)
    with torch.no_grad():
        torch.testing.assert_close(
            torch.cat(parts, -1)[..., :500], whole(tokens).logits, atol=1e-4, rtol=0
        )
