"""What the backend does beyond single collectives. Functions named on_* run on each worker."""

import contextlib
import copy
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import tensorferry as ferry
import tensorferry.torch
from harness import PATIENCE, assert_error
from tensorferry.torch.backend import Backend
from tensorferry.torch.process_group import ProcessGroup
from workers import ferry_group


def on_release(make, function, *arguments):
    dist.Backend.register_backend("ferry", make, devices=["cpu", "cuda"])
    try:
        return function(*arguments)
    finally:
        tensorferry.torch.register()


@pytest.fixture(params=[Backend, ProcessGroup], ids=["Backend", "as before PyTorch 2.16"])
def run(request, cluster, workers):
    addresses = [cluster.addresses[node] for node in (0, 1, 1, 0)]
    return lambda *call: workers.run(addresses, on_release, request.param, *call)


def on_futures():
    rank, x = dist.get_rank(), torch.tensor([1 << dist.get_rank()])
    with ferry_group() as group:
        if rank == 3:
            dist.barrier()
        work = dist.all_reduce(x, group=group, async_op=True)
        # A callback may make a collective call of its own, and wait for that one's future.
        future = work.get_future().then(
            lambda summed: dist.all_reduce(summed.value()[0] * 2, group=group, async_op=True)
            .get_future()
            .wait()
        )
        if rank != 3:
            assert not work.is_completed() and not future.done()
            with pytest.raises(ferry.Timeout, match="still running"):
                work.wait(timedelta(milliseconds=10))
            dist.barrier()
        doubled = future.wait()[0].item()
        assert work.is_completed() and work.result()[0] is x
        return x.item(), doubled


def test_futures_end_with_their_work_and_chain(run):
    assert run(on_futures) == [(15, 120)] * 4


def on_failing_future():
    with ferry_group() as group:
        x = torch.ones(3 if dist.get_rank() == 2 else 4)
        work = dist.all_reduce(x, group=group, async_op=True)
        with pytest.raises(RuntimeError, match=r"rank 2 called all_reduce\(float32\[3\]"):
            work.get_future().then(lambda future: future.value()).wait()
        with pytest.raises(ferry.Mismatch) as caught:
            work.wait()
        assert (x == 1).all()
        # This one is waited for by PyTorch's C++.
        with pytest.raises(RuntimeError, match="ranks disagree"):
            functional.wait_tensor(functional.all_reduce(x, "sum", group))
        dist.barrier(group)
        return caught.value


def test_errors_reach_futures_and_functional_collectives(run):
    for error in run(on_failing_future):
        assert_error(error, ferry.Mismatch, ranks=[2])


def on_subgroups():
    rank, x = dist.get_rank(), torch.tensor([1 << dist.get_rank()])
    with ferry_group([0, 1, 3]) as most, ferry_group([1, 2]) as pair:
        if rank != 2:
            dist.all_reduce(x, group=most)
        if rank in (1, 2):
            dist.broadcast(x, src=1, group=pair)
            assert dist.get_backend(pair) == "ferry"
        dist.barrier()
    return x.item()


def test_new_group_takes_any_ranks(run):
    assert run(on_subgroups) == [0b1011] * 4


def on_objects():
    rank = dist.get_rank()
    everyone, roots, told, own, sent = [None] * 4, [None] * 4, [{"from": rank}], [None], [rank]
    with ferry_group() as group:
        dist.all_gather_object(everyone, "é" * rank, group)
        dist.gather_object({rank}, roots if rank == 1 else None, dst=1, group=group)
        dist.broadcast_object_list(told, src=2, group=group)
        dist.scatter_object_list(own, [[i] * i for i in range(4)], src=3, group=group)
        if rank == 0:
            dist.send_object_list(["hello"], dst=1, group=group)
        if rank == 1:
            assert dist.recv_object_list(sent, src=0, group=group) == 0
            assert sent == ["hello"] and roots == [{0}, {1}, {2}, {3}]
    return everyone, told, own


def test_object_collectives(run):
    everyone = ["", "é", "éé", "ééé"]
    assert run(on_objects) == [(everyone, [{"from": 2}], [[rank] * rank]) for rank in range(4)]


