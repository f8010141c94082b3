"""Daemons that elect their coordinator through a real etcd."""

import contextlib
import json
import os

import numpy as np
import pytest

import tensorferry as ferry
from daemons import Fleet
from etcd_servers import Etcd
from harness import PATIENCE, Job, eventually, frozen, in_threads
from network import Network
from operator_tools import command, findings, metrics
from stored_versions import problems

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make namespaces")


@contextlib.contextmanager
def elected(count=3, peer_timeout=2, saves=False, etcd_count=1):
    flags = f"--peer_timeout={peer_timeout}s", "--metrics=127.0.0.1:0"
    with Etcd(etcd_count) as etcd, Fleet(count, *flags, saves=saves, etcd=etcd.join) as fleet:
        assert fleet.leader() is fleet[0]
        yield etcd, fleet


@contextlib.contextmanager
def on_a_network():
    """Hosts 0 to 2 have the daemons, and host 3 has etcd."""
    with Network(4) as network, Etcd(hosts=network.fleet_hosts[3:]) as etcd:
        flags = "--peer_timeout=2s", "--etcd_plaintext"
        with Fleet(3, *flags, saves=True, hosts=network.fleet_hosts, etcd=etcd.join) as fleet:
            assert fleet.leader() is fleet[0]
            yield network, fleet


def cut(network, host, others):
    network.cuts += [route for other in others for route in [(host, other), (other, host)]]


def publish(daemon, version, model="m", **options):
    with daemon.connect() as client:
        state = {"w": np.full(1000, version)}
        return client.publish(model, state, version, run="job", **options).wait(PATIENCE)


def fetch(daemon, model="m", **options):
    with daemon.connect() as client, client.fetch(model, timeout=PATIENCE, **options) as got:
        assert (np.asarray(got.tensors["w"]) == got.version).all()
        return got.version


def listed(daemon, model="m"):
    with daemon.connect() as client:
        return sorted(info.version for info in client.versions(model))


def folders(daemon):
    return sorted(path.name for path in daemon.state_dir.glob("**/version-*"))


def term_in(etcd):
    return json.loads(etcd.ctl("get", "--print-value-only", "/tensorferry/rl/leader"))


def assert_work_goes_on(fleet, nodes, version, last_serial):
    committed = publish(fleet[nodes[0]], version)
    assert committed.serial > last_serial
    with Job(fleet, nodes) as job:
        job.assert_usable()
    assert fetch(fleet[nodes[-1]], newer_than=last_serial) == version
    return committed.serial


@pytest.mark.parametrize("fault", ["killed", "frozen", "terminated"])
def test_joins_and_commits_go_on_without_the_leader(fault):
    with elected() as (etcd, fleet), Job(fleet, [1, 2], name="old") as running:
        serial = publish(fleet[1], 1).serial
        with contextlib.ExitStack() as lasting:
            if fault == "frozen":
                lasting.enter_context(frozen(fleet[0].pid))
            else:
                fleet[0].kill() if fault == "killed" else fleet[0].stop()
            serial = assert_work_goes_on(fleet, [1, 2], 2, serial)
            assert term_in(etcd)["leader_address"] == fleet.leader(fleet[1:]).tcp_address
            assert listed(fleet[2]) == [1, 2]
            running.assert_usable()
            with fleet[1].connect() as client, pytest.raises(ferry.AlreadyExists):
                client.group("old", 0, 1)
        if fault != "frozen":
            fleet[0].kill()
            fleet[0].start()
        assert fleet.leader() is not fleet[0]
        assert_work_goes_on(fleet, [0, 1], 3, serial)


def test_a_group_shrinks_around_a_dead_leaders_rank():
    with elected() as (_, fleet), Job(fleet, [0, 1, 2]) as job:
        fleet[0].kill()
        smaller = in_threads(lambda group: group.shrink(timeout=PATIENCE), job.groups[1:])
        assert [list(group.former_ranks) for group in smaller] == [[1, 2]] * 2


