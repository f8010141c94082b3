"""An etcd of one member, on a host of the test's network, that requires a client certificate.

The Python tests' etcd_servers imports the client, which here is installed only in the images.
"""

import json
import os
import subprocess
import time
from pathlib import Path

from containers import PATIENCE, output


class TlsEtcd:
    """Leaves a client's ca.crt, tls.crt and tls.key in `folder`."""

    def __init__(self, host, folder):
        self.endpoint, self._host, self._folder = f"{host.address}:2379", host, folder
        signed = ["-CA", "ca.crt", "-CAkey", "ca.key"]
        self._certify("ca")
        self._certify("tls", *signed)
        self._certify("server", *signed, "-addext", f"subjectAltName=IP:{host.address}")
        flags = [
            f"--listen-client-urls=https://{self.endpoint}",
            f"--advertise-client-urls=https://{self.endpoint}",
            "--cert-file=server.crt",
            "--key-file=server.key",
            "--trusted-ca-file=ca.crt",
            "--client-cert-auth",
            "--unsafe-no-fsync",
        ]
        with (folder / "etcd.log").open("w") as log:
            self._process = self._launch("etcd", *flags, stderr=log)

    def get(self, key):
        """Waits for etcd to answer. Gives the key's JSON value, or None if there is no such key."""
        words = [f"--endpoints=https://{self.endpoint}", "get", "--print-value-only", key]
        words += ["--cacert=ca.crt", "--cert=tls.crt", "--key=tls.key"]
        deadline = time.monotonic() + PATIENCE
        while True:
            process = self._launch("etcdctl", *words, stdout=subprocess.PIPE)
            value, _ = process.communicate(timeout=PATIENCE)
            if process.returncode == 0:
                return json.loads(value or "null")
            assert time.monotonic() < deadline, (self._folder / "etcd.log").read_text()[-3000:]

    def close(self):
        self._process.kill()
        self._process.wait()

    def _certify(self, name, *options):
        command = ["openssl", "req", "-x509", "-nodes", "-subj", f"/CN={name}", *options]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        output(*command, "-out", f"{name}.crt", "-keyout", f"{name}.key", cwd=self._folder)

    def _launch(self, program, *words, **streams):
        path = Path(os.environ["FERRY_TEST_ETCD"]) / program
        return self._host.launch([path, *words], cwd=self._folder, env={}, **streams)
