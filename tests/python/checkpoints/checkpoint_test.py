"""Training state through torch.distributed.checkpoint."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import tensorferry as ferry
from daemons import Fleet
from harness import PATIENCE, eventually, output_of, random_bits, same_bits, started
from tensorferry.torch import CheckpointReader, CheckpointWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def whole_state(seed):
    """With the names and shapes that weight sync treats specially."""
    tensors = {
        "experts.0.w1.weight": ((301, 67), "bfloat16"),
        "fp8.weight": ((300, 300), "float8_e4m3fn"),
        "fp8.weight_scale_inv": ((3, 3), "float32"),
        "layer._extra_state": ((70_000,), "uint8"),
        "rotary_emb.inv_freq": ((20_000,), "float32"),
        "placeholder.weight": ((0,), "float32"),
        "count": ((), "int64"),
        "mask": ((5,), "bool"),
    }
    return {
        "model": {name: random_bits(*spec, seed) for name, spec in tensors.items()},
        "optimizer": {"param_groups": [{"lr": 0.1 * seed, "betas": (seed, None)}]},
        "step": seed,
    }


def assert_is_state(state, seed):
    expected = whole_state(seed)
    for name, tensor in expected.pop("model").items():
        assert same_bits(state["model"][name], tensor), name
    assert {key: state[key] for key in expected} == expected


@pytest.mark.parametrize(
    "save", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result(PATIENCE)]
)
def test_one_process_loads_the_newest_or_a_label(client, reader, model, save):
    assert CheckpointReader(model, client=reader).find() is None
    for step in 1, 2, 3:
        save(whole_state(step), storage_writer=CheckpointWriter(model, step, client=client))
    assert CheckpointReader(model, client=reader).find().version == 3
    for label, step in (None, 3), (2, 2):
        dcp.load(
            state := whole_state(9), storage_reader=CheckpointReader(model, label, client=client)
        )
        assert_is_state(state, step)
    with pytest.raises(CheckpointException, match="no checkpoint with the version 1"):
        dcp.load(whole_state(9), storage_reader=CheckpointReader(model, 1, client=reader))


def on_mesh(ranks, placement, seed):
    """Gives the group, and this rank's state, or None."""
    mesh, group = DeviceMesh("cpu", ranks), dist.new_group(ranks)
    if dist.get_rank() not in ranks:
        return group, None
    state, weight = whole_state(seed), random_bits((5, 40_001), "int32", seed)
    state["sharded"] = distribute_tensor(weight, mesh, [placement], src_data_rank=None)
    own = 100 * seed + dist.get_rank()
    return group, state | {
        "rng": torch.full((5056,), own % 256, dtype=torch.uint8),
        "loader": {"at": own},
    }


def save_on(ranks, placement, model, seed):
    group, state = on_mesh(ranks, placement, seed)
    if state is not None:
        dcp.save(state, storage_writer=CheckpointWriter(model, seed), process_group=group)


def load_on(ranks, placement, model, seed, leave_out=()):
    """Gives this rank's own entries, or the error."""
    group, state = on_mesh(ranks, placement, 9)
    if state is None:
        return None
    state = {key: value for key, value in state.items() if key not in leave_out}
    try:
        dcp.load(state, storage_reader=CheckpointReader(model), process_group=group)
    except CheckpointException as error:
        return str(error)
    assert_is_state(state, seed)
    assert torch.equal(state["sharded"].full_tensor(), random_bits((5, 40_001), "int32", seed))
    return [] if leave_out else [int(state["rng"][-1]), state["loader"]["at"]]


def test_each_rank_gets_its_own_state_back_and_another_world_size_reshards(cluster, workers, model):
    addresses = [cluster.addresses[node] for node in (0, 0, 1, 2)]
    workers.run(addresses, save_on, [0, 1, 2, 3], Shard(0), model, 1)
    own = workers.run(addresses[::-1], load_on, [0, 1, 2, 3], Shard(1), model, 1)
    assert own == [[100 + rank] * 2 for rank in range(4)]

    for ranks, placement in ([1, 2, 3], Shard(1)), ([0, 3], Replicate()):
        loaded = workers.run(addresses, load_on, ranks, placement, model, 1, ["rng", "loader"])
        assert [loaded[rank] for rank in ranks] == [[]] * len(ranks)
    error = workers.run(addresses, load_on, [0, 1], Shard(0), model, 1)[0]
    assert "'loader.at' differed among the 4 ranks that saved it" in error

    workers.run(addresses, save_on, [2, 3], Shard(1), model, 2)
    assert (
        workers.run(addresses, load_on, [0, 1, 2, 3], Shard(0), model, 2, ["rng", "loader"])
        == [[]] * 4
    )


class FailingPlanner(dcp.DefaultSavePlanner):
    def resolve_data(self, item):
        assert dist.get_rank() != 2, "rank 2 fails"
        return super().resolve_data(item)


