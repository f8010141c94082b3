"""Ranks as threads, programs as processes, and tensors that show a stray write."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import tensorferry as ferry

# ./dev test --sanitize gives its own daemon.
if "FERRY_TEST_DAEMON" in os.environ:
    ferry._programs.DAEMON = os.fsencode(os.environ["FERRY_TEST_DAEMON"])
DAEMON = os.fsdecode(ferry._programs.DAEMON)
FULL_SIZE = "FERRY_TEST_FULL" in os.environ
SANITIZED = "FERRY_TEST_SANITIZED" in os.environ
# Runs a command that may mount. Root needs no user namespace, which a chroot cannot make.
WITH_OWN_MOUNTS = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]

MIB = 1 << 20
PATIENCE = 60

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]

INTEGERS = ["bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]
FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
DTYPES = INTEGERS + FLOATS + COMPLEX + FP8


def connect(cluster, node, remote=False, namespace=None):
    if remote:
        return ferry.connect(cluster.tcp_addresses[node], cluster.token, namespace)
    return ferry.connect(cluster.addresses[node], namespace=namespace)


def gpu_cluster(gpu_count):
    """Two daemons. NCCL takes them for two hosts if their ranks must share a GPU."""

    def environment(node):
        variables = {"NCCL_SOCKET_IFNAME": "lo"}
        if gpu_count == 1:
            variables |= {"NCCL_HOSTID": f"node{node}", "NCCL_NET": "Socket"}
            variables |= {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
        return variables

    return ferry.LocalCluster(nodes=2, environment=environment)


def in_threads(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


class Job:
    """A group whose rank r uses the daemon nodes[r]."""

    def __init__(self, cluster, nodes, remote=False, name=None, namespace=None):
        self.size = len(nodes)
        self.name = name or uuid.uuid4().hex
        self.clients = [connect(cluster, node, remote, namespace) for node in nodes]
        self.groups = in_threads(
            lambda rank: self.clients[rank].group(self.name, rank, self.size, timeout=PATIENCE),
            range(self.size),
        )

    def run(self, function):
        """Calls function(group) on all ranks at once, and returns the results."""
        return in_threads(function, self.groups)

    def errors(self, function):
        """Returns what function(group) raises on each rank, or None."""

        def caught(group):
            try:
                function(group)
            except ferry.Error as error:
                return error

        return self.run(caught)

    def assert_usable(self):
        import numpy as np

        values = [np.array(1 << rank) for rank in range(self.size)]
        self.run(lambda group: group.all_reduce(values[group.rank]))
        assert values == [(1 << self.size) - 1] * self.size

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in self.clients:
            client.close()


def assert_error(error, kind, *phrases, ranks=None):
    assert type(error) is kind, repr(error)
    for phrase in phrases:
        assert phrase in str(error)
    assert ranks is None or error.ranks == ranks


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition was never met"
        os.sched_yield()


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def random_bits(shape, dtype, seed):
    """Any bit patterns, NaNs among them. Compare them with same_bits."""
    import torch

    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    count, generator = math.prod(shape), torch.Generator().manual_seed(seed)
    limit = 2 if dtype is torch.bool else 256
    raw = torch.randint(limit, [count * dtype.itemsize], dtype=torch.uint8, generator=generator)
    return raw.view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)


def same_bits(actual, expected):
    import torch

    def raw(tensor):
        return (
            torch.empty(tensor.numel(), dtype=tensor.dtype)
            .copy_(tensor.flatten())
            .view(torch.uint8)
        )

    alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return alike and (actual.numel() == 0 or torch.equal(raw(actual), raw(expected)))


@contextlib.contextmanager
def started(command, **environment):
    """A process with its input and output on pipes. A str is Python source."""
    if isinstance(command, str):
        command = [sys.executable, "-u", "-c", textwrap.dedent(command)]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FERRY_")}
    with subprocess.Popen(
        command,
        env=inherited | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process, quiet=True):
    """Waits for a clean exit."""
    output, errors = process.communicate(timeout=3 * PATIENCE)
    assert process.returncode == 0 and not (quiet and errors), (process.returncode, output, errors)
    return output


def run(command, **environment):
    with started(command, **environment) as process:
        return output_of(process)
