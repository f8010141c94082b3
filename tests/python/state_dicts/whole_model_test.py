"""Nothing is dropped or rounded in silence: whole models, casts, and versions with no weights."""

import json

import pytest
import torch
from safetensors.torch import load_file

import tensorferry as ferry
from daemons import Fleet
from harness import eventually
from models import EXPERT_FAMILIES, reshard, run_ferry, tiny_model
from weight_harness import as_torch, assert_same, publish

BF16 = torch.bfloat16


def blank(layout, rank):
    return {name: torch.zeros(shape) for name, shape in layout.buffers(rank).items()}


@pytest.mark.parametrize("with_into", [False, True])
def test_a_layout_accounts_for_every_published_tensor(trainer, reader, model, with_into):
    whole = tiny_model("llama")
    layout = ferry.layout(whole.config, "vllm", tp=2, pp=2)

    def fetch(rank, **options):
        into = blank(layout, rank) if with_into else None
        got = reader.fetch(model, into=into, layout=layout, rank=rank, **options)
        return into or as_torch(got)

    no_weights = {"unused": torch.empty(0), "model.rotary_emb.inv_freq": torch.ones(2)}
    publish([trainer] * 2, model, whole.state_dict() | no_weights, 1)
    expected = [fetch(rank) for rank in range(4)]  # The tied head, and other stages, are no loss.
    extra = {"score.weight": torch.ones(1, 32), "q.lora_A.weight": torch.ones(2, 32)}
    publish([trainer] * 2, model, whole.state_dict() | extra, 2)
    for rank in range(4):
        with pytest.raises(ferry.InvalidArgument, match="'score.weight' and 'q.lora_A.weight'"):
            fetch(rank)
        with pytest.raises(ferry.InvalidArgument, match="no place for 'score.weight', which"):
            fetch(rank, ignore=["*.lora_*", "score"])
        assert_same(fetch(rank, ignore=["*.lora_*", "score.*"]), expected[rank])
    name = "model.norm.weight"
    assert torch.equal(fetch(3, names=[name])[name], whole.state_dict()[name])
    assert reader.fetch(model, ignore=["model.*", "lm_*"]).tensors.keys() == extra.keys()
    with pytest.raises(ferry.InvalidArgument, match="leaves out every tensor"):
        reader.fetch(model, ignore=["*"])


def test_a_head_that_is_not_tied_is_no_twin(trainer, model):
    whole = tiny_model("llama")
    publish([trainer], model, whole.state_dict() | {"lm_head.weight": torch.ones(131, 32)}, 1)
    with pytest.raises(ferry.InvalidArgument, match="no place for 'lm_head.weight'"):
        trainer.fetch(model, layout=ferry.layout(whole.config, "hf"))


def test_into_has_all_of_a_ranks_buffers_unless_it_says_so(trainer, model):
    whole = tiny_model("qwen2")
    publish([trainer], model, whole.state_dict(), 1)
    layout = ferry.layout(whole.config, "vllm", tp=2)
    into = blank(layout, 1)
    del into["model.layers.2.self_attn.qkv_proj.bias"]
    with pytest.raises(ferry.InvalidArgument, match="into lacks 'model.layers.2.self_attn.qkv_"):
        trainer.fetch(model, into=into, layout=layout, rank=1)
    assert not any(tensor.any() for tensor in into.values())
    for options in {"names": list(into)}, {"ignore": ["*.qkv_proj.bias"]}, {"ignore": ["*.bias"]}:
        fresh = {name: torch.zeros_like(tensor) for name, tensor in into.items()}
        trainer.fetch(model, into=fresh, layout=layout, rank=1, **options)
        assert all(tensor.any() for tensor in fresh.values())


