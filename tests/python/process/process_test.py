"""The module inside a Python process: its GIL, its signals, its forks and its exit."""

import os
import signal
from pathlib import Path

import pytest

import tensorferry as ferry
from harness import PATIENCE, connect, eventually, output_of, run, started

PRELUDE = """
import os, sys, threading, numpy as np, tensorferry as ferry
client = ferry.connect()
"""
JOINED = PRELUDE + 'group = client.group("g", 1, 2)\n'


@pytest.fixture
def pair():
    """A client, and a way to start a program that connects to another node of its cluster."""
    with ferry.LocalCluster(nodes=2) as cluster, connect(cluster, 0) as client:
        with connect(cluster, 1) as observer:

            def is_waiting():
                return observer.status()["open_task_count"] != "0"

            yield client, lambda code: started(code, FERRY_ADDRESS=cluster.addresses[1]), is_waiting


def test_ctrl_c_ends_a_blocking_collective_and_tells_the_others(pair):
    client, start, is_waiting = pair
    with start(JOINED + "print(flush=True); group.all_reduce(np.ones(3))") as program:
        group = client.group("g", 0, 2)
        program.stdout.readline()
        eventually(is_waiting)
        program.send_signal(signal.SIGINT)
        assert program.communicate(timeout=PATIENCE)[1].endswith("KeyboardInterrupt\n")
        with pytest.raises(ferry.PeerLost, match="rank 1"):
            group.barrier()


@pytest.mark.parametrize("call", ['client.group("never", 0, 2)', "task.wait()"])
def test_ctrl_c_ends_another_wait_and_all_goes_on(pair, call):
    client, start, _ = pair
    code = f"""
x = np.ones(1)
task = group.all_reduce(x, sync_op=False)
# This thread gets the GIL only once the main one has let go of it.
sys.setswitchinterval(1000)
go = threading.Event()
threading.Thread(target=lambda: (go.wait(), os.kill(os.getpid(), 2))).start()
try:
    go.set()
    {call}
except KeyboardInterrupt:
    print("interrupted")
task.wait()
client.group("never", 0, 1).barrier()
print(x)
"""
    with start(JOINED + code) as program:
        group = client.group("g", 0, 2)
        assert program.stdout.readline() == "interrupted\n"
        group.all_reduce(client.zeros(1, "float64"))
        assert output_of(program) == "[1.]\n"


def test_a_daemon_that_is_stopped_with_its_busy_client_exits_cleanly(folder):
    code = (
        PRELUDE
        + """
threading.Thread(target=lambda: globals().update(idle=ferry.connect().group("g", 0, 2))).start()
group = client.group("g", 1, 2)
for count in range(20000):
    group.all_reduce(np.ones(1), sync_op=False)
    if count == 1000:
        print()
"""
    )
    program = Path(ferry.__file__).parent / "bin/ferryd"
    for _ in range(15):
        with started([program, f"--socket={folder}/s", "--log_level=warning"]) as daemon:
            daemon.stdout.readline()
            with started(code, FERRY_ADDRESS=f"unix:{folder}/s") as client:
                client.stdout.readline()
                client.terminate()
                daemon.terminate()
                assert daemon.wait(PATIENCE) == 0, daemon.stderr.read()


def test_ctrl_c_ends_a_wait_for_a_frozen_daemon():
    with ferry.LocalCluster() as cluster:
        code = PRELUDE + "print(); input(); print(); client.zeros(1, 'int8')"
        with started(code, FERRY_ADDRESS=cluster.addresses[0]) as program:
            program.stdout.readline()
            os.kill(cluster.pids[0], signal.SIGSTOP)
            print(file=program.stdin, flush=True)
            program.stdout.readline()
            program.send_signal(signal.SIGINT)
            assert program.communicate(timeout=20)[1].endswith("KeyboardInterrupt\n")


