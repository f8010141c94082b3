"""Names a publisher's launch through torch.distributed. launcher.h has the other launchers."""

import os
import sys
import uuid
import weakref
from typing import Any

from tensorferry import _native
from tensorferry.errors import Unavailable

# Their stores share nothing between the ranks.
_BACKENDS_WITHOUT_STORE = ("fake", "mpi")

# Keyed by the default process group, so that a new group agrees on a new nonce.
_nonces: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def identify(options: _native.PublishOptions) -> None:
    """Names the launch if there is no run, and the ranks can be those of torch.distributed."""
    dist = sys.modules.get("torch.distributed")
    if options.run or dist is None or not (dist.is_available() and dist.is_initialized()):
        return
    if options.size > dist.get_world_size() or dist.get_backend() in _BACKENDS_WITHOUT_STORE:
        return
    world = dist.group.WORLD
    for device in world._device_types:
        if (name := getattr(world._get_backend(device), "ferry_group_name", None)) is not None:
            _native.set_launch(options, name, is_reused=False)
            return
    if world not in _nonces:
        try:
            _nonces[world] = _agree_on_nonce(dist)
        except RuntimeError as error:
            if options.size == 1:
                return  # A lone rank needs no agreement.
            raise Unavailable(
                f"cannot agree on this launch's name through torch.distributed's store ({error}); "
                "keep its host, usually rank 0, running until all ranks have published, or give "
                "run= a name that is the same on all ranks and new for each launch"
            ) from error
    _native.set_launch(options, _nonces[world], is_reused=_store_may_outlive_ranks(dist))


def _store_may_outlive_ranks(dist: Any) -> bool:
    """Whether a restart may find the old nonce: in torchrun's store, a file or a custom store."""
    is_tcp = (dist.distributed_c10d._default_pg_init_method or "").startswith(("env:", "tcp:"))
    return not is_tcp or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _agree_on_nonce(dist: Any) -> str:
    """The first rank to ask chooses the nonce, so no rank waits for another."""
    key = "ferry/launch"
    # Each torchrun agent has its own restart count, so ranks share one only under a single agent.
    if os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size()):
        key += "/" + os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    store = dist.distributed_c10d._get_default_store()
    return str(store.compare_set(key, "", f"torch-{uuid.uuid4().hex}").decode())
