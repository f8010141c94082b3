"""Weight sync into vLLM. docs/vllm.md is the manual.

`Engines` drives servers over HTTP, and needs neither vLLM nor PyTorch. The other modules run inside
vLLM's workers, and `plugin` registers them there.
"""

from tensorferry.vllm.engines import Engines, Served, Update

__all__ = ["Engines", "Served", "Update"]