@needs_root
@pytest.mark.parametrize("others", [[1, 2, 3], [1, 2]], ids=["from all", "but not from etcd"])
def test_a_leader_that_is_cut_off_commits_and_erases_nothing(others):
    with on_a_network() as (network, fleet), fleet[0].connect() as stranded:
        stranded.wait_for_disk("m", (first := publish(fleet[0], 1, keep=1)).version)
        before = folders(fleet[0])
        cut(network, 0, others)
        serial = publish(fleet[1], 1, "other").serial
        assert serial > first.serial

        task = stranded.publish("m", {"w": np.full(1000, 2)}, 2, run="job", keep=1)
        for change in lambda: stranded.drop("m"), lambda: stranded.tag("m", "best", 1):
            with pytest.raises(ferry.Unavailable):
                change()
        with pytest.raises((ferry.Unavailable, ferry.Timeout)):
            stranded.group("g", 0, 1, timeout=1)
        assert not task.done() and folders(fleet[0]) == before != []
        assert fetch(fleet[0]) == 1

        network.cuts.clear()
        assert task.wait(PATIENCE).serial > serial
        assert fetch(fleet[2]) == 2


@needs_root
def test_a_member_that_is_cut_off_from_the_leader_alone_starts_no_election():
    with on_a_network() as (network, fleet):
        cut(network, 2, [0])
        eventually(lambda: "coordinator at" in fleet[2].log.rpartition("joined")[2])
        assert fleet.leader(fleet[:2]) is fleet[0]
        assert_work_goes_on(fleet, [0, 1], 1, 0)
        network.cuts.clear()
        assert fleet.leader() is fleet[0] and fleet[2].status()["election"]["term"] == "1"


def test_a_daemon_that_leads_again_keeps_its_earlier_versions():
    with elected(2, saves=True) as (_, fleet):
        with fleet[0].connect() as client:
            client.wait_for_disk("m", publish(fleet[0], 1, keep=3).version)
        with frozen(fleet[0].pid):
            publish(fleet[1], 2, keep=3)
        assert fleet.leader() is fleet[1]
        fleet[1].restart()
        with frozen(fleet[1].pid):
            publish(fleet[0], 3, keep=3)
        fleet.leader()
        assert [fetch(fleet[1], version=1), fetch(fleet[1])] == [1, 3]


def test_drops_and_tags_hold_when_only_etcd_remembers_them():
    with elected(saves=True) as (_, fleet):
        with fleet[0].connect() as client:
            for version in 1, 2:
                client.wait_for_disk("m", publish(fleet[2], version).version)
            client.tag("m", "best", 1)
            client.tag("m", "worst", 1)
            fleet[2].kill()
            fleet.leader(fleet[:2])
            client.drop("m", 2)
            client.untag("m", "worst")
        for daemon in fleet[:2]:
            daemon.kill()
        fleet[2].start()
        fleet.leader(fleet[2:])
        eventually(lambda: listed(fleet[2]) == [1] and len(folders(fleet[2])) == 1)
        for version in 3, 4, 5:
            publish(fleet[2], version)
        assert fetch(fleet[2], tag="best") == 1
        with pytest.raises(ferry.NotFound):
            fetch(fleet[2], tag="worst")


def test_a_drop_names_the_old_leader_while_it_may_serve_its_copy():
    with elected() as (_, fleet):
        publish(fleet[1], 1)
        fetch(fleet[0])
        with frozen(fleet[0].pid), fleet[1].connect() as client:
            publish(fleet[1], 2)
            with pytest.raises(ferry.Unavailable, match="has not reached node 'node0'"):
                client.drop("m", 1)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_drop_holds_for_a_version_that_only_the_lost_leader_knew(is_killed):
    with elected(saves=True) as (_, fleet), fleet[1].connect() as client:
        for version in 7, 8:
            client.wait_for_disk("m", publish(fleet[0], version).version)
        client.tag("m", "best", 8)
        with contextlib.ExitStack() as while_lost:
            if is_killed:
                fleet[0].kill()
                while_lost.callback(fleet[0].start)
            else:
                while_lost.enter_context(frozen(fleet[0].pid))
            fleet.leader(fleet[1:])
            with pytest.raises(ferry.NotFound if is_killed else ferry.Unavailable):
                client.drop("m", 8)
        eventually(lambda: "older than a drop" in problems(fleet[0]))
        eventually(lambda: listed(fleet[1]) == [7])
        assert [fetch(daemon) for daemon in fleet] == [7] * 3
        with pytest.raises(ferry.NotFound):
            client.untag("m", "best")


