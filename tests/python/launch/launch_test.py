"""Which ranks are of one launch: by torch.distributed, by a launcher, and after a restart."""

import contextlib
import socket
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch.distributed as dist

import tensorferry as ferry
from daemons import Fleet
from harness import PATIENCE, connect, eventually, frozen, in_threads, output_of, run, started
from tensorferry import _launch
from tensorferry.torch import rendezvous

PUBLISHER = """
    import os, sys, numpy as np, tensorferry as ferry
    rank, value = int(os.environ["PART"]), int(os.environ["VALUE"])
    client, shard = ferry.connect(), ferry.Shard(np.full(1, value), (2,), (rank,))
    task = client.publish(os.environ["MODEL"], {"w": shard}, 1, rank, 2)
    assert "torch" not in sys.modules
    print("published")
    try:
        task.wait()
        print("committed")
    except ferry.Error as error:
        print(type(error).__name__)
"""


def half(rank, value):
    return {"w": ferry.Shard(np.full(1, value), (2,), (rank,))}


def run_on_two_nodes(command, cluster, stack):
    agents = [
        stack.enter_context(started(command, FERRY_ADDRESS=address))
        for address in cluster.addresses[:2]
    ]
    for agent in agents:
        output_of(agent, quiet=False)


def newest(client, model):
    with client.fetch(model) as got:
        return got.tensors["w"].numpy().tolist()


def test_several_ranks_with_no_identity_are_refused_before_any_copy(model):
    with ferry.LocalCluster() as own, connect(own, 0) as client:
        before = client.status()["memory"]
        with pytest.raises(ferry.InvalidArgument, match="the size is 2.*give run="):
            client.publish(model, half(0, 1), 1, 0, 2)
        assert client.status()["memory"] == before


