"""float8_e8m0fnu and float4_e2m1fn_x2, which are moved as they are and never converted."""

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tensorferry as ferry
from checkpoints import assert_same_bits, ferry_on
from harness import Job, connect, eventually, same_bits

OPAQUE = ["float8_e8m0fnu", "float4_e2m1fn_x2"]
CODES = torch.arange(256, dtype=torch.uint8).reshape(8, 32)


def every_code(dtype):
    return CODES.clone().view(getattr(torch, dtype))


def state_dict():
    plain = {"bytes": CODES.clone(), "flags": CODES > 9, "fp8": every_code("float8_e4m3fn")}
    return plain | {dtype: every_code(dtype) for dtype in OPAQUE}


@pytest.mark.parametrize("dtype", OPAQUE)
def test_they_go_in_and_out_by_dlpack(client, dtype):
    x = every_code(dtype)
    tensor = client.tensor(x)
    assert (tensor.dtype, tensor.shape, tensor.nbytes) == (dtype, (8, 32), 256)
    assert same_bits(tensor.torch(), x) and same_bits(torch.from_dlpack(tensor), x)
    assert torch.equal(client.tensor(x.t()).torch().view(torch.uint8), CODES.t())
    twice = client.empty((2, 8, 32), dtype)
    client.move(tensor, twice)
    assert torch.equal(twice.torch().view(torch.uint8), CODES.expand(2, 8, 32))


def test_numpy_has_only_the_scales(client):
    scales = CODES.numpy().view(ml_dtypes.float8_e8m0fnu)
    back = client.tensor(scales).numpy()
    assert back.dtype == scales.dtype and back.tobytes() == scales.tobytes()
    with pytest.raises(ferry.InvalidArgument, match="use torch"):
        np.asarray(client.tensor(every_code("float4_e2m1fn_x2")))


@pytest.mark.parametrize("dtype", OPAQUE)
def test_a_conversion_is_refused(client, dtype):
    for other in {"float32", "bfloat16", "uint8", "float8_e4m3fn", *OPAQUE} - {dtype}:
        for first, second in (dtype, other), (other, dtype):
            source = client.zeros(64, first)
            with pytest.raises(ferry.InvalidArgument, match=f"cannot cast {first} to {second}"):
                client.move(source, client.empty(64, second))
            assert source.shape == (64,)
    with pytest.raises(ferry.InvalidArgument, match=dtype):
        client.quantize_fp8(every_code(dtype))
    with pytest.raises(ferry.InvalidArgument, match=dtype):
        client.dequantize_fp8(every_code(dtype), torch.ones(()), "float32")


@pytest.mark.parametrize("dtype", OPAQUE)
def test_a_reduction_is_refused(cluster, dtype):
    def reduce(group):
        for op in "sum", "max", "bor":
            with pytest.raises(ferry.InvalidArgument, match=f"no {op} of {dtype}"):
                group.all_reduce(every_code(dtype), op=op)

    with Job(cluster, [0, 1]) as job:
        job.run(reduce)


def test_they_are_published_and_fetched_bit_for_bit(trainer, reader, model):
    state = state_dict()
    trainer.publish(model, state, version=1, dtype="bfloat16").wait()
    for options in {}, {"dtype": "float32"}:
        got = reader.fetch(model, **options).tensors
        assert_same_bits({name: tensor.torch() for name, tensor in got.items()}, state)
    into = {name: torch.zeros_like(CODES).view(tensor.dtype) for name, tensor in state.items()}
    reader.fetch(model, into=into)
    assert_same_bits(into, state)
    for dtype in OPAQUE:
        with pytest.raises(ferry.InvalidArgument, match=f"published as {dtype}"):
            reader.fetch(model, into={dtype: torch.zeros(8, 32)}, names=[dtype])


def test_files_are_read_and_written_as_safetensors_does(tmp_path):
    save_file(state_dict(), path := tmp_path / "mx.safetensors", {"format": "pt"})
    with ferry.LocalCluster(flags=[f"--state_dir={tmp_path}/state"]) as cluster:
        ferry_on(cluster, "publish", "mx", path)
        ferry_on(cluster, "export", "mx", tmp_path / "out")
        assert (tmp_path / "out" / "model.safetensors").read_bytes() == path.read_bytes()
        eventually(lambda: list(tmp_path.glob("state/**/[!.]*/*.safetensors")))
    (stored,) = tmp_path.glob("state/**/*.safetensors")
    assert_same_bits(load_file(stored), state_dict())
    with ferry.LocalCluster(flags=[f"--state_dir={tmp_path}/state"]) as cluster:
        with connect(cluster, 0) as client:
            got = client.fetch("mx").tensors
            assert_same_bits({name: tensor.torch() for name, tensor in got.items()}, state_dict())
