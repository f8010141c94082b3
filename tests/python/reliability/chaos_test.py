"""Faults of the network, in namespaces of the tests' own."""

import os
import sys

import pytest

import tensorferry as ferry
from daemons import Fleet
from harness import Job, assert_error, eventually, in_threads, output_of, started
from network import Network

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make namespaces")


def test_a_short_run_of_chaos():
    with started([sys.executable, "tests/chaos/chaos.py", "--faults=25"]) as process:
        output = output_of(process, quiet=False)
    assert "no wrong byte" in output and "1 blackout" in output and "partition" in output


def test_a_short_run_of_chaos_with_elections():
    command = [sys.executable, "tests/chaos/chaos.py", "--faults=12", "--etcd"]
    with started(command, FERRY_TEST_ETCD=os.environ["FERRY_TEST_ETCD"]) as process:
        output = output_of(process, quiet=False)
    assert "no wrong byte" in output and "_leader" in output and "_etcd" in output


def test_a_partition_is_named_on_both_sides_and_only_one_goes_on():
    with Network(3) as network:
        with Fleet(3, "--peer_timeout=1s", hosts=network.fleet_hosts) as fleet:
            with Job(fleet, [1, 2]) as job, Job(fleet, [0, 1]) as bystanders:
                network.cuts += [(1, 2), (2, 1)]
                for other, error in zip([1, 0], job.errors(ferry.Group.barrier), strict=True):
                    assert_error(error, ferry.PeerLost, f"node 'node{other + 1}'", ranks=[other])
                bystanders.assert_usable()

                def size_after_shrink(group):
                    try:
                        return group.shrink()
                    except ferry.PeerLost:
                        return None

                smaller = [g for g in in_threads(size_after_shrink, job.groups) if g is not None]
                assert [group.size for group in smaller] == [1]

            with Job(fleet, [1, 1], name="g") as cut_off:
                network.cuts[:] = [(0, 1), (1, 0)]
                eventually(lambda: len(fleet[0].status()["members"]) == 2)
                cut_off.assert_usable()
                network.cuts.clear()
                eventually(lambda: fleet[0].status()["directory_entry_count"] == "1")
                with pytest.raises(ferry.AlreadyExists):
                    fleet[2].connect().group("g", 0, 1)
