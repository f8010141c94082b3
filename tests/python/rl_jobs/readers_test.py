"""The cluster knows which version each live reader has applied."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorferry as ferry
from daemons import Fleet
from harness import PATIENCE, connect, eventually, frozen, started
from operator_tools import command


def publish(client, model, version):
    return client.publish(model, {"w": np.full(4, version)}, version, metadata={"a": 1}).wait()


def applied(client, model="m"):
    return {reader.name: reader.version for reader in client.readers(model)}


def test_a_publish_gives_its_version_and_a_fetch_its_run(client, model):
    version = publish(client, model, 3)
    assert client.versions(model) == [version] and version.metadata == {"a": 1}
    got = client.fetch(model)
    assert (got.serial, got.run) == (version.serial, version.run)


def test_a_reader_of_a_dropped_version_has_not_applied_the_newest(trainer, reader, model):
    good, bad = (publish(trainer, model, version) for version in (1, 2))
    reader.fetch(model)
    trainer.drop(model, bad.version)
    with pytest.raises(ferry.Timeout, match="has version 2, which was dropped"):
        trainer.wait_for_readers(model, good.serial, timeout=0)
    reader.fetch(model)
    assert len(trainer.wait_for_readers(model, good.serial, timeout=PATIENCE)) == 1
    trainer.drop(model)
    assert [one.lag for one in trainer.readers(model)] == [1]
    with pytest.raises(ferry.InvalidArgument, match="give a version of 'other'"):
        reader.report_applied("other", good)


def test_only_what_has_been_applied_counts(trainer, reader, model):
    first = publish(trainer, model, 10)
    reader.prefetch(model).wait()
    reader.describe(model)
    assert trainer.readers(model) == []
    reader.fetch(model)
    reader.fetch(model, into={"w": np.zeros(4, np.int64)}, reader="worker")
    second = publish(trainer, model, 12)
    reader.prefetch(model, reader="worker").wait()
    staged = reader.fetch(model, reader="worker", applied=False)
    with pytest.raises(ferry.InvalidArgument):
        reader.fetch(model, into={"w": np.zeros(5, np.int64)}, reader="worker")
    node, default = reader.status()["name"], f"{socket.gethostname()}:{os.getpid()}"
    assert set(trainer.readers(model)) == {
        ferry.Reader(model, name, node, 10, first.serial, 2) for name in (default, "worker")
    }
    reader.report_applied(model, staged, "worker")
    reader.report_applied(model, None)
    assert trainer.readers(model) == [ferry.Reader(model, "worker", node, 12, second.serial, 0)]


def test_a_reader_of_a_version_that_was_dropped_or_rolled_back_from_lags(trainer, reader, model):
    for version in 1, 2:
        publish(trainer, model, version)
    reader.fetch(model)
    trainer.drop(model, 2)
    assert [one.lag for one in trainer.readers(model)] == [1]
    restored = trainer.rollback(model, 1)
    with pytest.raises(ferry.Timeout, match="has version 2"):
        trainer.wait_for_readers(model, restored.serial, timeout=0)


def test_a_wait_ends_when_enough_readers_have_the_serial(cluster, trainer, reader, model):
    old = publish(trainer, model, 1)
    with connect(cluster, 2, remote=True) as other, ThreadPoolExecutor() as threads:
        with pytest.raises(ferry.Timeout, match="has no readers.*reader name"):
            trainer.wait_for_readers(model, old.serial, timeout=0)
        reader.fetch(model, reader="a")
        other.fetch(model, reader="b")
        new = publish(trainer, model, 2)
        all_of_them = threads.submit(trainer.wait_for_readers, model, new.serial, timeout=PATIENCE)
        reader.fetch(model, reader="a")
        assert [one.name for one in trainer.wait_for_readers(model, new.serial, 1, 0)] == ["a"]
        assert len(trainer.wait_for_readers(model, old.serial, count=2, timeout=0)) == 2
        with pytest.raises(ferry.Timeout, match="1 of the 2 readers.*'b' on '.*' has version 1"):
            trainer.wait_for_readers(model, new.serial, count=2, timeout=0.05)
        assert not all_of_them.done()
        other.fetch(model, reader="b")
        assert [one.name for one in all_of_them.result()] == ["a", "b"]


def test_bad_arguments_are_named(trainer, model):
    serial = publish(trainer, model, 1).serial
    for phrase, call in [
        ("not its step", lambda: trainer.wait_for_readers(model, 1)),
        ("count is 0", lambda: trainer.wait_for_readers(model, serial, count=0)),
        ("reader is ''", lambda: trainer.fetch(model, reader="")),
        ("reader's name", lambda: trainer.fetch(model, reader="x" * 2000)),
        ("applied is 1", lambda: trainer.report_applied(model, 1)),
    ]:
        with pytest.raises(ferry.InvalidArgument, match=phrase):
            call()


def test_namespaces_have_their_own_readers(cluster, model):
    with connect(cluster, 1, namespace=model) as own, connect(cluster, 1) as other:
        publish(own, model, 1)
        own.fetch(model)
        assert len(own.readers()) == 1 and other.readers(model) == []


def test_a_reader_drops_out_when_it_dies_or_its_daemon_does_and_outlives_the_coordinator():
    source = """
        import sys, tensorferry as ferry
        client = ferry.connect()
        print(client.fetch("m", reader="process").version)
        sys.stdin.read()
    """
    with Fleet(3, "--peer_timeout=1s") as (hub, node, other):
        old = publish(trainer := node.connect(), "m", 1)
        (far := other.connect()).fetch("m", reader="far")
        with started(source, FERRY_ADDRESS=node.address) as process:
            assert process.stdout.readline() == "1\n"
            assert applied(trainer) == {"far": 1, "process": 1}
            publish(trainer, "m", 2)
            far.prefetch("m").wait()
            hub.kill()
            far.fetch("m", reader="far")
            hub.start()
            assert len(trainer.wait_for_readers("m", old.serial, timeout=PATIENCE)) == 2
            assert applied(trainer) == {"far": 2, "process": 1}
        eventually(lambda: applied(trainer) == {"far": 2})
        with frozen(other.pid):
            eventually(lambda: applied(trainer) == {})
        eventually(lambda: applied(trainer) == {"far": 2})


def test_the_command_lists_readers_and_waits_for_them(cluster, trainer, reader, model):
    publish(trainer, model, 1)
    reader.fetch(model, reader="a\nb")
    publish(trainer, model, 4)
    address = cluster.addresses[2]
    _, row = command(address, "readers", model).splitlines()
    assert row.split()[-3::2] == ["1", "3"]
    assert "has version 1" in command(
        address, "readers", model, "--wait", "--timeout=10ms", exit_code=1
    )
    reader.fetch(model, reader="a\nb")
    (one,) = json.loads(command(address, "readers", model, "--wait", "--json"))["readers"]
    assert (one["name"], one["version"]) == ("a\nb", "4")
