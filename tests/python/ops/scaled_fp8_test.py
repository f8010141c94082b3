"""Scaled FP8 from Python, against PyTorch."""

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorferry as ferry
from harness import same_bits


def weights(shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_blocks_heads_and_tensors_match_pytorch(client, dtype):
    matrix, cache = weights((200, 300), dtype).T, weights((5, 8, 16, 4), dtype)
    padded = torch.nn.functional.pad(matrix.float().abs(), (0, 56, 0, 84))
    blocks = padded.reshape(3, 128, 2, 128).amax((1, 3))
    heads, whole = cache.float().abs().amax((0, 2, 3)), cache.float().abs().amax()
    for x, scaling, largest, spread in [
        (matrix, {"block": (128, 128)}, blocks, blocks.kron(torch.ones(128, 128))[:300, :200]),
        (cache, {"axis": 1}, heads, heads.view(8, 1, 1)),
        (cache, {}, whole, whole),
    ]:
        q, scales = client.quantize_fp8(x, **scaling)
        assert same_bits(scales, largest / 448)
        assert same_bits(q, (x.float() / (spread / 448)).clamp(-448, 448).to(torch.float8_e4m3fn))
        back = client.dequantize_fp8(q, scales, dtype, **scaling)
        assert same_bits(back, (q.float() * (spread / 448)).to(dtype))


def test_results_are_of_the_inputs_kind(client):
    values = np.array([[896, -2], [0, 0]], np.float32)
    q, scales = client.quantize_fp8(values, axis=0)
    assert (q.dtype, q.tolist(), scales.tolist()) == (np.uint8, [[0x7E, 0xB8], [0, 0]], [2, 1])
    back = client.dequantize_fp8(q.view(ml_dtypes.float8_e4m3fn), scales, "bfloat16", axis=0)
    assert back.dtype == ml_dtypes.bfloat16 and (back == values).all()

    q, scale = client.quantize_fp8(client.tensor(values))
    assert (q.dtype, scale.shape) == ("float8_e4m3fn", ())
    assert (client.dequantize_fp8(q, scale, np.float16).numpy() == values).all()


def test_out_may_be_strided(client):
    x, scales, back = weights((4, 6)), torch.zeros(4, 2), torch.zeros(6, 4)
    out = torch.empty(6, 4, dtype=torch.uint8).T, scales[:, 1]
    assert all(a is b for a, b in zip(client.quantize_fp8(x, axis=0, out=out), out, strict=True))
    assert torch.equal(scales, torch.stack([torch.zeros(4), x.abs().amax(1) / 448], 1))
    client.dequantize_fp8(*out, axis=0, out=back.T)
    torch.testing.assert_close(back.T, x, rtol=1 / 16, atol=1e-4)


def test_bad_arguments_are_named(client):
    x = weights((4, 6))
    q, scale = client.quantize_fp8(x)
    for message, call in {
        "rows and columns": lambda: client.quantize_fp8(x, block=128),
        "no axis 2": lambda: client.quantize_fp8(x, axis=2),
        "give a pair": lambda: client.quantize_fp8(x, out=q),
        "int64; give float32": lambda: client.quantize_fp8(x.long()),
        "dtype is None; give float32": lambda: client.dequantize_fp8(q, scale),
        "out is float32": lambda: client.dequantize_fp8(q, scale, "float16", out=x),
        r"give float32\[1,1\]": lambda: client.dequantize_fp8(q, scale, "float16", block=(8, 8)),
    }.items():
        with pytest.raises(ferry.InvalidArgument, match=message):
            call()
