"""Daemons on hosts of their own, which reach each other by interface, name or IPv6."""

import os
import re
import subprocess

import numpy as np
import pytest

from daemons import Daemon, Fleet
from harness import DAEMON, MIB, PATIENCE, Job, eventually
from network import Network
from operator_tools import command, findings, metrics
from wire import Stub

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make namespaces")


@pytest.fixture
def network():
    with Network(2) as made:
        yield made


@pytest.fixture
def start(network, folder, stack):
    """Starts a daemon on host 0 or 1, which are also known as alpha and beta."""
    (folder / "hosts").write_text("10.0.0.1 alpha\n10.0.0.2 beta\n")
    with_names = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"']

    def start_daemon(host, listen, *flags, port=7070):
        def launch(words, **options):
            return network.hosts[host].launch([*with_names, folder / "hosts", *words], **options)

        daemon = Daemon(folder, f"node{host}", ["--insecure", *flags], launch=launch)
        daemon.tcp_address = f"{listen}:{port}"  # No one else is in its namespace.
        stack.callback(daemon.kill)
        daemon.start()
        return daemon

    return start_daemon


class Pair(list):
    @property
    def addresses(self):
        return [daemon.address for daemon in self]


@needs_root
@pytest.mark.parametrize(
    "listen, advertise, expected",
    [
        (["0.0.0.0"] * 2, ["wire"] * 2, ["10.0.0.1", "10.0.0.2"]),
        (["[::]"] * 2, ["wire"] * 2, ["10.0.0.1", "10.0.0.2"]),
        (["0.0.0.0", "beta"], ["alpha", None], ["alpha", "beta"]),
        (["[::]", "[fd00::2]"], ["fd00::1", "wire"], ["[fd00::1]", "[fd00::2]"]),
    ],
)
def test_daemons_meet_in_any_order_where_they_advertise(start, listen, advertise, expected):
    def start_node(host):
        flags = [f"--advertise={advertise[host]}"] * bool(advertise[host])
        return start(host, listen[host], f"--join={expected[0]}:7070", *flags)

    member = start_node(1)
    pair = Pair([start_node(0), member])
    eventually(lambda: len(member.status()["members"]) == 2)
    assert [one["address"] for one in member.status()["members"]] == [f"{e}:7070" for e in expected]
    with Job(pair, [0, 1]) as job:
        job.assert_usable()
        job.clients[0].publish("m", {"w": np.arange(MIB)}, 1, 0, 1).wait(PATIENCE)
        with job.clients[1].fetch("m") as got:
            assert (np.asarray(got.tensors["w"]) == np.arange(MIB)).all()
    found = findings(member)
    assert "NCCL_SOCKET_IFNAME '=wire'" in found["tcp"][0] and found["peer"][0].startswith("OK")


@needs_root
@pytest.mark.parametrize("offender", [0, 1])
@pytest.mark.parametrize("loopback", ["lo", "127.0.0.1"])
def test_a_loopback_address_is_refused_to_another_host(start, offender, loopback):
    flags = [f"--advertise={loopback if host == offender else 'wire'}" for host in range(2)]
    coordinator = start(0, "0.0.0.0", flags[0])
    with pytest.raises(AssertionError, match=f"'node{offender}' advertises.*loopback.*--advertise"):
        start(1, "0.0.0.0", flags[1], "--join=10.0.0.1:7070")
    assert len(coordinator.status()["members"]) == 1


@needs_root
def test_a_daemon_that_the_coordinator_cannot_reach_says_so(network, start):
    start(0, "10.0.0.1", "--peer_timeout=1s")
    network.only_port = 7070
    member = start(1, "10.0.0.2", "--join=10.0.0.1:7070", port=7072)
    shown = command(member, "status")
    assert re.search(
        "PROBLEM: .*not been admitted: .*cannot reach node 'node1'.*--advertise", shown
    )
    assert re.search("node1 +10.0.0.2:7072 +serving", shown)


@needs_root
def test_doctor_finds_a_firewall_that_lets_only_grpc_through(network, start):
    start(0, "10.0.0.1")
    member = start(1, "10.0.0.2", "--join=10.0.0.1:7070")
    network.only_port = 7070
    (peer,) = findings(member, exit_code=1)["peer"]
    assert peer.startswith("PROBLEM 'node0'") and "not on the ports of Gloo and NCCL" in peer


@pytest.mark.parametrize(
    "flags, phrase",
    [
        (["--listen=127.0.0.1:0", "--advertise=192.0.2.1"], "from: lo 127.0.0.1"),
        (["--listen=127.0.0.1:0", "--advertise=127.0.0.2"], "does not serve"),
        (["--listen=127.0.0.1:0", "--advertise=node:1"], "with no port"),
        (["--log_format=xml"], "write text or json"),
        (["--log_level=loud"], "write debug, info, warning or error"),
        (["--grace_period=20"], "30s"),
        (["--metrics=7071"], "HOST:PORT"),
    ],
)
def test_a_bad_flag_is_refused_with_the_valid_forms(folder, flags, phrase):
    words = [DAEMON, f"--socket={folder}/s", "--insecure", *flags]
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 2 and phrase in done.stderr, done.stderr
    assert flags[-1].partition("=")[0] in done.stderr


@pytest.mark.parametrize("host", ["localhost", "[::1]"])
def test_metrics_are_served_at_a_name_or_on_ipv6(host):
    with Fleet(1, f"--metrics={host}:0") as fleet:
        assert metrics(fleet[0])["cluster_members"] == 1


def test_another_protocol_version_is_refused_by_name():
    with Fleet(1) as fleet, Stub(fleet[0].tcp_address, fleet.token) as stub:
        join = {"member": {"id": 1, "name": "old", "address": "127.0.0.1:1"}}
        text = stub.call("Peer.Call", protocol_version=1, join=join).error.message
        assert "node 'node0' runs ferryd" in text and "and not 1; run one release" in text
        assert len(fleet[0].status()["members"]) == 1
