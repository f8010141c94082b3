"""PyTorch's cache of GPU memory, which the daemon cannot use until it is freed."""

import sys


def free() -> bool:
    """Called natively when a GPU is full. Returns whether the cache may have held memory."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return False
    torch.cuda.empty_cache()
    return True
