"""The tensors of `Fetched.tensors`."""

import importlib
from collections.abc import Callable
from typing import Any, NoReturn

from tensorferry.tensor import Tensor


class FetchedTensor(Tensor):
    """Acts as its `torch()` in PyTorch's functions, so `load_state_dict` can copy from it."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        pytree = importlib.import_module("torch.utils._pytree")
        args, named = pytree.tree_map_only(cls, cls.torch, (args, kwargs or {}))
        return function(*args, **named)

    def __getattr__(self, name: str) -> NoReturn:
        # As when load_state_dict(assign=True) would make a parameter of it.
        raise AttributeError(
            f"a tensorferry.Tensor has no {name!r}; for PyTorch's own tensors, use "
            "{name: tensor.torch() for name, tensor in got.tensors.items()}"
        )
