"""Metrics, logs, and the commands status, trace and doctor."""

import contextlib
import json
import os
import re
import resource
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorferry as ferry
from daemons import Daemon, Fleet
from harness import MIB, PATIENCE, Job, eventually, frozen, in_threads
from operator_tools import command, events, findings, metrics, scrape


@pytest.fixture
def fleet():
    with Fleet(2, "--metrics=127.0.0.1:0", "--memory_limit=256M", "--log_format=json") as running:
        yield running


def promtool(*words, text=""):
    done = subprocess.run(
        [os.environ["FERRY_TEST_PROMTOOL"], *words], input=text, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def groups_of(daemon):
    return json.loads(command(daemon, "status", "--json"))["cluster"]["groups"]


def test_metrics_count_ops_bytes_errors_and_memory(fleet):
    with Job(fleet, [0, 1]) as job:
        for _ in range(3):
            job.run(lambda group: group.broadcast(np.zeros(MIB, np.uint8), root=0))
        job.errors(lambda group: group.all_reduce(np.zeros(1 + group.rank)))
        held = job.clients[0].empty([100 * MIB], "uint8")
        sender, receiver = metrics(fleet[0]), metrics(fleet[1])
        held.free()
    assert sender['ops_total{op="broadcast"}'] == 3
    assert sender['op_bytes_total{op="broadcast"}'] == 3 * MIB
    assert sender['op_duration_seconds_count{op="broadcast"}'] == 3
    assert 0 < sender['op_duration_seconds_sum{op="broadcast"}'] < PATIENCE
    assert sender['errors_total{error="Mismatch"}'] == 1
    assert sender['errors_total{error="PeerLost"}'] == 0
    assert sender['sent_bytes_total{peer="node1",purpose="groups"}'] // MIB == 3
    assert 0 < receiver['sent_bytes_total{peer="node0",purpose="groups"}'] < MIB / 10
    assert sender['memory_used_bytes{device="cpu"}'] // (10 * MIB) == 10
    assert sender['memory_limit_bytes{device="cpu"}'] == 256 * MIB
    assert (receiver["coordinator_up"], receiver["cluster_members"]) == (1, 2)

    fleet[0].kill()
    assert metrics(fleet[1])["coordinator_up"] == 0


def test_metrics_and_status_show_a_reader_that_lags(fleet):
    with fleet[0].connect() as trainer, fleet[1].connect() as reader:
        trainer.publish("m", {"w": np.ones(MIB, np.uint8)}, 10, 0, 1).wait(PATIENCE)
        reader.fetch("m").close()
        lag = 'weights_version_lag{job_namespace="",model="m"}'
        assert metrics(fleet[1])[lag] == 0
        assert metrics(fleet[0])['sent_bytes_total{peer="node1",purpose="weights"}'] // MIB == 1
        trainer.publish("m", {"w": np.ones(MIB, np.uint8)}, 13, 0, 1).wait(PATIENCE)
        reader.prefetch("m").wait(PATIENCE)
        with fleet[1].connect() as faster:
            faster.fetch("m")
            assert metrics(fleet[1])[lag] == 3
        eventually(lambda: len(trainer.readers("m")) == 1)
        for daemon in fleet:
            shown = command(daemon, "status")
            assert shown.count("model    'm': version 13, 1 MiB, in memory, 2 kept") == 1
            assert "on 'node1' has version 10, with a lag of 3" in shown
            assert "0 of 1 readers have applied it" in shown
        reader.fetch("m").close()
        assert metrics(fleet[1])[lag] == 0
        reader.close()
        eventually(lambda: lag not in metrics(fleet[1]))


def test_status_remembers_a_lost_node_until_it_returns(fleet):
    fleet[1].kill()
    eventually(lambda: re.search("LOST +'node1', .*s ago: the conn", command(fleet[0], "status")))
    fleet[1].start()
    assert "LOST" not in command(fleet[0], "status")


def test_a_daemon_that_is_full_is_alive_but_not_ready(fleet, stack):
    fleet[0].limit(resource.RLIMIT_NOFILE, 64)
    with pytest.raises(ferry.OutOfMemory):
        for _ in range(64):
            stack.enter_context(fleet[0].connect())
    fleet[0].limit(resource.RLIMIT_NOFILE, 63)
    command(fleet[0], "health", exit_code=1)
    command(fleet[0], "health", "--alive")
    fleet[0].kill()
    command(fleet[0], "health", "--alive", exit_code=1)


def test_an_unknown_subcommand_is_refused_with_the_valid_ones():
    assert "'stats' is no subcommand; write one of status," in command("", "stats", exit_code=2)
    assert "missing; write one of reshape, transfer," in command("", "plan", exit_code=2)


def test_promtool_accepts_the_metrics_and_the_alerts(fleet):
    name = 'a "b\\ é}\nferry_forged 1'
    with Job(fleet, [0, 1], name=name, namespace=name) as job:
        job.assert_usable()
        job.clients[0].publish(name, {"w": np.ones(1 << 18)}, 1, 0, 1).wait(PATIENCE)
        job.clients[1].fetch(name).close()
        text = scrape(fleet[1])
    promtool("check", "metrics", text=text)
    assert text.count("ferry_forged") == 6 and "\nferry_forged" not in text

    promtool("check", "rules", "deploy/prometheus/alerts.yaml")
    promtool("test", "rules", "deploy/prometheus/alerts_test.yaml")
    served = set(re.findall(r"# TYPE (ferry_\w+)", text)) | {"ferry_gpu_failed"}
    served |= {"ferry_etcd_up", "ferry_election_term"}  # failover_test.py sees these served.
    assert set(re.findall(r"ferry_\w+", Path("deploy/prometheus/alerts.yaml").read_text())) < served
    assert set(re.findall(r"`(ferry_\w+)", Path("docs/monitoring.md").read_text())) == served


def test_bad_requests_to_the_metrics_port_harm_no_one(fleet, stack):
    host, port = fleet[0].status()["metrics_address"].split(":")

    def answer_to(request):
        with socket.create_connection((host, port), PATIENCE) as connection:
            with contextlib.suppress(ConnectionError):
                connection.sendall(request)
                return connection.recv(12)

    silent = stack.enter_context(socket.create_connection((host, port), PATIENCE))
    for request in b"\n\n", b"GET / HTTP/1.1\r\n\r\n", b"PUT /metrics HTTP/1.1\r\n\r\n":
        assert answer_to(request) == b"HTTP/1.1 404"
    assert not answer_to(b"\xff" * MIB)
    assert answer_to(b"GET /metrics?a=b HTTP/1.0\n\n") == b"HTTP/1.1 200"
    assert silent.recv(1) == b""


def test_status_says_who_has_arrived_and_who_has_not(fleet):
    with Job(fleet, [0, 1, 1, 0], name="g") as job:
        job.run(ferry.Group.barrier)
        early = [job.groups[rank] for rank in (0, 1, 3)]
        tasks = [group.all_reduce(np.ones(1), sync_op=False) for group in early]
        tasks += [job.groups[0].barrier(sync_op=False)]
        eventually(lambda: groups_of(fleet[0])[0].get("wait", {}).get("arrived_ranks") == [0, 1, 3])
        for daemon in fleet:
            shown = command(daemon, "status")
            assert re.search(r"node0 +\S+ +serving, coordinator +2 ", shown), shown
            assert "'g': 4 ranks, 1 collective finished\n         in all_reduce for" in shown
            assert "NOT ARRIVED: rank 2 on 'node1'" in shown
        waiting = metrics(fleet[0])
        assert waiting['group_wait_seconds{group="g",job_namespace=""}'] > 0
        assert waiting["queued_ops"] > 0 and waiting["running_ops"] == 2

        job.groups[2].all_reduce(np.ones(1))
        in_threads(ferry.Group.barrier, job.groups[1:])
        tasks[-1].wait(PATIENCE)
        assert "ARRIVED" not in command(fleet[0], "status")


def test_status_says_who_has_not_joined(fleet):
    with fleet[1].connect() as client, ThreadPoolExecutor(1) as thread:
        joining = thread.submit(client.group, "g", 1, 2, timeout=PATIENCE)
        eventually(lambda: groups_of(fleet[0]))
        assert re.search(
            r"in join for .*\n.*rank 1\n.*ARRIVED: rank 0", command(fleet[0], "status")
        )
        with fleet[0].connect() as other:
            other.group("g", 0, 2), joining.result()


@pytest.mark.parametrize("stuck", [0, 1])
def test_the_commands_answer_while_a_daemon_is_frozen(fleet, stuck, tmp_path):
    asked = fleet[1 - stuck]
    with Job(fleet, [0, 1], name="g"), frozen(fleet[stuck].pid):
        shown, traced, found = in_threads(
            lambda ask: ask(),
            [
                lambda: command(asked, "status"),
                lambda: command(asked, "trace", "-o", tmp_path / "trace.json"),
                lambda: findings(asked, exit_code=1),
            ],
        )
    assert re.search(f"node{stuck} .* SILENT", shown)
    assert f"NO WORD from the daemon of rank {stuck}" in shown
    assert f"left out 'node{stuck}'" in traced
    assert found["peer"][0].startswith(f"PROBLEM 'node{stuck}'")


def test_the_trace_merges_the_nodes_and_names_the_late_rank(fleet, tmp_path):
    with Job(fleet, [0, 1, 1], name="g") as job:
        for _ in range(4):
            tasks = [job.groups[rank].barrier(sync_op=False) for rank in (0, 1)]
            eventually(lambda: "NOT ARRIVED: rank 2 " in command(fleet[0], "status"))
            job.groups[2].barrier()
            for task in tasks:
                task.wait(PATIENCE)
        unfinished = job.groups[0].all_reduce(np.ones(5), sync_op=False)
        eventually(lambda: "in all_reduce" in command(fleet[0], "status"))
        summary = command(fleet[1], "trace", "-o", tmp_path / "trace.json")
        unfinished.cancel()
    assert "rank 2 of group 'g', on 'node1', came last to 4 of 4 collectives" in summary

    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in trace if event["ph"] == "M"}
    rows = {}
    for event in trace:
        if event["name"] not in ("join", "process_name", "thread_name"):
            rows.setdefault((names[event["pid"]], names[event["tid"]]), []).append(event)
    first, late = rows["node0", "rank 0 of group 'g'"], rows["node1", "rank 2 of group 'g'"]
    assert [event["name"] for event in first] == ["barrier"] * 4 + ["all_reduce (unfinished)"]
    for waited, came in zip(first[:4], late, strict=True):
        assert waited["args"]["sequence"] == came["args"]["sequence"]
        assert waited["ts"] < came["ts"] < waited["ts"] + waited["dur"]
        assert "came_last_by_us" in came["args"] and "came_last_by_us" not in waited["args"]

    assert "choose another --output" in command(fleet[0], "trace", "-o/no/where", exit_code=2)
    assert os.listdir(tmp_path) == ["trace.json"]