@pytest.mark.parametrize(
    ("variable", "others"),
    [
        ("SLURM_STEP_ID", {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2"}),
        ("PMIX_NAMESPACE", {"SLURM_JOB_ID": "7", "OMPI_COMM_WORLD_SIZE": "2"}),
        ("MASTER_PORT", {"TORCHELASTIC_RUN_ID": "none", "MASTER_ADDR": "node0"}),
    ],
)
def test_a_launchers_jobs_do_not_mix(cluster, reader, model, stack, variable, others):
    def publish(job, rank):
        own = {variable: str(job), "VALUE": str(job), "PART": str(rank), "MODEL": model}
        process = started(PUBLISHER, FERRY_ADDRESS=cluster.addresses[0], **own, **others)
        process = stack.enter_context(process)
        assert process.stdout.readline() == "published\n"
        return process

    stale, second = publish(100, 0), publish(200, 1)
    assert stale.stdout.readline() == "Mismatch\n"
    assert publish(200, 0).stdout.readline() == second.stdout.readline() == "committed\n"
    assert newest(reader, model) == [200, 200]


def publish_if_odd(model):
    if dist.get_rank() % 2 == 1:
        with ferry.connect() as client:
            rank = dist.get_rank() // 2
            client.publish(model, half(rank, 5 + rank), 1, rank, 2).wait(PATIENCE)


def test_some_ranks_of_torch_distributed_publish_without_the_others(
    cluster, workers, reader, model
):
    workers.run([cluster.addresses[node] for node in (0, 0, 1, 1)], publish_if_odd, model)
    assert newest(reader, model) == [5, 6]


@contextlib.contextmanager
def world(backend, size=1, **options):
    dist.init_process_group(backend, rank=0, world_size=size, **options)
    try:
        yield
    finally:
        dist.destroy_process_group()


def test_each_store_is_asked_once_for_a_new_name(trainer, model):
    names = []
    for _ in range(2):
        store = dist.HashStore()
        with world("gloo", store=store):
            before = set(store.list_keys())
            trainer.publish(model, {"w": np.ones(1)}, 1).wait(PATIENCE)
            (key,) = set(store.list_keys()) - before
            names.append(store.get(key))
            store.delete_key(key)
            trainer.publish(model, {"w": np.ones(1)}, 2).wait(PATIENCE)
            assert set(store.list_keys()) == before
    assert names[0] != names[1]


def test_only_a_store_that_rank_0_hosts_ends_with_the_launch(folder, monkeypatch):
    with world("gloo", init_method=f"file://{folder}/store"):
        assert _launch._store_may_outlive_ranks(dist)
    with world("gloo", init_method="tcp://127.0.0.1:0"):
        assert not _launch._store_may_outlive_ranks(dist)
        monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
        assert _launch._store_may_outlive_ranks(dist)


def test_a_world_that_cannot_hold_the_ranks_is_no_identity(trainer, model):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    for backend, size, store in ("gloo", 1, dist.HashStore()), ("fake", 2, FakeStore()):
        with world(backend, size, store=store):
            trainer.publish(model + backend, {"w": np.ones(1)}, 1).wait(PATIENCE)
            with pytest.raises(ferry.InvalidArgument, match="run="):
                trainer.publish(model, half(0, 1), 1, 0, 2)


class Killed(BaseException):
    pass


class MortalStore(dist.Store):
    """One rank's access to a store. The rank dies before it would write once too often, or wait."""

    def __init__(self, store, writes):
        super().__init__()
        self._store, self._writes = store, writes

    def set(self, key, value):
        if self._writes == 0:
            raise Killed
        self._writes -= 1
        self._store.set(key, value)

    def wait(self, keys, timeout):
        if not self._store.check(keys):
            raise Killed

    def check(self, keys):
        return self._store.check(keys)

    def get(self, key):
        return self._store.get(key)


REPORT = {"cluster": "c", "daemon": "d"}


def meet(store, rank, report=REPORT):
    return rendezvous._agree_on_name(store, rank, 3, report, timedelta(seconds=PATIENCE))


@pytest.mark.parametrize("seed", range(40))
def test_ranks_meet_whatever_earlier_attempts_have_left_in_the_store(seed):
    random, store, names = np.random.default_rng(seed), dist.HashStore(), set()
    for _ in range(3):
        for rank in random.integers(3, size=random.integers(8)).tolist():
            with contextlib.suppress(Killed, ferry.Unavailable):
                meet(MortalStore(store, random.integers(6)), rank, {"error": "a dead rank's"})
        (name,) = set(in_threads(lambda rank: meet(store, rank), random.permutation(3).tolist()))
        assert name not in names
        names.add(name)


def test_ranks_that_wait_for_a_dead_rank_0_go_on_with_the_live_one():
    store = dist.HashStore()
    with pytest.raises(Killed):
        meet(MortalStore(store, 10), 0)
    key_count = store.num_keys()
    with ThreadPoolExecutor(2) as threads:
        others = [threads.submit(meet, store, rank) for rank in (1, 2)]
        eventually(lambda: store.num_keys() == key_count + 2)
        assert [meet(store, 0)] * 2 == [other.result() for other in others]


RESTARTING = """
import os, signal, sys, numpy as np, tensorferry as ferry
from pathlib import Path
backend, model, marker = sys.argv[1], sys.argv[2], Path(sys.argv[3])
rank, attempt = int(os.environ["RANK"]), 2 if marker.exists() else 1
client = ferry.connect()
if backend == "ferry":
    import torch, torch.distributed as dist, tensorferry.torch
    dist.init_process_group("ferry")
    x = torch.tensor(attempt)
    dist.all_reduce(x, group=dist.new_group([0, 1]))
    assert x == 2 * attempt
shard = ferry.Shard(np.full(1, attempt), (2,), (rank,))
if attempt == 1:
    if rank == 0:
        client.publish(model, {"w": shard}, 1, rank, 2)
    group = client.group(model, rank, 2)
    if rank == 0:
        signal.pause()  # Its agent sees no failure, and so counts no restart.
    marker.touch()
    os._exit(1)
client.publish(model, {"w": shard}, 1, rank, 2, timeout=60).wait()
print(os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


@pytest.mark.parametrize("backend", ["ferry", "none"])
def test_two_torchrun_agents_recover_from_a_restart(cluster, reader, model, folder, stack, backend):
    (folder / "job.py").write_text(RESTARTING)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}"]
    command += ["--rdzv-conf=is_host=0", "--local-addr=127.0.0.1"]
    command += [folder / "job.py", backend, model, folder / "crashed"]
    agents = [
        stack.enter_context(started(command, FERRY_ADDRESS=address))
        for address in cluster.addresses[:2]
    ]
    assert sorted(output_of(agent, quiet=False) for agent in agents) == ["0\n", "1\n"]
    assert newest(reader, model) == [2, 2]


ORPHAN = """
import os, sys, time, numpy as np, tensorferry as ferry
parent = os.getppid()
print("started", flush=True)
deadline = time.monotonic() + 60
while os.getppid() == parent and time.monotonic() < deadline:
    time.sleep(0.01)
try:
    shard = ferry.Shard(np.ones(1), (2,), (int(os.environ["RANK"]),))
    ferry.connect().publish(sys.argv[1], {"w": shard}, 1, int(os.environ["RANK"]), 2, timeout=0)
except ferry.Error as error:
    print(repr(error))
"""


OBEDIENT = """
import os, sys, time, numpy as np, tensorferry as ferry
from pathlib import Path
model, folder, value, rank = sys.argv[1], Path(sys.argv[2]), sys.argv[3], int(os.environ["RANK"])
client, deadline = ferry.connect(), time.monotonic() + 120
while not (folder / f"go-{value}-{rank}").exists() and time.monotonic() < deadline:
    time.sleep(0.01)
try:
    client.publish(model, {"w": ferry.Shard(np.full(1, int(value)), (4,), (rank,))}, 1, rank, 4)
    answer = "published"
except ferry.Error as error:
    answer = str(error)
(staged := folder / str(os.getpid())).write_text(answer)
staged.rename(folder / f"answer-{value}-{rank}")
parent = os.getppid()
while os.getppid() == parent and time.monotonic() < deadline:
    time.sleep(0.1)
os._exit(0)
"""

LEAVING = """
import os, sys, time, numpy as np, tensorferry as ferry
from pathlib import Path
rank, ended, deadline = int(os.environ["RANK"]), Path(sys.argv[2]), time.monotonic() + 60
while rank == 1 and not ended.exists() and time.monotonic() < deadline:
    time.sleep(0.01)
with ferry.connect() as client:
    client.publish(sys.argv[1], {"w": ferry.Shard(np.full(1, 7), (2,), (rank,))}, 1, rank, 2)
ended.touch()
"""


def test_a_worker_whose_agent_was_killed_cannot_join_a_relaunch(cluster, model, folder, stack):
    (folder / "job.py").write_text(ORPHAN)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--rdzv-backend=c10d"]
    command += [f"--rdzv-endpoint=127.0.0.1:{store.port}", "--rdzv-conf=is_host=0"]
    command += ["--local-addr=127.0.0.1", f"--log-dir={folder}", folder / "job.py", model]
    agents = [
        stack.enter_context(started(command, FERRY_ADDRESS=cluster.addresses[0])) for _ in range(2)
    ]
    for agent in agents:
        assert agent.stdout.readline() == "started\n"
    for agent in agents:
        agent.kill()
        assert "Mismatch('the torchrun agent that started this" in agent.stdout.read()


def test_a_worker_of_a_half_ended_job_cannot_join_its_relaunch(
    cluster, reader, model, folder, stack
):
    """With a static rendezvous, the two jobs have all the same variables."""
    (folder / "job.py").write_text(OBEDIENT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def launch(node, value):
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        command += [f"--node-rank={node}", f"--master-port={port}", f"--log-dir={folder}"]
        command += ["--nproc-per-node=2", folder / "job.py", model, folder, str(value)]
        return stack.enter_context(started(command, FERRY_ADDRESS=cluster.addresses[node]))

    def order(value, rank):
        (folder / f"go-{value}-{rank}").touch()
        answer = folder / f"answer-{value}-{rank}"
        eventually(answer.exists)
        return answer.read_text()

    old = [launch(node, 1) for node in range(2)]
    assert order(1, 2) == "published"
    old[0].terminate()
    old[0].wait(PATIENCE)
    launch(0, 2), launch(1, 2)
    assert order(2, 0) == order(2, 1) == "published"
    assert "hosted this job's store has ended" in order(1, 3)
    assert order(2, 3) == "published" and not reader.versions(model)
    order(2, 2)
    eventually(lambda: reader.versions(model))
    assert newest(reader, model) == [2] * 4


def test_ranks_that_exit_without_waiting_still_agree(cluster, reader, model, folder, stack):
    """Rank 1 publishes only once rank 0 has closed its client."""
    (folder / "job.py").write_text(LEAVING)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--rdzv-backend=c10d"]
    command += [f"--rdzv-endpoint=127.0.0.1:{store.port}", "--rdzv-conf=is_host=0"]
    command += ["--local-addr=127.0.0.1", folder / "job.py", model, folder / "ended"]
    run_on_two_nodes(command, cluster, stack)
    assert newest(reader, model) == [7, 7]


SURVIVOR = """
import os, sys, time, numpy as np, tensorferry as ferry
from pathlib import Path
model, crashed, rank = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
client, value, deadline = ferry.connect(), 2 if crashed.exists() else 1, time.monotonic() + 60
def await_pending(missing):
    while time.monotonic() < deadline:
        try:
            return client.fetch(model, timeout=0)
        except ferry.Error as error:
            if f"waits for rank {missing}" in str(error):
                return
if (value, rank) == (1, 1):
    await_pending(1)
    crashed.touch()
    sys.exit(1)
if (value, rank) == (2, 0):
    await_pending(0)
shard = ferry.Shard(np.full(1, value), (2,), (rank,))
client.publish(model, {"w": shard}, 1, rank, 2, timeout=60).wait()
"""


def test_a_rank_that_outlives_its_worker_does_not_join_the_restart(
    cluster, reader, model, folder, stack
):
    """timeout(1) has a process group of its own, which torchrun's signal misses."""
    (folder / "job.py").write_text(SURVIVOR)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}"]
    command += ["--rdzv-conf=is_host=0", "--local-addr=127.0.0.1", "--no-python", "sh", "-c"]
    command += ['timeout 90 "$@"; exit', "sh", sys.executable, folder / "job.py"]
    command += [model, folder / "crashed"]
    run_on_two_nodes(command, cluster, stack)
    assert newest(reader, model) == [2, 2]


def test_a_restart_does_not_join_a_rank_whose_death_the_coordinator_has_not_heard_of(model, stack):
    with Fleet(2) as fleet:

        def publish(rank, value):
            own = {"VALUE": str(value), "PART": str(rank), "MODEL": model}
            own |= {"TORCHELASTIC_RUN_ID": "job", "FERRY_ADDRESS": fleet[1 - rank].address}
            process = stack.enter_context(started(PUBLISHER, **own))
            assert process.stdout.readline() == "published\n"
            return process

        def waits_for(rank):
            with pytest.raises(ferry.Error) as error:
                fleet[0].connect().fetch(model, timeout=0)
            return f"waits for rank {rank}" in str(error.value)

        stale = publish(0, 1)
        eventually(lambda: waits_for(1))
        with frozen(fleet[1].pid):
            stale.kill()
            stale.wait(PATIENCE)
            restarted = publish(1, 2)
        eventually(lambda: fleet[1].status()["weights"]["shard_count"] == "0")
        assert not fleet[0].connect().versions(model)
        restarted.kill()


@pytest.mark.parametrize(
    "job",
    [
        {"TORCHELASTIC_RUN_ID": "job", "GROUP_WORLD_SIZE": "1"},
        {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"},
    ],
)
def test_ranks_that_a_script_starts_again_take_no_shard_of_the_dead(
    cluster, reader, model, stack, job
):
    def publish(rank, value):
        own = {"VALUE": str(value), "PART": str(rank), "MODEL": model}
        process = started(PUBLISHER, FERRY_ADDRESS=cluster.addresses[0], **own, **job)
        process = stack.enter_context(process)
        assert process.stdout.readline() == "published\n"
        return process

    (dead := publish(0, 1)).kill()
    dead.wait(PATIENCE)
    assert [one.stdout.readline() for one in (publish(1, 2), publish(0, 2))] == ["committed\n"] * 2
    assert newest(reader, model) == [2, 2]


def test_a_retry_that_a_shell_execs_takes_no_shard_of_the_try_before(cluster, reader, model, stack):
    """The retry has the start time of its shell, which is older than that shard."""
    job = {"TORCHELASTIC_RUN_ID": "job", "FERRY_ADDRESS": cluster.addresses[0], "MODEL": model}
    script = 'sh -c "echo started; read go"; exec "$@"'
    command = ["sh", "-c", script, "sh", sys.executable, "-uc", textwrap.dedent(PUBLISHER)]
    retry = stack.enter_context(started(command, PART="1", VALUE="2", **job))
    assert retry.stdout.readline() == "started\n"
    run(PUBLISHER.split("    try:")[0] + "    client.close()", PART="0", VALUE="1", **job)
    print(file=retry.stdin, flush=True)
    assert retry.stdout.readline() == "published\n"
    assert "committed" in run(PUBLISHER, PART="0", VALUE="2", **job)
    assert newest(reader, model) == [2, 2]


def test_the_cluster_check_needs_no_launcher():
    with ferry.LocalCluster() as own, contextlib.ExitStack() as stack:
        command = [sys.executable, "examples/cluster_check.py"]
        job = {"FERRY_ADDRESS": own.addresses[0], "WORLD_SIZE": "2"}
        first = stack.enter_context(started(command, RANK="0", **job))
        assert "all is right" in run(command, RANK="1", **job)
        assert "all is right" in output_of(first)
