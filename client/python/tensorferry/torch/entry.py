"""Decorators for the methods by which PyTorch enters the backend."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

Method = TypeVar("Method", bound=Callable[..., Any])


def untraced(method: Method) -> Method:
    """Hides the method from `torch.compile`, as if it were C++. Tracing it would fail."""
    return cast(Method, torch.compiler.disable(method))


def with_shorthands(method: Method) -> Method:
    """Also takes PyTorch's shorter forms of the call, such as `group.broadcast(tensor, 0)`.

    Its own method turns each into the full form, which ends in options, and calls us again.
    """

    @functools.wraps(method)
    def dispatch(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if args and hasattr(args[-1], "timeout"):
            return method(group, *args)
        if list(kwargs) == ["opts"]:
            return method(group, *args, **kwargs)
        return getattr(dist.ProcessGroup, method.__name__)(group, *args, **kwargs)

    return untraced(cast(Method, dispatch))
