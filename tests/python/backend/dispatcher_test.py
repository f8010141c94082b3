"""What c10d's dispatcher gives a backend. Functions named on_* run on each worker."""

import os
import pickle
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel

import tensorferry as ferry
import tensorferry.torch
from harness import PATIENCE, eventually
from tensorferry.torch.process_group import ProcessGroup
from workers import ferry_group


@pytest.fixture
def run(cluster, workers):
    addresses = [cluster.addresses[node] for node in (0, 1, 1, 0)]
    return lambda function, *arguments: workers.run(addresses, function, *arguments)


def on_profiler():
    with ferry_group() as group, torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(2, 3), group=group, async_op=True).wait()
        dist.all_gather_into_tensor(torch.empty(20), torch.ones(5), group)
    return [(e.name, e.input_shapes) for e in profile.events() if e.name.startswith("ferry:")]


def test_the_profiler_sees_each_call_with_its_shapes(run):
    assert run(on_profiler) == [[("ferry:all_reduce", [[2, 3]]), ("ferry:all_gather", [[5]])]] * 4


def on_waiting_in_a_callback():
    with ferry_group() as group, torch.profiler.profile():
        if dist.get_rank() == 3:
            dist.barrier()
        first, second = (dist.all_reduce(torch.ones(1), group=group, async_op=True) for _ in "12")
        future = first.get_future_result().then(lambda _: second.wait())
        if dist.get_rank() != 3:
            dist.barrier()
        return future.wait()


def test_a_callback_may_wait_for_a_profiled_work(run):
    assert all(run(on_waiting_in_a_callback))


def on_nan():
    with mock.patch.dict(os.environ, TORCH_DIST_NAN_CHECK="1"), ferry_group() as group:
        dist.all_reduce(x := torch.ones(2), group=group)
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(x * torch.nan, group=group)
    return x.tolist()


def test_the_nan_check_stops_a_nan(run):
    assert run(on_nan) == [[4, 4]] * 4


def on_hooks():
    seen = []
    with ferry_group() as group:
        group.register_pre_hook(1, lambda call: seen.append(("pre", call.name.name)))
        group.register_post_hook(1, lambda call: seen.append(("post", call.name.name)))
        dist.broadcast(torch.ones(1), 0, group)
    return seen


def test_hooks_surround_each_call(run):
    assert run(on_hooks) == [[("pre", "BROADCAST"), ("post", "BROADCAST")]] * 4


def on_flight_recorder():
    with ferry_group() as group:

        def states():
            entries = pickle.loads(c10d._dump_fr_trace(backend="ferry"))["entries"]
            own = [entry for entry in entries if entry["process_group"][0] == group.group_name]
            return [(entry["profiling_name"], entry["state"]) for entry in own]

        if dist.get_rank() == 3:
            dist.barrier()
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        if dist.get_rank() != 3:
            assert states() == [("ferry:all_reduce", "scheduled")]
            dist.barrier()
        eventually(lambda: states() == [("ferry:all_reduce", "completed")])
        return work.wait()


def test_the_flight_recorder_tells_a_waiting_collective_from_a_finished_one(run):
    assert all(run(on_flight_recorder))


def on_tensors_without_values():
    with ferry_group() as group:
        if dist.get_rank() == 0:  # No other rank is needed.
            dist.all_reduce(torch.ones(2, device="meta"), group=group)
            with FakeTensorMode():
                dist.all_gather_into_tensor(torch.empty(8), torch.ones(2), group)
        dist.all_reduce(x := torch.ones(1), group=group)
    return x.item()


def test_meta_and_fake_tensors_move_nothing(run):
    assert run(on_tensors_without_values) == [4] * 4


def on_split():
    x = torch.tensor([1 << dist.get_rank()])
    with ferry_group() as group:
        part = dist.split_group(group, [[0, 3], [1]], timedelta(seconds=PATIENCE))
        if dist.get_rank() != 2:
            dist.all_reduce(x, group=part)
            dist.destroy_process_group(part)
    return x.item()


def test_split_group(run):
    assert run(on_split) == [0b1001, 0b10, 0b100, 0b1001]


def sparse_rows(rank):
    """Rank 0 has none, and the others repeat one."""
    rows = torch.tensor([[rank, 0, rank]])[:, :rank]
    return torch.sparse_coo_tensor(rows, torch.full([rank, 2], 1.0 + rank), (5, 2))


def on_sparse():
    rank, x = dist.get_rank(), sparse_rows(dist.get_rank())
    with ferry_group() as group:
        if rank == 3:
            dist.barrier()
        work = dist.all_reduce(x, group=group, async_op=True)
        later = dist.all_reduce(dense := torch.ones(1), group=group, async_op=True)
        if rank != 3:
            dist.barrier()
        assert work.get_future().wait()[0] is x and later.wait() and dense.item() == 4
        twice = torch.ones(1).to_sparse()
        assert all(
            [w.wait() for w in [dist.all_reduce(twice, group=group, async_op=True) for _ in "12"]]
        )
        assert twice.to_dense().item() == 16
        with pytest.raises(ferry.Mismatch, match=r"rank 2 has torch.float32\[4\]"):
            dist.all_reduce(torch.ones(4 if rank == 2 else 3).to_sparse(), group=group)
    return x.to_dense().tolist()


def test_a_sparse_all_reduce_adds_up_and_does_not_block(run):
    assert run(on_sparse) == [sum(sparse_rows(rank).to_dense() for rank in range(4)).tolist()] * 4


def on_sparse_ddp(backend):
    torch.manual_seed(0)
    table = torch.nn.Embedding(6, 2, sparse=True)
    with ferry_group() as group:
        ddp = DistributedDataParallel(table, process_group=group if backend == "ferry" else None)
        ddp(torch.tensor([dist.get_rank(), 5])).square().sum().backward()
    return table.weight.grad.to_dense().flatten().tolist()


def test_ddp_gives_gloos_sparse_gradients(run):
    assert run(on_sparse_ddp, "ferry")[0] == pytest.approx(run(on_sparse_ddp, "gloo")[0])


def on_mixed(backends):
    group = dist.new_group(backend=backends, timeout=timedelta(seconds=PATIENCE))
    with torch.profiler.profile() as profile:
        dist.all_reduce(torch.ones(1), group=group)
    dist.destroy_process_group(group)
    return {event.name for event in profile.events()} & {"gloo:all_reduce", "ferry:all_reduce"}


@pytest.mark.parametrize("backends", ["cpu:gloo,cuda:ferry", "cpu:ferry,cuda:gloo"])
def test_each_device_of_a_mixed_string_gets_its_own_backend(run, backends):
    assert run(on_mixed, backends) == [{backends.split(",")[0][4:] + ":all_reduce"}] * 4


def on_mixed_before_2_16():
    dist.Backend.register_backend("ferry", ProcessGroup, devices=["cpu", "cuda"])
    try:
        with pytest.warns(UserWarning, match="sends all devices of 'cpu:gloo,cuda:ferry'"):
            return on_mixed("cpu:gloo,cuda:ferry")
    finally:
        tensorferry.torch.register()


def test_an_older_pytorch_says_that_it_cannot_mix_backends(run):
    assert run(on_mixed_before_2_16) == [{"ferry:all_reduce"}] * 4
