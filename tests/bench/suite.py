"""Runs Tensorferry and its peers on the same work. docs/performance.md gives the method."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import report
from rows import Row
from settings import Settings

import tensorferry as ferry
from network import Namespace

HERE = Path(__file__).parent
CORES = len(os.sched_getaffinity(0))


def own_bytes(pid):
    """What a daemon has in memory, without the tensors, which are shared."""
    fields = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return 1024 * sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssFile"))


def under_mpirun(nodes):
    mpi = {
        "pml": "ob1",
        "btl": "self,vader" if nodes[-1] == 0 else "self,tcp",
        "btl_tcp_if_include": "lo",
        "oob_tcp_if_include": "lo",
        "mpi_yield_when_idle": str(int(len(nodes) > CORES)),
    }
    command = ["mpirun", "-n", str(len(nodes)), "--oversubscribe", "--bind-to", "none"]
    command += ["--allow-run-as-root", *(w for pair in mpi.items() for w in ("--mca", *pair))]
    return [*command, sys.executable, "-m", "mpi4py", HERE / "collectives_bench.py"]


class Suite:
    def __init__(self, options):
        self.options, self.rows, self.peak_own_bytes = options, [], 0

    def collectives(self):
        for nodes in [0, 0], [0, 0, 0, 0], [0, 1], [0, 0, 1, 1]:
            self.run(under_mpirun(nodes), nodes)
        self.run_encrypted([*under_mpirun([0, 1]), "encrypted"], [0, 1])

    def kernels(self):
        self.run([sys.executable, HERE / "kernels_bench.py"], [0])

    def weights(self):
        script = [sys.executable, HERE / "weights_bench.py"]
        for nodes in [0, 0, 0, 0], [0, 0, 1, 1]:
            for rows in "small", "publisher", "large":
                self.run([*script, rows], nodes)
        gigabit = "tc qdisc add dev lo root tbf rate 1gbit burst 256k latency 50ms"
        self.run_in_namespace(gigabit, [*script, "delta"], [0, 0, 1, 1])

    def checkpoints(self):
        self.run([sys.executable, HERE / "checkpoint_bench.py"], [0, 0])

    def network(self):
        command = [sys.executable, HERE / "weights_bench.py", "encrypted"]
        if self.run_encrypted(command, [0, 0, 1, 1]):
            self.run([sys.executable, HERE / "network_bench.py"], [0])

    def run_encrypted(self, command, nodes):
        """Daemons encrypt on any address but a loopback one."""
        address = "ip address add 10.0.0.1/32 dev lo"
        return self.run_in_namespace(address, command, nodes, "--listen=10.0.0.1:0")

    def run_in_namespace(self, set_up, command, nodes, *flags):
        """Returns whether it could."""
        if os.geteuid() != 0:
            print("# left out: the rows in network namespaces, which need root")
            return False
        with contextlib.closing(Namespace()) as namespace:
            for words in "ip link set lo up", set_up:
                namespace.call(subprocess.run, words.split(), check=True)
            namespace.call(self.run, command, nodes, *flags)
        return True

    def run(self, command, nodes, *flags):
        """`nodes` is by rank. Each run has daemons of its own."""
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with (
            ferry.LocalCluster(
                nodes[-1] + 1, [f"--memory_limit={memory * 3 // 4}", *flags]
            ) as cluster,
            tempfile.TemporaryDirectory(dir="/dev/shm") as scratch,
            self.watching(cluster.pids),
        ):
            addresses = [cluster.addresses[node] for node in nodes]
            settings = Settings(addresses, scratch, self.options.quick, self.options.only)
            environment = {**os.environ, **settings.as_environment(), "GLOO_SOCKET_IFNAME": "lo"}
            with subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, text=True
            ) as run:
                for line in run.stdout:
                    if line.startswith("row "):
                        self.rows.append(Row.parse(json.loads(line[4:])))
                        print(report.one_line(self.rows[-1]), flush=True)
            if run.returncode != 0:
                sys.exit(f"{' '.join(map(str, command[-2:]))} has failed")

    @contextlib.contextmanager
    def watching(self, pids):
        def watch():
            while not over.wait(0.05):
                self.peak_own_bytes = max(self.peak_own_bytes, *map(own_bytes, pids))

        over, watcher = threading.Event(), threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()


def describe_machine():
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in lines}
    flags = cpu.get("flags", "").split()
    mpi = subprocess.run(["mpirun", "--version"], capture_output=True, text=True, check=True)
    return {
        "processor": cpu.get("model name", os.uname().machine),
        "cores": CORES,
        "vectors": "AVX-512" if "avx512bw" in flags else "AVX2" if "avx2" in flags else "other",
        "tensorferry": ferry.__version__,
        "PyTorch": version("torch"),
        "Open MPI": mpi.stdout.splitlines()[0].split()[-1],
    }


def main():
    parts = ["collectives", "kernels", "weights", "checkpoints", "network"]
    parser = argparse.ArgumentParser("./dev bench", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; default all"
    )
    parser.add_argument("--only", default="", metavar="PATTERN", help="the rows to run, by name")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it all runs")
    parser.add_argument("--out", type=Path, default=HERE.parents[1] / ".dev/bench", help="a folder")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{unknown.pop()!r} is not a part; choose from {', '.join(parts)}")

    suite, machine = Suite(options), describe_machine()
    print("#", ", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    for part in options.parts or parts:
        getattr(suite, part)()
    results = {"machine": machine, "quick": options.quick, "peak_own_bytes": suite.peak_own_bytes}
    options.out.mkdir(parents=True, exist_ok=True)
    rows = [asdict(row) for row in suite.rows]
    (options.out / "results.json").write_text(json.dumps(results | {"rows": rows}, indent=1))
    (options.out / "table.md").write_text(report.tables(suite.rows, CORES))
    report.draw(suite.rows, machine, options.out / "speed.svg")
    verdict = "meets" if suite.peak_own_bytes < 256e6 else "misses"
    print(f"# a daemon's own memory peaked at {suite.peak_own_bytes / 1e6:.0f} MB: {verdict} 256")
    print(f"# wrote table.md, results.json and speed.svg in {options.out}")


if __name__ == "__main__":
    main()