def on_ring():
    rank, left, right = dist.get_rank(), torch.zeros(300_000), torch.zeros(2)
    with ferry_group() as group:
        operations = [
            dist.P2POp(dist.isend, torch.full_like(left, rank), (rank + 1) % 4, group),
            dist.P2POp(dist.isend, torch.full_like(right, rank), (rank - 1) % 4, group),
            dist.P2POp(dist.irecv, left, (rank - 1) % 4, group),
            dist.P2POp(dist.irecv, right, (rank + 1) % 4, group),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
    return left.unique().item(), right.unique().item()


def test_batch_isend_irecv_when_all_send_first(run):
    assert run(on_ring) == [(3, 1), (0, 2), (1, 3), (2, 0)]


def on_any_source():
    x = torch.tensor(10 * dist.get_rank())
    with ferry_group([0, 2, 3]) as group:
        if dist.get_rank() in (0, 3):
            dist.send(x, 2, group)
        if dist.get_rank() == 2:
            return {dist.recv(x, group=group): x.item() for _ in range(2)}


def test_recv_from_any_rank_says_who_sent(run):
    assert run(on_any_source)[2] == {0: 0, 3: 30}


def on_premultiplied():
    rank = dist.get_rank()
    op = dist.ReduceOp.PREMUL_SUM(torch.tensor([2.0**-rank]) if rank % 2 else 2.0**-rank)
    everywhere, at_root, x = (torch.arange(4.0) * 8 for _ in range(3))
    part, listed = torch.empty(1), torch.empty(1)
    with ferry_group() as group:
        dist.all_reduce(everywhere, op, group, async_op=True).get_future().wait()
        dist.reduce(at_root, 2, op, group)
        dist.reduce_scatter_tensor(part, x, op, group)
        dist.reduce_scatter(listed, list(x.split(1)), op, group)
    return everywhere.tolist(), at_root.tolist(), x.tolist(), part.item(), listed.item()


def test_premul_sum_scales_each_input_and_leaves_it_alone(run):
    given, total = [0, 8, 16, 24], [0, 15, 30, 45]
    assert run(on_premultiplied) == [
        (total, total if rank == 2 else given, given, total[rank], total[rank]) for rank in range(4)
    ]


def on_chained_premultiplied():
    op, x, all_x = dist.ReduceOp.PREMUL_SUM(0.5), torch.ones(1), torch.empty(4)
    with ferry_group() as group:
        works = [dist.all_reduce(x, op, group, True) for op in (dist.ReduceOp.SUM, op, op)]
        dist.all_gather_into_tensor(all_x, x, group)
        assert all(work.wait() for work in works)
    return all_x.tolist()


def test_premul_sum_keeps_its_place_among_calls_in_flight(run):
    assert run(on_chained_premultiplied) == [[4 * 2 * 2] * 4] * 4


def on_destroying():
    rank, x = dist.get_rank(), torch.ones(1)
    with ferry_group() as group:
        dist.irecv(torch.ones(1), (rank + 1) % 4, group)
        if rank == 3:
            dist.barrier()
        dist.all_reduce(x, group=group, async_op=True)
        if rank != 3:
            dist.barrier()
    return x.item()


def test_destroying_a_group_finishes_its_collectives_but_not_its_receives(run):
    for _ in range(10):
        assert run(on_destroying) == [4] * 4


def on_never_waiting():
    with ferry_group() as group:
        outputs = weakref.WeakSet()
        for _ in range(200):
            outputs.add(x := torch.ones(1))
            dist.all_reduce(x, group=group, async_op=True)
            dist.barrier(group)
        return len(outputs)


def test_works_that_no_one_waits_for_do_not_pile_up(run):
    assert max(run(on_never_waiting)) < 20


def on_shorthands(backend):
    rank = dist.get_rank()
    largest, last, total = (torch.tensor([1.0 + rank]) for _ in range(3))
    parts = [torch.zeros(1) for _ in range(4)]
    with ferry_group() as group:
        group = group if backend == "ferry" else dist.group.WORLD
        group.allgather(parts, largest).wait()
        group.allreduce(largest, op=dist.ReduceOp.MAX).wait()
        group.broadcast(last, 2).wait()
        group.allreduce([total]).wait()
        group.barrier().wait()
        if rank < 2:
            (group.recv if rank else group.send)([total], 1 - rank, tag=3).wait()
    return torch.cat([largest, last, total, *parts]).tolist()


def test_the_groups_own_methods_take_their_short_forms(run):
    assert run(on_shorthands, "ferry") == run(on_shorthands, "gloo")


def on_ddp(backend, manner):
    torch.manual_seed(dist.get_rank())
    with ferry_group() as group:
        group = group if backend == "ferry" else None
        layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        model = ddp = DistributedDataParallel(layers, process_group=group)
        steps, context = 2, contextlib.nullcontext()
        if manner == "compiled":
            model = torch.compile(ddp, backend="eager")
        elif manner == "hooked":
            ddp.register_comm_hook(group, fp16_compress_hook)
        else:
            steps, context = 1 + dist.get_rank(), ddp.join(divide_by_initial_world_size=False)
        with context:
            for _ in range(steps):
                model(torch.randn(8, 2)).sin().sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in layers.parameters()]).tolist()


@pytest.mark.parametrize("manner", ["compiled", "hooked", "with uneven inputs"])
def test_ddp_gives_gloos_gradients(run, manner):
    tolerance = 1e-2 if manner == "hooked" else 1e-4  # The hook sends float16.
    for ours, gloos in zip(run(on_ddp, "ferry", manner), run(on_ddp, "gloo", manner), strict=True):
        assert ours == pytest.approx(gloos, rel=tolerance, abs=tolerance)