@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_experts_are_fetched_stacked_or_apart_however_they_were_published(
    trainer, reader, model, saved, tmp_path, family
):
    whole, apart = tiny_model(family), load_file(saved(family) / "model.safetensors")
    publish([trainer] * 2, model, apart, 1, axis=1)
    for index, spec in enumerate(["hf", "vllm:tp=2", "vllm:tp=2,ep=4", "zero3:dp=5", "fsdp2:dp=4"]):
        layout = ferry.layout(whole.config, spec)
        for rank, expected in enumerate(reshard(saved(family), tmp_path / str(index), spec)):
            assert_same(as_torch(reader.fetch(model, layout=layout, rank=rank)), expected)
    into = {name: torch.zeros_like(tensor) for name, tensor in whole.state_dict().items()}
    assert_same(reader.fetch(model, into=into).tensors, whole.state_dict())

    publish([trainer] * 2, model, whole.state_dict(), 2)
    into = {name: torch.zeros_like(tensor) for name, tensor in apart.items()}
    assert_same(reader.fetch(model, into=into).tensors, apart)

    layout, last = ferry.layout(whole.config, "vllm"), max(n for n in apart if "experts.5." in n)
    publish([trainer], model, apart | {last.replace("experts.5", "experts.6"): torch.ones(1)}, 3)
    with pytest.raises(ferry.InvalidArgument, match=r"no place for '.*experts\.6"):
        reader.fetch(model, layout=layout)
    publish([trainer], model, {name: value for name, value in apart.items() if name != last}, 4)
    with pytest.raises(ferry.NotFound, match=r"no tensor '.*experts\.5"):
        reader.fetch(model, layout=layout)


def test_transposed_stacks_are_not_taken_for_experts(trainer, model):
    stacks = {"gate_up_proj": torch.randn(2, 8, 8), "down_proj": torch.randn(2, 4, 8)}
    publish([trainer], model, {f"mlp.experts.{name}": v for name, v in stacks.items()}, 1)
    with pytest.raises(ferry.NotFound, match="nearest is 'mlp.experts.gate_up_proj'"):
        trainer.fetch(model, into={"mlp.experts.0.gate_proj.weight": torch.zeros(4, 8)})


