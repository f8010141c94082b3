"""Debian's etcd, as members that can be killed and started again."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from daemons import own_loopback_address
from harness import PATIENCE, eventually


def _program(name):
    return Path(os.environ["FERRY_TEST_ETCD"], name)


def _free_ports(host):
    with socket.create_server((host, 0)) as first, socket.create_server((host, 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


class Member:
    def __init__(self, folder, name, host=None, launch=subprocess.Popen):
        """A host that is given is a network namespace, where etcd's usual ports are free."""
        self.name, self.data, self.launch = name, folder / name, launch
        self.host = host or own_loopback_address()
        client_port, peer_port = (2379, 2380) if host else _free_ports(self.host)
        self.endpoint = f"{self.host}:{client_port}"
        self.peer_url = f"http://{self.host}:{peer_port}"
        self.flags, self.process = [], None

    def start(self):
        with self.data.with_suffix(".log").open("ab") as log:
            command = [_program("etcd"), f"--name={self.name}", f"--data-dir={self.data}"]
            self.process = self.launch([*command, *self.flags], stdout=log, stderr=log, env={})

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def pid(self):
        return self.process.pid


class Etcd(list):
    def __init__(self, count=1, *flags, hosts=None, tls=False):
        """With `tls`, it serves only clients with a certificate of its authority."""
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")
        self.folder, self.ctl_flags = Path(self._folder.name), []
        self += [
            Member(self.folder, f"etcd{i}", *(hosts[i] if hosts else ())) for i in range(count)
        ]
        self.join = f"etcd://{','.join(member.endpoint for member in self)}/rl"
        self._scheme = "https" if tls else "http"
        if tls:
            authority = self.certify("authority")[0]
            cert, key = self.certify("etcd", "authority")
            flags += (f"--cert-file={cert}", f"--key-file={key}", "--client-cert-auth")
            flags += (f"--trusted-ca-file={authority}",)
            self.ctl_flags = [f"--cacert={authority}", f"--cert={cert}", f"--key={key}"]
        for member in self:
            url = f"{self._scheme}://{member.endpoint}"
            member.flags = [
                f"--listen-client-urls={url}",
                f"--advertise-client-urls={url}",
                f"--listen-peer-urls={member.peer_url}",
                f"--initial-advertise-peer-urls={member.peer_url}",
                "--initial-cluster=" + ",".join(f"{one.name}={one.peer_url}" for one in self),
                "--unsafe-no-fsync",  # Its host is never what fails.
                "--bcrypt-cost=4",
                *flags,
            ]
        self.start()

    def start(self):
        for member in self:
            member.start()
        eventually(lambda: self.ctl("get", "any", check=False) is not None)

    def kill(self):
        for member in self:
            member.kill()

    def wipe(self):
        self.kill()
        for member in self:
            shutil.rmtree(member.data)
        self.start()

    def ctl(self, *words, check=True):
        """What etcdctl prints, or None if it fails."""
        endpoint = f"--endpoints={self._scheme}://{self[0].endpoint}"
        command = [_program("etcdctl"), endpoint, *self.ctl_flags, *words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with self[0].launch(command, env={}, **pipes) as process:
            output, errors = process.communicate(timeout=PATIENCE)
        assert process.returncode == 0 or not check, errors
        return output if process.returncode == 0 else None

    def certify(self, name, authority=None):
        """The paths of a new certificate for the members' addresses, and of its key."""
        cert, key = self.folder / f"{name}.pem", self.folder / f"{name}.key"
        command = ["openssl", "req", "-x509", "-nodes", "-subj", f"/CN={name}"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        if authority:
            command += ["-CA", self.folder / f"{authority}.pem"]
            command += ["-CAkey", self.folder / f"{authority}.key"]
            command += ["-addext", "subjectAltName=" + ",".join(f"IP:{m.host}" for m in self)]
        subprocess.run([*command, "-out", cert, "-keyout", key], check=True, capture_output=True)
        return cert, key

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()
