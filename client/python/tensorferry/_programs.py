"""The commands `ferry` and `ferryd`, whose programs lie inside the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

_FOLDER = Path(__file__).parent / "bin"

DAEMON = os.fsencode(_FOLDER / "ferryd")


def ferry() -> NoReturn:
    _become("ferry")


def ferryd() -> NoReturn:
    _become("ferryd")


def _become(name: str) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    os.execv(_FOLDER / name, [name, *sys.argv[1:]])