class Chatty(torch.nn.Linear):
    def forward(self, x):
        for work in [
            dist.all_reduce(torch.ones(1), group=self.group, async_op=True) for _ in range(50)
        ]:
            work.wait()
        return super().forward(x)


def on_join_with_many_in_flight():
    with ferry_group() as group:
        (model := Chatty(2, 2)).group = group
        ddp = DistributedDataParallel(model, process_group=group)
        with ddp.join(divide_by_initial_world_size=False):
            ddp(torch.full([2], dist.get_rank() + 0.0)).sum().backward()
    return model.weight.grad.unique().item()


def test_ddps_join_outlasts_any_number_of_other_collectives(run):
    assert run(on_join_with_many_in_flight) == [1.5] * 4


def on_uneven():
    rank, parts, own = dist.get_rank(), [torch.zeros(i) for i in range(4)], torch.zeros(3)
    with ferry_group() as group:
        dist.all_gather(parts, torch.full([rank], rank + 0.5), group)
        dist.reduce_scatter(own[:rank], parts, group=group)
    return torch.cat(parts).tolist(), own[:rank].tolist()


def test_lists_may_be_uneven(run):
    gathered = [1.5, 2.5, 2.5, 3.5, 3.5, 3.5]
    assert run(on_uneven) == [(gathered, [4 * rank + 2] * rank) for rank in range(4)]


def on_coalesced(device):
    rank = dist.get_rank()
    a, b, gathered = torch.ones(2), torch.full([3], rank), torch.zeros(4)
    with ferry_group() as group:
        with dist._coalescing_manager(group, device, async_ops=True) as manager:
            dist.all_reduce(a, group=group)
            dist.all_reduce(b, group=group)
        manager.wait()
        with dist._coalescing_manager(group, device):
            dist.all_gather_into_tensor(gathered, a[:1] * rank, group)
    return a.tolist(), b.tolist(), gathered.tolist()


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
def test_coalescing(run, device):
    assert run(on_coalesced, device) == [([4, 4], [6, 6, 6], [0, 4, 8, 12])] * 4


def on_refusal():
    with ferry_group() as group:
        x = torch.ones(2).to_sparse() if dist.get_rank() == 1 else torch.ones(2)
        with pytest.raises(ferry.Error, match="sparse") as caught:
            dist.all_reduce(x, dist.ReduceOp.MAX, group)
        dist.barrier(group)
    return caught.type


def test_one_ranks_refusal_reaches_the_others(run):
    assert run(on_refusal) == [ferry.Mismatch, ferry.InvalidArgument] + [ferry.Mismatch] * 2


def on_late_rank():
    with ferry_group() as group:
        if dist.get_rank() == 2:
            dist.barrier()
        with pytest.raises(ferry.Timeout) as caught:
            patience = 2 if dist.get_rank() == 0 else PATIENCE
            dist.monitored_barrier(group, timedelta(seconds=patience))
        if dist.get_rank() != 2:
            dist.barrier()
    return caught.value.ranks


def test_a_timeout_names_the_late_rank(run):
    assert run(on_late_rank) == [[2]] * 4


def on_checkpoint(path):
    import torch.distributed.checkpoint as checkpoint

    saved = {"weight": torch.arange(6.0), "step": 7}
    loaded = copy.deepcopy(saved) | {"weight": torch.zeros(6)}
    with ferry_group() as group:
        checkpoint.async_save(saved, checkpoint_id=path, process_group=group).result()
        checkpoint.load(loaded, checkpoint_id=path, process_group=group)
    return loaded["weight"].tolist()


def test_distributed_checkpoint(run, tmp_path):
    assert run(on_checkpoint, tmp_path) == [[0, 1, 2, 3, 4, 5]] * 4


def on_joining():
    start = time.monotonic()
    with pytest.raises(ferry.Unavailable) as caught:
        dist.new_group(backend="ferry", timeout=timedelta(seconds=PATIENCE))
    assert time.monotonic() - start < PATIENCE, "it waited for the timeout"
    return caught.value


def test_all_ranks_are_told_of_daemons_that_are_not_in_one_cluster(cluster, workers):
    with ferry.LocalCluster(flags=["--node_name=stray"]) as other:
        addresses = [*cluster.addresses[:2], other.addresses[0], cluster.addresses[2]]
        for error in workers.run(addresses, on_joining):
            assert_error(error, ferry.Unavailable, "rank 2 ('stray') are not in one cluster")


def test_all_ranks_are_told_of_one_that_has_no_daemon(cluster, workers, folder):
    addresses = [*cluster.addresses, f"unix:{folder}/absent"]
    for error in workers.run(addresses, on_joining):
        assert_error(error, ferry.Unavailable, "no daemon answers at", "absent")
