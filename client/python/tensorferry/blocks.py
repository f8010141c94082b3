"""Chosen blocks of a paged cache, as intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import _arguments, _native


def block_intervals(
    shape: _arguments.ShapeLike, block_ids: Any, axis: int = 0
) -> NDArray[np.int64]:
    """The intervals of a paged cache's blocks, for `slice_intervals` and `set_intervals`.

    Packed, they are what `cache.index_select(axis, block_ids)` gives, flattened.

    Args:
        shape: The cache's, such as vLLM's (2, blocks, tokens, heads, head size).
        block_ids: A list, or a 1-d integer array or tensor.
        axis: The one that counts the blocks: 1 for that shape.
    """
    ids = block_ids.tolist() if hasattr(block_ids, "tolist") else block_ids
    if isinstance(ids, Sequence) and any(isinstance(one, bool | np.bool_) for one in ids):
        raise _arguments.refusal("block_ids", block_ids, "give ids, such as a mask's nonzero()")
    data = _native.block_intervals(
        _arguments.integers("shape", shape),
        _arguments.integers("block_ids", ids),
        _arguments.integer("axis", axis),
    )
    return np.frombuffer(bytearray(data), np.int64).reshape(-1, 2)
