"""Whole programs, launched as their users would."""

import json
import sys

import pytest
import torch

from harness import TORCHRUN, output_of, run, started


@pytest.fixture(scope="module")
def losses(cluster):
    placements = [[cluster.addresses[node] for node in nodes] for nodes in ([0] * 4, [1, 1, 2, 2])]
    command = [
        *TORCHRUN,
        "--nproc-per-node=4",
        "tests/python/torchrun/train.py",
        json.dumps(placements),
    ]
    with started(command) as process:
        results = json.loads(output_of(process, quiet=False))
    return dict(zip(["gloo", "one daemon", "two daemons"], results, strict=True))


@pytest.mark.parametrize("placement", ["one daemon", "two daemons"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "hsdp", "fsdp2 in bfloat16"])
def test_trains_to_the_losses_that_gloo_gives(losses, strategy, placement):
    expected = losses["gloo"][strategy]
    assert len(expected) == 20 and expected[-1] < expected[0] / 2
    # The order of a sum differs, and that can tip a weight's rounding to bfloat16.
    tolerance = 1e-2 if "bfloat16" in strategy else 1e-5
    assert losses[placement][strategy] == pytest.approx(expected, rel=tolerance)


def test_two_jobs_share_a_cluster(cluster, tmp_path):
    script = tmp_path / "job.py"
    script.write_text("""
import sys, torch, torch.distributed as dist, tensorferry.torch
dist.init_process_group("ferry")
x = torch.tensor(int(sys.argv[1]))
if dist.get_rank() == 0:
    print("joined", flush=True)
    input()
dist.all_reduce(x)
if dist.get_rank() == 0:
    print(x.item())
""")
    command = [*TORCHRUN, "--nproc-per-node=2", script]
    with (
        started([*command, "1"], FERRY_ADDRESS=cluster.addresses[0]) as first,
        started([*command, "10"], FERRY_ADDRESS=cluster.addresses[0]) as second,
    ):
        assert first.stdout.readline() == second.stdout.readline() == "joined\n"
        for job in first, second:
            print(file=job.stdin, flush=True)
        assert [output_of(job, quiet=False) for job in (first, second)] == ["2\n", "20\n"]


def test_the_example_that_loses_a_rank_ends_where_an_unbroken_run_would(cluster):
    weight, truth = torch.zeros(3), torch.tensor([1.0, 2.0, 3.0])
    for step in range(1, 41):
        seeds = [torch.Generator().manual_seed(2 * step + rank) for rank in range(2)]
        x = torch.cat([torch.randn(64, 3, generator=seed) for seed in seeds])
        weight -= 0.02 * 2 * x.T @ (x @ (weight - truth)) / len(x)

    command = [
        *TORCHRUN,
        "--nproc-per-node=2",
        "--max-restarts=1",
        "examples/resume_after_restart.py",
    ]
    with started(command, FERRY_ADDRESS=cluster.addresses[0]) as job:
        resumed, learnt = output_of(job, quiet=False).splitlines()
    assert resumed == "resuming after step 20"
    assert json.loads(learnt.removeprefix("learnt ")) == pytest.approx(weight.tolist(), abs=1e-4)


def test_the_ddp_example(cluster):
    command = [*TORCHRUN, "--nproc-per-node=2", "examples/train_ddp.py"]
    with started(command, FERRY_ADDRESS=cluster.addresses[0]) as job:
        assert output_of(job, quiet=False) == "learnt [1.0, 2.0, 3.0]\n"


def test_hugging_faces_trainer_gives_gloos_losses(cluster, tmp_path):
    def losses(backend):
        command = [*TORCHRUN, "--nproc-per-node=2", "tests/python/torchrun/hf_trainer.py"]
        with started([*command, backend, tmp_path], FERRY_ADDRESS=cluster.addresses[0]) as job:
            return json.loads(output_of(job, quiet=False).split("losses ")[1])

    assert losses("ferry") == pytest.approx(losses("gloo"), rel=1e-4)


def test_the_overlap_example(cluster):
    command = [sys.executable, "examples/overlap.py"]
    with started([*command, "0", "2"], FERRY_ADDRESS=cluster.addresses[0]) as first:
        second = run([*command, "1", "2"], FERRY_ADDRESS=cluster.addresses[1])
        assert output_of(first) == second == "[0.0, 0.0, 1024.0, 1024.0]\n"
