"""What the daemon needs of its host: the kernel, the systemd unit, and Prometheus's targets."""

import ctypes
import errno
import json
import os
import platform
import re
import shlex
import struct
import subprocess
from pathlib import Path

import pytest

from daemons import Fleet
from harness import MIB

MADVISE = {"x86_64": 28, "aarch64": 233}
MADV_POPULATE_WRITE = 23


def refuse_to_populate():
    """Makes madvise answer as before Linux 5.14, with a seccomp filter."""
    load, jump_if_equal, give = 0x20, 0x15, 0x06
    instructions = [
        (load, 0, 0, 0),  # The call's number.
        (jump_if_equal, 0, 3, MADVISE[platform.machine()]),
        (load, 0, 0, 32),  # Its third argument.
        (jump_if_equal, 0, 1, MADV_POPULATE_WRITE),
        (give, 0, 0, 0x50000 | errno.EINVAL),
        (give, 0, 0, 0x7FFF0000),  # Allow.
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(38, word(1), word(0), word(0), word(0)) == 0  # PR_SET_NO_NEW_PRIVS
    assert prctl(22, word(2), program) == 0  # PR_SET_SECCOMP


@pytest.mark.parametrize("kernel", [None, refuse_to_populate], ids=["today's", "before 5.14"])
def test_the_daemon_is_the_first_to_touch_a_tensors_pages(kernel):
    def launch(*arguments, **options):
        return subprocess.Popen(*arguments, **options, preexec_fn=kernel)

    with Fleet(1, hosts=[(None, launch)]) as (daemon,), daemon.connect() as client:
        before = daemon.figure("RssShmem")
        tensor = client.zeros(64 * MIB + 1, "uint8")
        assert daemon.figure("RssShmem") - before > 63 * 1024  # The kernel's count lags a little.
        assert not tensor.numpy().any()


def unit_settings(name):
    return re.findall(rf"(?m)^{name}=(.*)", Path("deploy/systemd/ferryd.service").read_text())


@pytest.mark.parametrize("minors", [[0], [3, 0, 12]])
def test_the_unit_makes_each_gpus_device_file(folder, minors):
    for minor in minors:
        (folder / f"gpus/0000:{minor:02}:00.0").mkdir(parents=True)
        information = f"Model: \t\t H100\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n"
        (folder / f"gpus/0000:{minor:02}:00.0/information").write_text(information)
    calls = []
    for line in unit_settings("ExecStartPre"):
        assert line.startswith("-+"), "it must run as root, and may fail on a host with no GPU"
        assert not re.search(r"[$%\\]", line), "systemd would expand these"
        line = line[2:].replace("/usr/bin/nvidia-modprobe", "/bin/echo")
        command = shlex.split(line.replace("/proc/driver/nvidia", str(folder)))
        calls.append(subprocess.check_output(command, text=True).split())
    # With -u, the minors are those of /dev/nvidia-uvm. 255 is /dev/nvidiactl.
    made = [option for call in calls if "-u" not in call for option in call]
    assert sorted(made) == sorted(f"-c{minor}" for minor in [*minors, 255])
    assert ["-u", "-c0"] in calls


def test_the_unit_leaves_the_folder_of_mps_within_reach():
    assert not unit_settings("PrivateTmp") and unit_settings("ReadWritePaths") == ["/tmp"]


def test_the_manuals_scrape_job_drops_pods_that_have_finished(folder):
    job = re.search(r"(?s)```yaml\n(- job_name.*?)```", Path("docs/deploying.md").read_text())[1]
    pods = [
        {
            "targets": [f"{phase}.invalid:7071"],
            "labels": {
                "__meta_kubernetes_pod_phase": phase,
                "__meta_kubernetes_pod_container_port_name": "metrics",
            },
        }
        for phase in ("Pending", "Running", "Succeeded", "Failed", "Unknown")
    ]
    job = re.sub(r"kubernetes_sd_configs: .*", f"static_configs: {json.dumps(pods)}", job)
    (folder / "config.yaml").write_text("scrape_configs:\n" + job)
    command = [os.environ["FERRY_TEST_PROMTOOL"], "check", "service-discovery", "--timeout=1s"]
    found = json.loads(subprocess.check_output([*command, folder / "config.yaml", "tensorferry"]))
    kept = {each["labels"]["instance"].partition(".")[0] for each in found if each["labels"]}
    assert kept == {"Pending", "Running", "Unknown"}
