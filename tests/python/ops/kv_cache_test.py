"""Scales along an axis, and the blocks of a paged cache. PyTorch is the oracle."""

import re
import sys

import numpy as np
import pytest
import torch

import tensorferry as ferry
from harness import run, same_bits

FORMATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@pytest.mark.parametrize("fp8", FORMATS, ids=str)
@pytest.mark.parametrize("wide", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_index_of_the_axis_has_its_own_scale(client, fp8, wide):
    torch.manual_seed(0)
    cache, largest = (100 * torch.randn(3, 5, 7, 67)).to(wide), torch.finfo(fp8).max
    for axis in 0, 2, -1:
        scales = torch.logspace(-3, 1, cache.shape[axis])
        spread = scales.view([-1 if own == axis % 4 else 1 for own in range(4)])
        codes, back = torch.empty(cache.shape, dtype=fp8), torch.empty_like(cache)
        client.convert_fp8(cache, codes, scale=scales, axis=axis)
        assert same_bits(codes, (cache.float() / spread).clamp(-largest, largest).to(fp8))
        client.convert_fp8(codes, back, scale=client.tensor(scales), axis=axis)
        assert same_bits(back, (codes.float() * spread).to(wide))


@pytest.mark.parametrize(
    "options, phrase",
    [
        ({"scale": torch.tensor([1, 0.0, 1]), "axis": 1}, "scale 1 is 0"),
        ({"scale": torch.tensor([1, 1, torch.nan]), "axis": 1}, "scale 2 is nan"),
        ({"scale": torch.tensor([-1.0, 1, 1]), "axis": 1}, "scale 0 is -1"),
        ({"scale": torch.ones(2), "axis": 1}, "give float32[3]"),
        ({"scale": torch.ones(3).double(), "axis": 1}, "give float32[3]"),
        ({"scale": torch.ones(3), "axis": 2}, "no axis 2"),
        ({"scale": torch.ones(3)}, "the axis that it runs along"),
        ({"scale": 2.0, "axis": 1}, "scale is 2.0"),
    ],
)
def test_bad_scales_are_refused_before_any_write(client, options, phrase):
    codes = client.tensor(np.full((2, 3), 7, np.uint8))
    with pytest.raises(ferry.InvalidArgument, match=re.escape(phrase)):
        client.convert_fp8(torch.ones(2, 3), codes, **options)
    assert (codes.numpy() == 7).all()


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("ids", [[], [3], [1, 2, 3, 0], torch.tensor([2, 2, 0], dtype=torch.int32)])
def test_block_intervals_pack_what_index_select_gives(client, axis, ids):
    cache = torch.arange(4 * 5 * 6).view(4, 5, 6)
    packed = client.slice_intervals(cache, ferry.block_intervals(cache.shape, ids, axis))
    assert torch.equal(packed, cache.index_select(axis, torch.as_tensor(ids).long()).flatten())


def test_neighbouring_blocks_make_one_interval():
    expected = [[80, 112], [0, 16], [208, 240], [128, 144]]
    assert ferry.block_intervals((2, 8, 16), [5, 6, 0], axis=1).tolist() == expected


@pytest.mark.parametrize(
    "ids, axis, phrase",
    [([8], 1, "no block 8"), ([-1], 1, "no block -1"), ([0], 3, "no axis 3"), ([0.5], 1, "0.5")]
    + [(torch.tensor([False, True]), 1, "mask")],
)
def test_a_block_that_the_cache_lacks_is_named(ids, axis, phrase):
    with pytest.raises(ferry.InvalidArgument, match=phrase):
        ferry.block_intervals((2, 8, 16), ids, axis)


def test_the_example_sends_its_blocks_with_the_error_of_fp8():
    error = re.search(r"sent 4 blocks.* (\S+)%", run([sys.executable, "examples/kv_cache.py"]))[1]
    assert 1 < float(error) < 5
