"""The commands `ferry` and `ferryd`, whose programs lie inside the package."""

import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

_FOLDER = Path(__file__).parent / "bin"

DAEMON = os.fsencode(_FOLDER / "ferryd")


def daemon_variables() -> dict[str, str]:
    """Points a daemon at the NCCL that pip installs with PyTorch, which the loader misses."""
    name = "FERRY_NCCL_LIBRARY"
    if name in os.environ:
        return {name: os.environ[name]}
    files = (os.path.join(folder, "nvidia/nccl/lib/libnccl.so.2") for folder in sys.path)
    return next(({name: os.path.abspath(file)} for file in files if os.path.exists(file)), {})


def as_entries(variables: Mapping[str, str]) -> list[bytes]:
    return [os.fsencode(f"{name}={value}") for name, value in variables.items()]


def ferry() -> NoReturn:
    _become("ferry")


def ferryd() -> NoReturn:
    _become("ferryd")


def _become(name: str) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    os.execve(_FOLDER / name, [name, *sys.argv[1:]], os.environ | daemon_variables())
