"""Has Hatchling put the compiled files in the wheel, and auditwheel their libraries."""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import nanobind
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def platform_tag() -> str:
    """The bundled libraries are this system's, so the wheel needs a C library as new as its."""
    major, minor = platform.libc_ver()[1].split(".")[:2]
    return f"manylinux_{major}_{minor}_{platform.machine()}"


def add_notices(compiled: Path) -> None:
    """Adds the copyright files of all that the programs link, or were compiled with."""
    programs = [compiled / "_native.so", *(compiled / "bin").iterdir()]
    linked = subprocess.check_output(["ldd", *programs], text=True)
    patterns = {f"*/{name}" for name in re.findall(r"(\S+) => /", linked)}
    owners = subprocess.check_output(["dpkg-query", "--search", *patterns], text=True)
    packages = {line.split(":")[0] for line in owners.splitlines()}
    notices = compiled / "notices"
    notices.mkdir()
    for package in packages | {"libcli11-dev", "nlohmann-json3-dev"}:
        shutil.copyfile(f"/usr/share/doc/{package}/copyright", notices / package)
    licence = importlib.metadata.distribution("nanobind").read_text("licenses/LICENSE")
    assert licence is not None
    (notices / "nanobind").write_text(licence)


class WheelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("tensorferry has no editable install; run ./dev venv after a change")
        self.scratch = tempfile.TemporaryDirectory()
        compiled = Path(self.scratch.name, "compiled")
        python = {
            "FERRY_NANOBIND": str(Path(nanobind.__file__).parent),
            "FERRY_PYTHON_HEADERS": sysconfig.get_path("include"),
        }
        subprocess.run(
            ["bash", Path(self.root, "dev"), "wheel-files", compiled],
            env=os.environ | python,
            check=True,
        )
        add_notices(compiled)
        interpreter = "cp" + sysconfig.get_config_var("py_version_nodot")
        build_data["tag"] = f"{interpreter}-{interpreter}{sys.abiflags}-{platform_tag()}"
        build_data["pure_python"] = False
        build_data["force_include"][str(compiled)] = "tensorferry"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        # auditwheel runs patchelf, which lies beside an interpreter that may not be on PATH.
        path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        with self.scratch as scratch:
            options = ["--plat", platform_tag(), "--only-plat", "--wheel-dir", scratch]
            subprocess.run(
                [sys.executable, "-m", "auditwheel", "repair", *options, artifact_path],
                env=os.environ | {"PATH": path},
                check=True,
            )
            shutil.move(Path(scratch, Path(artifact_path).name), artifact_path)