def test_a_forked_child_gets_a_clear_error_and_its_exit_does_no_harm(pair):
    client, start, _ = pair
    code = """
tensor, x = client.tensor(np.arange(3)), np.ones(1)
view, task = tensor.numpy(), group.all_reduce(x, sync_op=False)
if os.fork() == 0:
    for call in [tensor.numpy, tensor.free, task.wait, group.barrier, client.status, ferry.connect,
                 lambda: client.zeros(1, "int8"), lambda: client.slice_intervals(x, [(0, 1)])]:
        try:
            call()
        except ferry.InvalidArgument as error:
            print("fork" in str(error), end=" ")
    print(view)
    client.close()
    sys.exit()
assert os.wait()[1] == 0
print("reaped")
task.wait()
print(x, tensor.numpy())
"""
    with start(JOINED + code) as program:
        group = client.group("g", 0, 2)
        assert program.stdout.readline() == "True " * 8 + "[0 1 2]\n"
        assert program.stdout.readline() == "reaped\n"
        group.all_reduce(client.zeros(1, "float64"))
        assert program.stdout.readline() == "[1.] [0 1 2]\n"
        assert program.wait(PATIENCE) == 0


def test_a_parents_death_is_noticed_though_its_child_lives(pair):
    client, start, _ = pair
    with start(JOINED + "os.fork() or print('forked'); sys.stdin.read()") as program:
        group = client.group("g", 0, 2, timeout=PATIENCE)
        program.stdout.readline()
        program.kill()
        with pytest.raises(ferry.PeerLost) as caught:
            group.barrier()
        assert caught.value.ranks == [1]


def test_forked_dataloader_workers_do_no_harm(pair):
    client, start, _ = pair
    code = """
import torch, warnings
warnings.simplefilter("ignore")
data = client.tensor(torch.arange(8.0)).torch()
loader = torch.utils.data.DataLoader(data, 2, num_workers=2, multiprocessing_context="fork")
total = 0
for epoch in range(3):
    for batch in loader:
        group.all_reduce(batch)
        total += batch.sum().item()
print(total)
"""
    with start(JOINED + code) as program:
        group = client.group("g", 0, 2)
        for _ in range(12):
            group.all_reduce(client.zeros(2, "float32"))
        assert output_of(program) == "84.0\n"


@pytest.mark.parametrize(
    "ending",
    [
        "threading.Thread(target=group.barrier, daemon=True).start()",
        "[group.all_reduce(np.ones(9), sync_op=False) for _ in range(9)]",
        "def spin():\n while True: client.tensor(np.ones(9))\n"
        "threading.Thread(target=spin, daemon=True).start(); client.status()",
    ],
)
def test_exits_cleanly_with_calls_in_progress(pair, ending):
    client, start, _ = pair
    with start(JOINED + ending) as program, client.group("g", 0, 2):
        assert output_of(program) == ""


def test_a_rank_that_exits_abruptly_after_its_last_call_does_not_fail_it(pair):
    client, start, _ = pair
    with start(JOINED + "group.broadcast(np.ones(1 << 23), root=1); os._exit(0)"):
        out = client.zeros(1 << 23, "float64")
        client.group("g", 0, 2).broadcast(out, root=1)
        assert (out.numpy() == 1).all()


@pytest.mark.parametrize("modules", ["tensorferry, torch, grpc", "grpc, torch, tensorferry"])
def test_imports_before_or_after_torch_and_grpcio(cluster, modules):
    code = f"""
        import os, {modules}
        with grpc.insecure_channel(os.environ["FERRY_ADDRESS"]) as channel:
            client = tensorferry.connect()
            print(channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60))
            print(client.tensor(torch.ones(2)).torch())
    """
    assert run(code, FERRY_ADDRESS=cluster.addresses[0]) == "b'\\x08\\x01'\ntensor([1., 1.])\n"


def test_needs_only_numpy(cluster):
    code = """
        import sys
        sys.modules.update(torch=None, grpc=None, ml_dtypes=None, typing_extensions=None)
        import numpy, tensorferry
        print(tensorferry.connect().tensor(numpy.arange(2)).numpy())
    """
    assert run(code, FERRY_ADDRESS=cluster.addresses[0]) == "[0 1]\n"