def test_doctor_finds_what_is_wrong_with_a_daemon(fleet):
    found = findings(fleet[1])
    for subject in "socket", "tcp", "memory", "cluster", "peer":
        assert [text[:3] for text in found[subject]] == ["OK "], found

    fleet[1].limit(resource.RLIMIT_NOFILE, 256)
    fleet.folder.chmod(0o777)
    with fleet[1].connect() as client:
        held = client.empty([240 * MIB], "uint8")
        found = findings(fleet[1])
        held.free()
    assert re.match("WARNING .* of 256 descriptors.*ulimit -n", found["files"][0])
    assert re.match("WARNING .*chmod o-w", found["socket"][0])
    assert re.match("WARNING 240 MiB used", found["memory"][0])


def test_doctor_says_why_a_socket_does_not_answer(fleet):
    def cause(address):
        return findings(address, exit_code=1)["socket"][0]

    assert "does not exist; start ferryd" in cause(f"unix:{fleet.folder}/absent")
    assert "is no socket" in cause(f"unix:{fleet.folder}/token")
    os.link(fleet[0].socket, fleet.folder / "alone")
    assert "mount the socket's whole folder" in cause(f"unix:{fleet.folder}/alone")
    assert command(fleet[1], "health") == ""
    fleet[1].kill()
    assert "a daemon that has died" in cause(fleet[1])
    command(fleet[1], "health", exit_code=1)


def test_logs_are_json_with_levels_and_fields(fleet):
    with Job(fleet, [0, 1], name='"g"\n') as job:
        fleet[1].kill()
        with pytest.raises(ferry.PeerLost):
            job.groups[0].barrier()
    eventually(lambda: "node_lost" in fleet[0].log and "group_failed" in fleet[0].log)
    by_event = {entry.get("event"): entry for entry in events(fleet[0])}
    assert by_event["node_joined"]["peer"] == by_event["node_lost"]["peer"] == "node1"
    failed = by_event["group_failed"]
    assert (failed["node"], failed["level"], failed["ranks"]) == ("node0", "info", "1")
    assert failed["group"] == '"g"\\x0a'
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z", failed["time"])


@pytest.mark.parametrize("level, levels", [("debug", {"debug", "info"}), ("error", set())])
def test_the_level_chooses_what_is_logged(folder, level, levels):
    daemon = Daemon(folder, "d", ["--insecure", "--log_format=json", f"--log_level={level}"])
    daemon.start()
    with daemon.connect() as client, pytest.raises(ferry.OutOfMemory):
        client.empty([1 << 50], "uint8")
    assert daemon.stop() == 0
    assert {entry["level"] for entry in events(daemon)} - {"warning"} == levels
