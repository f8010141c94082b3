"""Runs PyTorch's own tests for backends, from the installed wheel, on the backend "ferry".

They are those that PyTorch runs for Gloo on a CPU. One that fails or is skipped is run again on
Gloo, and counts as failed if Gloo passes it.
"""

import argparse
import collections
import contextlib
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import unittest

import tensorferry as ferry
import tensorferry.torch

# These match an error's text against Gloo's. They run with any text accepted.
WORDING = {
    "test_monitored_barrier_failure_order",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_rank_0_timeout",
    "test_monitored_barrier_gloo_subgroup",
    "test_monitored_barrier_wait_all_ranks",
}
# It expects the backend's name in DDP's log, where PyTorch calls all but its own "custom".
NAMING = "test_ddp_logging_data_cpu"


class LikeGloo(str):
    """A backend's name that takes the suite's branches for Gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in ("gloo", str(self))


def load_suite(world_size):
    """The suite chooses its tests when it is imported, by the backend in the environment."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(world_size), GLOO_SOCKET_IFNAME="lo")
    suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    suite.PROFILING_SUPPORTED_BACKENDS.append("ferry")
    suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("ferry")

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # Spawned ranks would each take seconds to import PyTorch.
            self._start_processes(multiprocessing.get_context("fork").Process)

        def assertRaisesRegex(self, kind, pattern, *args, **kwargs):
            is_waived = self._testMethodName in WORDING
            return super().assertRaisesRegex(kind, "" if is_waived else pattern, *args, **kwargs)

        def assertEqual(self, first, second, *args, **kwargs):
            if self._testMethodName == NAMING and first == "custom":
                first = "ferry"
            return super().assertEqual(first, second, *args, **kwargs)

    return suite, Case


@contextlib.contextmanager
def output_to(file):
    saved = [os.dup(descriptor) for descriptor in (1, 2)]
    for descriptor in 1, 2:
        os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, original in enumerate(saved, 1):
            os.dup2(original, descriptor)
            os.close(original)


def run(suite, case, backend):
    """Returns "passed", "skipped" or "failed", and the failure's text."""
    suite.BACKEND = LikeGloo(backend)
    result = unittest.TestResult()
    with tempfile.TemporaryFile() as noise, output_to(noise):
        case.run(result)
    if problems := result.errors + result.failures:
        return "failed", problems[0][1]
    return ("skipped", result.skipped[0][1]) if result.skipped else ("passed", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the tests' names")
    parser.add_argument("--ranks", type=int, required=True)
    options = parser.parse_args()
    suite, case = load_suite(options.ranks)
    case.setUpClass()
    names = unittest.defaultTestLoader.getTestCaseNames(case)
    counts = collections.Counter()
    with ferry.LocalCluster() as cluster:
        os.environ["FERRY_ADDRESS"] = cluster.addresses[0]
        for name in filter(re.compile(options.pattern).search, names):
            outcome, text = run(suite, case(name), "ferry")
            if outcome != "passed":
                on_gloo = run(suite, case(name), "gloo")[0]
                outcome = "failed" if on_gloo == "passed" else f"{outcome}, and {on_gloo} on Gloo"
            elif outcome == "passed" and name in (*WORDING, NAMING):
                outcome = "passed but for wording"
            counts[outcome] += 1
            print(f"{name}: {outcome}", text, flush=True)
    print("; ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    sys.exit(counts["failed"] > 0 or counts["passed"] == 0)


if __name__ == "__main__":
    main()