def fail_and_save_again(model):
    with ferry.connect() as client:

        def save(step, **options):
            writer = CheckpointWriter(model, step, client=client)
            dcp.save(whole_state(step), storage_writer=writer, **options)

        with pytest.raises(CheckpointException, match="rank 2 fails"):
            save(1, planner=FailingPlanner())
        assert CheckpointReader(model).find() is None
        for step in 1, 2, 3:
            save(step)
            client.publish(f"{model}-{dist.get_rank()}", {"w": torch.ones(1)}, step).wait()
            dcp.load(state := whole_state(9), storage_reader=CheckpointReader(model))
            assert_is_state(state, step)


def test_a_save_that_fails_on_one_rank_fails_on_all_and_spoils_no_later_one(
    cluster, workers, model
):
    workers.run([cluster.addresses[node] for node in (0, 1, 1, 2)], fail_and_save_again, model)


def test_it_outlives_the_daemon_on_disk_and_a_lost_one_is_no_fresh_start(monkeypatch):
    with Fleet(2, saves=True) as fleet:
        monkeypatch.setenv("FERRY_ADDRESS", fleet[1].address)
        dcp.save(whole_state(1), storage_writer=CheckpointWriter("job", 1))
        eventually(lambda: CheckpointReader("job").find().on_disk)
        fleet[1].kill()
        eventually(lambda: len(fleet[0].status()["members"]) == 1)
        with fleet[0].connect() as client, pytest.raises(ferry.Unavailable):
            CheckpointReader("job", client=client).find()
        fleet[1].start()
        dcp.load(state := whole_state(9), storage_reader=CheckpointReader("job"))
        assert_is_state(state, 1)


def test_a_restarted_coordinator_knows_of_checkpoints_on_a_node_that_is_down():
    with Fleet(2, "--peer_timeout=1s", saves=True) as (hub, holder):
        with holder.connect() as client:
            for name in "job", "abandoned":
                dcp.save({"step": 1}, storage_writer=CheckpointWriter(name, 1, client=client))
                client.wait_for_disk(name)
        eventually(lambda: (hub.state_dir / ".drops.json").read_text().count("has_files") == 2)
        holder.kill()
        hub.restart()
        client = hub.connect()
        with pytest.raises(ferry.Unavailable, match="saved on node 'node1'"):
            CheckpointReader("job", client=client).find()
        client.drop("abandoned")
        assert CheckpointReader("abandoned", client=client).find() is None
        holder.start()
        assert CheckpointReader("job", client=holder.connect()).find().version == 1
        assert CheckpointReader("abandoned", client=client).find() is None


def test_find_takes_a_version_and_is_loud_about_one_that_is_not_there(client, model):
    assert CheckpointReader(model, tag="best", client=client).find() is None
    saved = {"large": torch.rand(20_000)}
    dcp.save(saved, storage_writer=CheckpointWriter(model, 1, client=client))
    reader = CheckpointReader(model, client.versions(model)[0], client=client)
    dcp.load(loaded := {"large": torch.zeros(20_000, dtype=torch.float64)}, storage_reader=reader)
    assert torch.equal(loaded["large"], saved["large"].double())
    with pytest.raises(ferry.NotFound, match="no checkpoint with the tag 'bset'"):
        CheckpointReader(model, tag="bset", client=client).find()


def save_what_differs(model):
    rank = dist.get_rank()
    for value in torch.arange(3 + rank), torch.ones(1, dtype=torch.int32) if rank else None:
        with pytest.raises(CheckpointException, match="'left' is .* on rank 0 and .* on rank 1"):
            dcp.save({"left": value}, storage_writer=CheckpointWriter(model, 1))
    dcp.save({"left": torch.arange(9000) + rank}, storage_writer=CheckpointWriter(model, 1))
    dcp.load(state := {"left": torch.arange(9000) * 0}, storage_reader=CheckpointReader(model))
    assert torch.equal(state["left"], torch.arange(9000) + rank)


def test_what_differs_between_ranks_comes_back_or_is_refused_at_the_save(cluster, workers, model):
    workers.run([cluster.addresses[node] for node in (0, 1, 1, 2)], save_what_differs, model)


def test_two_nodes_under_torchrun_resume_to_the_losses_of_an_unbroken_run(cluster, stack):
    def losses(*arguments):
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}"]
        command += ["--rdzv-conf=is_host=0", "--local-addr=127.0.0.1"]
        command += ["examples/resume_training.py", *arguments]
        agents = [
            stack.enter_context(started(command, FERRY_ADDRESS=at)) for at in cluster.addresses[:2]
        ]
        return [line for agent in agents for line in output_of(agent, quiet=False).splitlines()]

    unbroken, resumed = losses(), losses("7")
    assert len(unbroken) == 24 and set(resumed) == set(unbroken)
    assert len(resumed) == 24 + 2 * 2, "steps 5 and 6 run twice"
