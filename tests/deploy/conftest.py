import contextlib
import functools
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from containers import PATIENCE, Container, Image, output
from network import Host, Network


@pytest.fixture(scope="session")
def deploy(tmp_path_factory):
    """A copy of deploy/, with the tokens that a user would add."""
    copy = tmp_path_factory.mktemp("copy") / "deploy"
    shutil.copytree(Path(__file__).parents[2] / "deploy", copy)
    for folder in copy, copy / "kubernetes/base":
        (folder / "token").write_text(output("openssl", "rand", "-hex", "16"))
    return copy


@pytest.fixture(scope="session")
def images():
    with contextlib.ExitStack() as opened:
        yield functools.cache(lambda name: opened.enter_context(contextlib.closing(Image(name))))


@pytest.fixture
def network(request):
    """Three hosts, unless the test gives another count as an indirect parameter."""
    with Network(getattr(request, "param", 3)) as made:
        yield made


@pytest.fixture
def folder():
    """Its path is short enough for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as path:
        yield Path(path)


@pytest.fixture
def run(images, network, folder):
    """Starts a Container, which ends before the network and the folder do."""
    with contextlib.ExitStack() as opened:

        def start(image, *arguments, **options):
            container = Container(images(image), *arguments, **options)
            return opened.enter_context(contextlib.closing(container))

        yield start


@pytest.fixture(scope="session")
def kubectl(tmp_path_factory):
    """Against a real API server in a network namespace of its own. It has no nodes."""
    at, host = tmp_path_factory.mktemp("kubernetes"), Host(0)
    output("openssl", "genrsa", "-out", at / "key", "2048")
    (at / "tokens").write_text("secret,admin,admin,system:masters\n")
    api_flags = [
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={host.address}",
        f"--cert-dir={at}",
        f"--token-auth-file={at}/tokens",
        f"--service-account-key-file={at}/key",
        f"--service-account-signing-key-file={at}/key",
        "--service-account-issuer=test",
        "--service-cluster-ip-range=10.96.0.0/24",
    ]
    access = ["--server=https://127.0.0.1:6443", "--token=secret", "--insecure-skip-tls-verify"]

    def call(*words, check=True, cwd=None):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = ["kubectl", *access, f"--cache-dir={at}/cache", *words]
        process = host.launch(command, cwd=cwd, **pipes)
        printed, errors = process.communicate(timeout=PATIENCE)
        assert process.returncode == 0 or not check, errors
        return printed if process.returncode == 0 else errors

    with (at / "log").open("w") as log, contextlib.ExitStack() as servers:
        servers.callback(host.close)
        for command in ["etcd", f"--data-dir={at}/etcd"], ["kube-apiserver", *api_flags]:
            servers.callback(servers.enter_context(host.launch(command, stderr=log)).kill)
        deadline = time.monotonic() + PATIENCE
        while call("get", "--raw=/readyz", check=False) != "ok":
            assert time.monotonic() < deadline, (at / "log").read_text()[-3000:]
        yield call