@pytest.mark.parametrize(
    "dtype, cast",
    [
        (BF16, ["up.weight", "head.weight"]),
        ({"head.*": None, "*": BF16}, ["up.weight"]),
        ({"*": BF16, "h*d.weight": "float32", "up.*": BF16}, ["up.weight", "up.bias"]),
        ({"**": BF16}, ["up.weight", "up.bias", "head.weight", "gate.bias", "t"]),
    ],
)
def test_a_cast_spares_vectors_and_scales_unless_they_are_named(trainer, model, dtype, cast):
    shapes = {"up.weight": (4, 3), "up.bias": (4,), "head.weight": (2, 3), "gate.bias": (64,)}
    state = {name: torch.randn(shape) for name, shape in (shapes | {"t": ()}).items()}
    state |= {"q.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "q.scale": torch.rand(1, 1)}
    state |= {"k.weight": torch.ones(2, 2, dtype=torch.int8), "k.weight_scale": torch.rand(2, 1)}
    expected = state | {name: state[name].to(BF16) for name in cast}
    publish([trainer], model, state, 1)
    assert_same(as_torch(trainer.fetch(model, dtype=dtype)), expected)
    publish([trainer] * 2, model, state, 2, dtype=dtype)
    assert_same(as_torch(trainer.fetch(model)), expected)


def test_a_cast_goes_by_the_global_shape_and_may_untie(trainer, model):
    whole = tiny_model("llama")
    state = {name: value.detach() for name, value in whole.named_parameters()}
    expected = {name: v.to(BF16) if v.dim() > 1 else v for name, v in state.items()}
    publish([trainer], model, state, 1, keep=9)
    for version, spec in enumerate(["zero3:dp=3", "megatron:tp=2"], 2):
        layout = ferry.layout(whole.config, spec)
        for rank in range(layout.size):
            own = as_torch(trainer.fetch(model, 1, layout=layout, rank=rank))
            cast = as_torch(trainer.fetch(model, 1, layout=layout, rank=rank, dtype=BF16))
            for piece in layout.pieces(rank):
                assert cast[piece.buffer].dtype == expected[piece.tensor].dtype
            task = trainer.publish(
                model, own, version, rank, layout.size, layout, BF16, keep=9, run="r"
            )
        task.wait()
        assert_same(as_torch(trainer.fetch(model)), expected)

    tied = torch.randn(3, 3)
    publish([trainer], model, {"a": tied, "b": tied}, 9, dtype={"a": BF16}, run="r")
    assert_same(as_torch(trainer.fetch(model)), {"a": tied.to(BF16), "b": tied})


def placeholders(family, whole_below):
    """As ZeRO-3 leaves a model. It keeps the parameters below a threshold whole."""
    state = tiny_model(family).state_dict()
    return {name: v if v.numel() < whole_below else torch.empty(0) for name, v in state.items()}


@pytest.mark.parametrize("family, whole_below", [("llama", 0), ("qwen2", 200), ("gpt2", 4100)])
def test_placeholders_are_neither_published_nor_filled(trainer, model, family, whole_below):
    publish([trainer], model, tiny_model(family).state_dict(), 1)
    state, zero3 = (
        placeholders(family, whole_below),
        ferry.layout(tiny_model(family).config, "zero3"),
    )
    for options in {}, {"size": 2, "run": "r"}, {"layout": zero3}:
        with pytest.raises(ferry.InvalidArgument, match="placeholders.*ds_tensor"):
            trainer.publish(model, state, 2, **options)
    with pytest.raises(ferry.InvalidArgument, match="placeholders"):
        trainer.fetch(model, into=state)
    assert [info.version for info in trainer.versions(model)] == [1]


@pytest.mark.parametrize("nothing", [{}, {"e": torch.empty(0, 3)}, {"a._extra_state": None}])
def test_nothing_is_neither_published_nor_filled(trainer, model, nothing):
    publish([trainer], model, {"w": torch.ones(2), "e": torch.empty(0, 3)}, 1)
    with pytest.raises(ferry.InvalidArgument, match="is empty"):
        trainer.publish(model, nothing, 2)
    with pytest.raises(ferry.InvalidArgument, match="is empty"):
        trainer.fetch(model, into=nothing)


def test_a_rank_may_have_nothing_and_a_model_an_empty_buffer(trainer, model):
    state = {"a.weight": torch.ones(1), "dummy": torch.empty(0)}
    none = {"a.weight": ferry.Shard(torch.empty(0), (1,), (1,))}
    for rank, own in enumerate([state, none, {}]):
        task = trainer.publish(model, own, 1, rank, 3, run="r")
    task.wait()
    assert_same(as_torch(trainer.fetch(model)), state)
    assert trainer.fetch(model, into=none).run == "r"


def test_a_layouts_own_quantization_config_is_honoured_or_refused(trainer, model):
    whole, spared = tiny_model("qwen2"), "model.layers.0.mlp.down_proj"
    publish([trainer], model, whole.state_dict(), 1)

    def fetch(**settings):
        settings = {"quant_method": "fp8", "weight_block_size": [128, 128]} | settings
        layout = ferry.layout(whole.config.to_dict() | {"quantization_config": settings}, "vllm")
        return trainer.fetch(model, layout=layout, quantize="fp8_block").tensors

    assert fetch()[f"{spared}.weight"].dtype == "float8_e4m3fn"
    got = fetch(modules_to_not_convert=[spared])
    assert got[f"{spared}.weight"].dtype == "float32"
    assert got["model.layers.1.mlp.down_proj.weight"].dtype == "float8_e4m3fn"
    for key, value in ("weight_block_size", [64, 64]), ("activation_scheme", "static"):
        with pytest.raises(ferry.InvalidArgument, match=key):
            fetch(**{key: value})


def test_an_export_claims_no_quantization_that_its_weights_lack(cluster, trainer, model, folder):
    config = {"model_type": "mamba", "quantization_config": {"quant_method": "awq"}}
    state = {"w": torch.ones(2, 2), "position_ids": torch.arange(4)[None]}
    state["codes"] = torch.ones(2, 2, dtype=torch.int32)
    publish([trainer], model, state, 1, metadata={"config": config})
    export = ["--address", cluster.addresses[0], "export", model]
    run_ferry(*export, folder / "all")
    config["dtype"] = "float32"
    assert json.loads((folder / "all/config.json").read_text()) == config
    done = run_ferry(*export, folder / "out", "--ignore", "codes")
    assert "has no quantization_config" in done.stdout
    del config["quantization_config"]
    assert json.loads((folder / "out/config.json").read_text()) == config
    (folder / "out/value_head.bin").write_text("weights")
    done = run_ferry(
        "--address", cluster.addresses[0], "publish", "b" + model, folder / "out", "--raw"
    )
    assert "not published: 'value_head.bin'" in done.stdout


def test_an_export_goes_back_to_a_version_that_is_cached(folder):
    with Fleet(2) as fleet, fleet[0].connect() as reader, fleet[1].connect() as trainer:
        publish([trainer], "m", {"w": torch.ones(2)}, 1)
        reader.fetch("m")
        publish([trainer], "m", {"w": torch.zeros(2)}, 2)
        fleet[1].kill()
        eventually(lambda: reader.versions("m")[-1].unavailable_reason)
        done = run_ferry("--address", fleet[0].address, "export", "m", folder / "out")
        assert "exported version 1" in done.stdout, done.stderr
