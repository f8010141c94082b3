"""Has Hatchling put the compiled files in the wheel."""

import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import nanobind
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

import old_libstdcxx


def libraries_of(programs: list[Path]) -> set[Path]:
    linked = subprocess.check_output(["ldd", *programs], text=True)
    return {Path(path) for path in re.findall(r"=> (/\S+)", linked)}


def with_private_verbs(content: bytes) -> bytes:
    """Renames the symbol versions of libibverbs and libnl, which Debian's Gloo links.

    UCX and NCCL would otherwise bind to the wheel's copies, which cannot load the host's drivers.
    """
    return content.replace(b"\0IBVERBS_", b"\0FERRYIB_").replace(b"\0libnl_3", b"\0ferry_3")


def suit_other_systems(programs: list[Path], libraries: set[Path]) -> None:
    """A library that changes goes where wheel_backend.py has auditwheel look first."""
    for program in programs:
        program.write_bytes(old_libstdcxx.rebound(program.read_bytes()))
    for library in libraries:
        content = library.read_bytes()
        if (changed := with_private_verbs(old_libstdcxx.rebound(content))) != content:
            Path(os.environ["AUDITWHEEL_LD_LIBRARY_PATH"], library.name).write_bytes(changed)


def add_notices(compiled: Path, libraries: set[Path]) -> None:
    """Adds the copyright files of all that the programs link, or were compiled with."""
    patterns = [f"*/{library.name}" for library in libraries]
    owners = subprocess.check_output(["dpkg-query", "--search", *patterns], text=True)
    packages = {line.split(":")[0] for line in owners.splitlines()}
    notices = compiled / "notices"
    notices.mkdir()
    for package in packages | {"libcli11-dev", "nlohmann-json3-dev"}:
        shutil.copyfile(f"/usr/share/doc/{package}/copyright", notices / package)
    licence = importlib.metadata.distribution("nanobind").read_text("licenses/LICENSE")
    assert licence is not None
    (notices / "nanobind").write_text(licence)


def python_tag() -> str:
    """Agrees with bazel/python_headers.BUILD on who has the stable ABI."""
    release = "cp" + sysconfig.get_config_var("py_version_nodot")
    return f"{release}-{release}" if release in ("cp310", "cp311") else "cp312-abi3"


class WheelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        compiled = Path(self.scratch.name, "compiled")
        folders = compiled, Path(nanobind.__file__).parent, Path(sysconfig.get_path("include"))
        if subprocess.call(["bash", Path(self.root, "dev"), "wheel-files", *folders]) != 0:
            raise SystemExit("cannot build the compiled files; the cause is above")
        programs = [compiled / "_native.so", *(compiled / "bin").iterdir()]
        libraries = libraries_of(programs)
        suit_other_systems(programs, libraries)
        add_notices(compiled, libraries)
        build_data["tag"] = f"{python_tag()}-linux_{platform.machine()}"
        build_data["pure_python"] = False
        build_data["force_include"][str(compiled)] = "tensorferry"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
