"""The build backend: Hatchling, and then auditwheel, which adds the libraries and finds the tag."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NoReturn

from hatchling import build as hatchling

build_sdist = hatchling.build_sdist


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    # auditwheel runs patchelf, which lies beside an interpreter that may not be on PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["AUDITWHEEL_LD_LIBRARY_PATH"] = scratch  # The hook puts changed libraries there.
        plain, repaired = Path(scratch, hatchling.build_wheel(scratch)), Path(scratch, "repaired")
        repair = subprocess.run(
            [sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", repaired, plain],
            env=os.environ | {"PATH": path},
            stderr=subprocess.PIPE,
            text=True,
        )
        if repair.returncode != 0:
            raise SystemExit(repair.stderr)
        [wheel] = repaired.iterdir()
        os.makedirs(wheel_directory, exist_ok=True)
        shutil.move(wheel, Path(wheel_directory, wheel.name))
        return wheel.name


def build_editable(*_: object, **__: object) -> NoReturn:
    raise SystemExit("tensorferry has no editable install; run ./dev venv after a change")
