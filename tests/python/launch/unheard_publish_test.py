"""A publish that fails with nobody waiting is reported once, by a later call or at exit."""

import numpy as np
import pytest

import tensorferry as ferry
from harness import PATIENCE, connect, eventually, started

WHOLE = {"w": np.ones(2)}
GAP = {"w": ferry.Shard(np.ones(1), (2,), (0,))}


def test_the_next_publish_raises_it_once_and_publishes_nothing(client, model):
    task = client.publish(model, GAP, 1)
    eventually(task.done)
    with pytest.raises(ferry.Mismatch, match="version 2 .* not published.*version 1 .* failed"):
        client.publish(model, WHOLE, 2)
    client.publish(model, WHOLE, 3).wait(PATIENCE)
    assert [each.version for each in client.versions(model)] == [3]
    with pytest.raises(ferry.Mismatch):
        task.wait()


def test_close_raises_it_once_and_still_closes(client, model, capfd):
    client.publish(model, GAP, 1)
    with pytest.raises(ferry.Mismatch, match="version 1 .* failed"):
        client.close()
    with pytest.raises(ferry.Unavailable, match="closed"):
        client.versions()
    client.close()
    assert capfd.readouterr().err == ""


def test_what_a_wait_has_raised_is_not_raised_again(trainer, model):
    with pytest.raises(ferry.Mismatch):
        trainer.publish(model, GAP, 1).wait(PATIENCE)
    trainer.publish(model, GAP, 2, 0, 2, run="r")
    with pytest.raises(ferry.Mismatch):
        trainer.publish(model, GAP, 2, 1, 2, run="r").wait(PATIENCE)
    trainer.close()


def test_a_wait_that_gave_up_has_raised_nothing(trainer, reader, model):
    task = trainer.publish(model, GAP, 1, 0, 2, run="r")
    with pytest.raises(ferry.Timeout, match="still running"):
        task.wait(0.001)
    with pytest.raises(ferry.Mismatch):
        reader.publish(model, GAP, 1, 1, 2, run="r").wait(PATIENCE)
    eventually(task.done)
    with pytest.raises(ferry.Mismatch):
        trainer.close()


def test_a_cancelled_task_is_no_failure(trainer, model):
    task = trainer.publish(model, GAP, 1, 0, 2, run="r")
    task.cancel()
    eventually(task.done)
    trainer.close()


def test_ranks_may_publish_and_close_one_after_the_other(cluster, reader, model, capfd):
    for rank in range(2):
        with connect(cluster, rank) as client:
            shard = ferry.Shard(np.full(1, rank), (2,), (rank,))
            client.publish(model, {"w": shard}, 1, rank, 2, run="r")
    with reader.fetch(model, newer_than=0, timeout=PATIENCE) as got:
        assert got.tensors["w"].numpy().tolist() == [0, 1]
    assert capfd.readouterr().err == ""


def test_an_exception_in_flight_is_not_masked(cluster, model, capfd):
    with pytest.raises(KeyError), connect(cluster, 0) as client:
        eventually(client.publish(model, GAP, 1).done)
        raise KeyError
    assert "the publish of version 1" in capfd.readouterr().err


@pytest.mark.parametrize("end", ["pass", "ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))"])
def test_a_program_that_never_closes_prints_it(cluster, model, end):
    program = f"""
        import ctypes, numpy, tensorferry as ferry
        client = ferry.connect()
        client.publish("{model}", {{"w": ferry.Shard(numpy.ones(1), (2,), (0,))}}, 1)
        {end}
    """
    with started(program, FERRY_ADDRESS=cluster.addresses[0]) as process:
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0
    assert errors.count(f"tensorferry: the publish of version 1 of '{model}' failed") == 1