def test_serials_start_above_what_etcd_has_reserved():
    far_ahead = 9 * 10**15  # As if an earlier leader's clock had been 200 years fast.
    with Etcd() as etcd:
        etcd.ctl("put", "/tensorferry/rl/ledger/0", json.dumps({"reserved_serial": far_ahead}))
        with Fleet(1, etcd=etcd.join) as fleet:
            first = publish(fleet[0], 1).serial
            fleet.restart()
            assert far_ahead < first < publish(fleet[0], 2).serial


def test_losing_etcd_stops_only_elections():
    with elected(4, peer_timeout=4) as (etcd, fleet):
        serial = publish(fleet[1], 1).serial
        etcd.kill()
        eventually(lambda: all(metrics(daemon)["etcd_up"] == 0 for daemon in fleet))
        fleet[3].restart()
        assert fleet.leader() is fleet[0]
        serial = assert_work_goes_on(fleet, [3, 2], 2, serial)
        with fleet[2].connect() as client:
            client.tag("m", "best", 2)
            client.drop("m", 1)
        assert "PROBLEM: etcd: " + etcd[0].endpoint in command(fleet[0], "status")
        assert "no other daemon can take over" in findings(fleet[1], exit_code=1)["etcd"][0]

        etcd.start()
        eventually(lambda: '"tag":"best"' in etcd.ctl("get", "--prefix", "/tensorferry/rl/ledger/"))
        assert term_in(etcd)["number"] == "1"
        etcd.kill()
        fleet[0].kill()
        with fleet[1].connect() as client:
            task = client.publish("m", {"w": np.full(1000, 3)}, 3, run="job")
            assert fetch(fleet[2]) == 2 and not task.done()
            etcd.start()
            assert task.wait(PATIENCE).serial > serial


def test_a_former_leader_that_restarts_is_invited_back_without_etcd():
    with elected() as (etcd, fleet):
        fleet[0].kill()
        publish(fleet[1], 1)
        leader = fleet.leader(fleet[1:])
        etcd.kill()
        fleet[0].start()
        assert fleet.leader() is leader


def test_one_of_three_etcd_members_may_be_down():
    with elected(etcd_count=3) as (etcd, fleet):
        serial = publish(fleet[1], 1).serial
        with frozen(etcd[0].pid):
            fleet[0].kill()
            assert_work_goes_on(fleet, [1, 2], 2, serial)
            levels = [line.split()[0] for line in findings(fleet[1])["etcd"]]
            assert levels[:3] == ["WARNING", "OK", "OK"]


def test_an_etcd_that_has_lost_its_keys_learns_the_drops_again():
    with elected(2) as (etcd, fleet):
        serial = publish(fleet[1], 1).serial
        with fleet[1].connect() as client:
            client.drop("m")
        etcd.wipe()
        eventually(lambda: '"drop"' in etcd.ctl("get", "--prefix", "/tensorferry/rl/ledger/"))
        assert_work_goes_on(fleet, [0, 1], 2, serial)


def test_status_doctor_and_metrics_show_the_leader_and_etcd():
    with elected(2) as (etcd, fleet):
        shown = command(fleet[1], "status")
        assert f"leader   'node0' at {fleet[0].tcp_address}, in term 1\n" in shown
        assert f"etcd     {etcd.join}\n" in shown and "PROBLEM" not in shown
        found = findings(fleet[1])
        assert found["cluster"] == ["OK 2 nodes, coordinated by 'node0', the leader in term 1"]
        assert found["etcd"] == [f"OK {etcd[0].endpoint} answers, and has a quorum"]
        assert [metrics(fleet[1])[name] for name in ["etcd_up", "election_term"]] == [1, 1]


def test_two_clusters_share_one_etcd():
    with elected(1) as (etcd, first), Fleet(1, etcd=etcd.join + "2") as second:
        publish(first[0], 1)
        publish(second[0], 2)
        assert [listed(first[0]), listed(second[0])] == [[1], [2]]


def test_a_frozen_coordinator_does_not_hold_every_cached_fetch_up():
    with Fleet(3, "--peer_timeout=2s") as fleet:
        publish(fleet[1], 1)
        fetch(fleet[2])
        with frozen(fleet[0].pid):
            left = iter(range(PATIENCE))  # At a peer timeout each, these would miss the deadline.
            eventually(lambda: fetch(fleet[2]) == 1 and next(left, None) is None)
        serial = publish(fleet[1], 2).serial
        assert fetch(fleet[2], newer_than=serial - 1) == 2
