"""Times Python's calls beside C++'s.

The argument is the path of call_latency. docs/performance.md gives the method.
"""

import os
import subprocess
import sys
import time
from statistics import median

import numpy as np
import torch

import tensorferry as ferry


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


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    cores = len(os.sched_getaffinity(0))
    print(f"# tensorferry {ferry.__version__}, PyTorch {torch.__version__}, {cores} cores")
    with ferry.LocalCluster() as cluster:
        compare_with_cpp(cluster.addresses[0], sys.argv[1])
