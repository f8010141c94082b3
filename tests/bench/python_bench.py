"""Times Python's calls beside C++'s, and the torch.distributed backend beside Gloo.

The argument is the path of call_latency. docs/performance.md gives the method.
"""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

import numpy as np
import torch
import torch.distributed as dist

import tensorferry as ferry
import tensorferry.torch

MIB = 1 << 20


def microseconds(call):
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def compare_with_cpp(address, program):
    client = ferry.connect(address)
    group = client.group("python", 0, 1)

    def gather(make):
        out, x = make(256), make(256)
        return lambda: group.all_gather(out, x)

    cases = [
        ("barrier", "barrier", group.barrier),
        ("all_gather, ferry.Tensor", "tensors", gather(lambda n: client.zeros(n, "float32"))),
        ("all_gather, NumPy", "arrays", gather(lambda n: np.zeros(n, np.float32))),
        ("all_gather, PyTorch", "arrays", gather(torch.zeros)),
    ]
    print(f"# {'call of 1 KiB':26} {'C++ us':>8} {'Python us':>10} {'added us':>9}  goal")
    with subprocess.Popen(
        [program],
        env={"FERRY_ADDRESS": address},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as cpp:
        for label, case, call in cases:
            theirs, ours = [], []
            for _ in range(100):
                print(case, 100, file=cpp.stdin, flush=True)
                theirs += map(float, cpp.stdout.readline().split())
                ours += [microseconds(call) for _ in range(100)]
            added = median(ours) - median(theirs)
            print(f"  {label:26} {median(theirs):8.1f} {median(ours):10.1f} {added:9.1f}  < 20")


def prepare(op, size):
    """Returns the call, which takes a group, its output, and what that should then hold."""
    ranks, count = dist.get_world_size(), size // 4
    inputs = torch.arange(count, dtype=torch.float32) % 1000 + torch.arange(ranks)[:, None]
    x = inputs[dist.get_rank()].clone()
    if op == "all_reduce":
        return lambda group: dist.all_reduce(x, dist.ReduceOp.MAX, group), x, inputs[-1]
    out = torch.empty(ranks, count)
    if op == "all_gather":
        return lambda group: dist.all_gather(list(out), x, group), out, inputs
    return lambda group: dist.all_gather_into_tensor(out.view(-1), x, group), out, inputs


def time_as_rank(rank, addresses, store):
    torch.set_num_threads(1)  # As torchrun does.
    os.environ.update(FERRY_ADDRESS=addresses[rank], GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=len(addresses))
    groups, nodes = [dist.group.WORLD, dist.new_group(backend="ferry")], len(set(addresses))
    for op, size in [
        ("all_gather", 16 * MIB),
        ("all_gather_into_tensor", 16 * MIB),
        ("all_reduce", 16 * MIB),
        ("all_reduce", 1024),
    ]:
        times, wrong = torch.zeros(2, 23), torch.zeros(())
        for turn in range(times.shape[1]):
            for index, group in enumerate(groups):
                call, out, expected = prepare(op, size)
                if op != "all_reduce":
                    out.zero_()
                dist.barrier()
                times[index, turn] = microseconds(lambda call=call, group=group: call(group))
                dist.barrier()
                wrong += (out != expected).sum()
        dist.all_reduce(times, dist.ReduceOp.MAX)
        dist.all_reduce(wrong)
        gloo, ours = (times[:, 2:].median(1).values / 1000).tolist()
        goal = (3 if nodes == 1 else 1.5) if "gather" in op else ""
        if rank == 0:
            print(
                f"  {op:24} {size // 1024:7} {len(addresses):6} {nodes:6} {gloo:8.2f} {ours:9.2f}"
                f" {gloo / ours:8.2f} {goal:>5} {wrong:7.0f}",
                flush=True,
            )
        assert wrong == 0
    dist.destroy_process_group()


def compare_with_gloo(cluster):
    print(f"# {'op':24} {'KiB':>7}  ranks  nodes  Gloo ms  ferry ms  speedup  goal  #wrong")
    for nodes in [0, 0], [0, 0, 0, 0], [0, 1], [0, 0, 1, 1]:
        with tempfile.TemporaryDirectory() as folder:
            arguments = [cluster.addresses[node] for node in nodes], f"{folder}/store"
            torch.multiprocessing.spawn(time_as_rank, arguments, len(nodes))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    cores = len(os.sched_getaffinity(0))
    print(f"# tensorferry {ferry.__version__}, PyTorch {torch.__version__}, {cores} cores")
    with ferry.LocalCluster(nodes=2) as cluster:
        compare_with_cpp(cluster.addresses[0], sys.argv[1])
        compare_with_gloo(cluster)
