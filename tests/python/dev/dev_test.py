"""The script ./dev: what it says on a system that cannot build, and how it counts tests."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SAMPLE = """
import pytest

def test_passes(): pass
def test_fails(): assert False

@pytest.mark.skipif(True, reason="only root can")
@pytest.mark.parametrize("case", [1, 2, 3])
def test_needs_root(case): pass
"""


def dev_on(folder, debian_version, name, command):
    """Runs ./dev where /etc holds only these two facts."""
    (folder / "os-release").write_text(f'PRETTY_NAME="{name}"\n')
    if debian_version:
        (folder / "debian_version").write_text(debian_version + "\n")
    script = 'mount --bind "$0" /etc && exec bash dev "$1"'
    words = ["unshare", "--mount", "sh", "-c", script, folder, command]
    environment = os.environ | {"HOME": str(folder)}
    return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=60)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make namespaces")
@pytest.mark.parametrize(
    ("debian_version", "name"),
    [("bookworm/sid", "Ubuntu 22.04.5 LTS"), ("11.11", "Debian 11"), (None, "Rocky Linux 9.4")],
)
def test_a_system_that_cannot_build_is_told_what_can(tmp_path, debian_version, name):
    refused = dev_on(tmp_path, debian_version, name, "demo")
    assert refused.returncode == 1
    assert refused.stderr.startswith(f"dev: cannot build on {name}:")
    assert "Debian 12 or 13" in refused.stderr and "glibc 2.34" in refused.stderr
    assert dev_on(tmp_path, debian_version, name, "help").returncode == 0


def test_a_path_with_spaces_is_refused_before_anything_is_installed(tmp_path):
    clone = tmp_path / "my clone"
    (clone / "bazel").mkdir(parents=True)
    for name in "dev", "bazel/setup.sh":
        shutil.copy(name, clone / name)
    refused = subprocess.run([clone / "dev", "setup"], capture_output=True, text=True, timeout=60)
    assert refused.returncode == 1 and f"spaces; move '{clone}'" in refused.stderr


def count(folder, status):
    return subprocess.run(["tests/count.sh", folder, str(status)], capture_output=True, text=True)


def test_the_last_line_counts_each_skipped_test(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/sample_test.py").write_text(SAMPLE)
    environment = os.environ | {"TESTBRIDGE_TEST_ONLY": ""}
    with open(tmp_path / "test.log", "w") as log:
        words = [Path("tests/python/run_pytest.sh").absolute(), "tests/sample_test.py"]
        status = subprocess.call(words, cwd=tmp_path, env=environment, stdout=log, timeout=60)
    counted = count(tmp_path, status)
    assert (counted.stdout, counted.returncode) == ("1 passed, 1 failed, 3 skipped\n", 1)


def test_a_build_error_counts_as_a_failure(tmp_path):
    counted = count(tmp_path, 1)
    assert (counted.stdout, counted.returncode) == ("0 passed, 1 failed, 0 skipped\n", 1)
