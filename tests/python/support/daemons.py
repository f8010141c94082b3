"""Daemons that can be killed, and started again at the same addresses."""

import itertools
import os
import resource
import subprocess
import tempfile
from pathlib import Path

import tensorferry as ferry
from harness import DAEMON, PATIENCE, SANITIZED, eventually

_HOSTS = itertools.count()


def own_loopback_address():
    """So that no one else is given a server's port while it is down."""
    pid = os.getpid()
    return f"127.{2 + pid // 250 % 250}.{pid % 250}.{1 + next(_HOSTS) % 250}"


class Daemon:
    def __init__(self, folder, name, flags, host=None, launch=subprocess.Popen):
        host = host or own_loopback_address()
        self.socket, self.state_dir = folder / f"{name}.sock", folder / name
        self.address, self.tcp_address = f"unix:{self.socket}", f"{host}:0"
        self.flags = [f"--socket={self.socket}", f"--node_name={name}", "--exit_with_stdin", *flags]
        self._log, self._launch, self.process = folder / f"{name}.log", launch, None

    def start(self):
        with self._log.open("ab") as log:
            self.process = self._launch(
                [DAEMON, *self.flags, f"--listen={self.tcp_address}"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={name: value for name, value in os.environ.items() if name[:6] != "FERRY_"},
            )
        ready = self.process.stdout.readline().decode()
        assert ready.startswith("ferryd ready"), self.log
        self.tcp_address = ready.rpartition("=")[2].strip()

    def kill(self):
        with self.process:
            self.process.kill()

    def restart(self):
        self.kill()
        self.start()

    def stop(self):
        """Returns the exit code."""
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def connect(self, **options):
        return ferry.connect(self.address, **options)

    def status(self):
        with self.connect() as client:
            return client.status()

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        return self._log.read_text()

    def limit(self, kind, value):
        resource.prlimit(self.pid, kind, (value, resource.prlimit(self.pid, kind)[1]))

    def cap_memory(self, more_bytes):
        """Its heap and its stacks may grow by this much. A sanitizer has no use for such a cap."""
        if not SANITIZED:
            self.limit(resource.RLIMIT_DATA, 1024 * self.figure("VmData") + more_bytes)

    def figure(self, name):
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(name + ":"))

    def descriptor_count(self):
        return len(os.listdir(f"/proc/{self.pid}/fd"))


class Fleet(list):
    """A cluster of them, with the first coordinating. It can stand in for a LocalCluster."""

    token = "the-fleets-own-token"

    def __init__(self, count, *flags, saves=False, hosts=None, etcd=None):
        """`hosts` gives each one's address, and a function to start it with.

        With `etcd`, an address for --join, the first is only the leader of the first term.
        """
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")
        self.folder = Path(self._folder.name)
        (self.folder / "token").write_text(self.token)
        for node in range(count):
            own = [f"--token_file={self.folder}/token", *flags]
            own += [f"--join={etcd or self[0].tcp_address}"] if node or etcd else []
            own += [f"--state_dir={self.folder}/node{node}"] if saves else []
            self.append(Daemon(self.folder, f"node{node}", own, *(hosts[node] if hosts else ())))
            self[-1].start()

    @property
    def addresses(self):
        return [daemon.address for daemon in self]

    @property
    def tcp_addresses(self):
        return [daemon.tcp_address for daemon in self]

    def restart(self):
        for daemon in self:
            daemon.kill()
        for daemon in self:
            daemon.start()

    def leader(self, among=None):
        """Waits until these daemons, and no others, are members under one leader, and gives it."""
        among, lists = among or self, []

        def agree():
            lists[:] = [[m["address"] for m in d.status()["members"]] for d in among]
            return all(sorted(one) == sorted(d.tcp_address for d in among) for one in lists)

        eventually(agree)
        return next(daemon for daemon in among if daemon.tcp_address == lists[0][0])

    def await_members(self):
        eventually(lambda: len(self[0].status()["members"]) == len(self))

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for daemon in reversed(self):
            if SANITIZED and daemon.process.poll() is None and not failure:
                assert daemon.stop() == 0, "it looks for leaks only as it exits"
            daemon.kill()
            if failure:
                print(*daemon.log.splitlines()[-40:], sep="\n")
        self._folder.cleanup()
