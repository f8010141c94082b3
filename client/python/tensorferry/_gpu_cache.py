"""The GPU memory that PyTorch keeps for later tensors, and so from the daemon."""

import sys


def free() -> bool:
    """Says whether there may have been any. The native module calls it when a GPU is full."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return False
    torch.cuda.empty_cache()
    return True
