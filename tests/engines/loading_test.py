"""At tp=2, each worker's parameters are bit for bit what vLLM loads from a checkpoint."""

import pytest
import torch
import torch.distributed as dist

import tensorferry as ferry
from architectures import ARCHITECTURES, new_model
from harness import same_bits
from tensorferry.torch import Publisher
from workers import Workers

# A worker on the CPU dies as it generates so, which leaves only its weights to check.
EP = {"enable_expert_parallel": True}


@pytest.fixture(scope="module")
def pair():
    with Workers(2) as workers:
        yield workers


def configure(folder, **options):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # It would import vLLM once more.
    return EngineArgs(
        str(folder),
        tensor_parallel_size=2,
        dtype="bfloat16",
        enforce_eager=True,
        max_model_len=256,
        skip_tokenizer_init=True,
        **options,
    ).create_engine_config()


def make_groups(config):
    """Anew for each model, since only one with experts gets a group for those."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    distributed.destroy_model_parallel()
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(2, dist.get_rank(), "", dist.get_rank(), "gloo")
        distributed.initialize_model_parallel(2)


def load(config):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


def assert_equal(model, expected):
    ours, theirs = dict(model.named_parameters()), dict(expected.named_parameters())
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not same_bits(ours[name].data, theirs[name].data)] == []


def start_and_update(name, folders, options):
    """Returns what the worker has fetched: the pieces, and the untraced tensors."""
    from vllm.config import WeightTransferConfig, set_current_vllm_config
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    extra = {"model": name, "version": 0}
    config = configure(folders[0], load_format="ferry", model_loader_extra_config=extra, **options)
    make_groups(config)
    model = load(config)
    assert_equal(model, load(configure(folders[0], **options)))
    backend = WeightTransferConfig(backend="ferry")
    engine = WeightTransferEngineFactory.create_engine(backend, config, torch.device("cpu"), model)
    with set_current_vllm_config(config):
        engine.start_weight_update()
        engine.update_weights({"version": 1})
        engine.finish_weight_update()
    assert_equal(model, load(configure(folders[1], **options)))
    traced = model._ferry_receiver._stager._plan[1].trace
    engine.shutdown()
    count = sum(torch.Size(shape).numel() for shape in traced.layout.buffers(0).values())
    assert count <= 1.01 * sum(parameter.numel() for parameter in model.parameters())
    return traced.layout.pieces(0), traced.untraced


@pytest.mark.parametrize(
    "architecture, options",
    [*((name, {}) for name in ARCHITECTURES), *((name, EP) for name in ("qwen3_moe", "gpt_oss"))],
)
def test_a_start_and_an_update_load_what_a_checkpoint_does(
    pair, fleet, trainer, model, architecture, options, tmp_path
):
    folders = [tmp_path / "0", tmp_path / "1"]
    for version, folder in enumerate(folders):
        whole = new_model(architecture, version).bfloat16()
        whole.save_pretrained(folder)
        Publisher(whole, model, client=trainer).publish(version).wait()
    results = pair.run([fleet[2].address] * 2, start_and_update, model, folders, options)
    for rank, (pieces, untraced) in enumerate(results):
        assert len(untraced) <= 2
        if architecture in ("llama", "qwen3"):
            preset = ferry.layout(whole.config, "vllm:tp=2").pieces(rank)
            assert {(p.tensor, p.offset, p.shape, p.position) for p in pieces} == {
                (p.tensor, p.offset, p.shape, p.position) for p in preset
            }
