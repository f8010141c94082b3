"""Failures that users of other systems have reported. Forks are in process_test.py, and the cases
for every dtype in collectives_test.py."""

import pickle
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch

import tensorferry as ferry
from harness import Job, assert_error, connect

GUARD = 77


def guarded(*shape, dtype=torch.float32):
    return torch.full(shape, GUARD, dtype=dtype)


def every_collective(group, shape):
    """Calls by name, and the tensors that they use."""
    x, out = guarded(*shape), guarded(*shape)
    inputs, outputs = ([guarded(*shape) for _ in range(group.size)] for _ in range(2))
    calls = {
        "all_gather": lambda: group.all_gather(outputs, x),
        "all_gather_shared": lambda: group.all_gather_shared(x),
        "all_reduce": lambda: group.all_reduce(x),
        "all_to_all": lambda: group.all_to_all(outputs, inputs),
        "broadcast": lambda: group.broadcast(x),
        "gather": lambda: group.gather(outputs, x),
        "reduce": lambda: group.reduce(x),
        "reduce_scatter": lambda: group.reduce_scatter(out, inputs),
        "scatter": lambda: group.scatter(out, inputs),
    }
    return calls, [x, out, *inputs, *outputs]


@pytest.mark.parametrize("shapes", [((4,), (8,)), ((2, 3), (3, 2))])
def test_different_shapes_are_a_mismatch_that_gives_both(job, shapes):
    names = [f"float32{list(shape)}".replace(" ", "") for shape in shapes]
    for error in job.errors(lambda group: group.all_gather([], torch.ones(shapes[group.rank % 2]))):
        assert_error(error, ferry.Mismatch, *names, ranks=[1])
        assert_error(pickle.loads(pickle.dumps(error)), ferry.Mismatch, str(error), ranks=[1])
    job.assert_usable()


def test_different_dtypes_are_a_mismatch_that_writes_nothing(job):
    xs = [torch.arange(4.0).half(), guarded(4, dtype=torch.bfloat16), guarded(4, dtype=torch.half)]
    for error in job.errors(lambda group: group.broadcast(xs[group.rank])):
        assert_error(error, ferry.Mismatch, "(float16[4]", "(bfloat16[4]", ranks=[1])
    assert (xs[1] == GUARD).all() and (xs[2] == GUARD).all()


def test_different_calls_roots_and_reductions_are_a_mismatch_that_gives_each(job):
    x = guarded(4)
    cases = [
        (lambda g: g.all_reduce(x) if g.rank else g.broadcast(x), "broadcast(", "all_reduce("),
        (lambda g: g.broadcast(x, root=min(g.rank, 1)), "root=0", "root=1"),
        (lambda g: g.all_reduce(x, "max" if g.rank else "sum"), "op=sum", "op=max"),
    ]
    for sequence, (call, *phrases) in enumerate(cases):
        for error in job.errors(call):
            assert_error(error, ferry.Mismatch, f"collective {sequence} ", *phrases, ranks=[0])
    assert (x == GUARD).all()
    job.assert_usable()


VIEWS = {
    "column": lambda base: base[:, 2],
    "step": lambda base: base[1, ::2],
    "transpose": lambda base: base[:3, :2].T,
    "offset": lambda base: base.reshape(-1)[5:11],
    "reversed": lambda base: np.asarray(base)[::-1, ::-2],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_views_get_the_right_values_and_their_gaps_are_untouched(job, view):
    bases = [torch.arange(24).reshape(4, 6) * 100**rank for rank in range(3)]
    expected = [base.clone().numpy() for base in bases]
    for wanted in expected:
        view(wanted)[...] = view(sum(bases).numpy())
    job.run(lambda group: group.all_reduce(view(bases[group.rank])))
    assert np.array_equal(bases, expected)


def test_columns_of_one_matrix_serve_as_a_list_of_outputs(job):
    def gather(group):
        out = guarded(2, 4)
        group.all_gather(list(out.T[:3]), torch.tensor(group.rank + 0.5).expand(2))
        return out.tolist()

    assert job.run(gather) == [[[0.5, 1.5, 2.5, GUARD]] * 2] * 3


def test_an_output_with_a_stride_of_zero_is_refused(job):
    errors = job.errors(lambda group: group.broadcast(torch.ones(1).expand(4), root=1))
    assert_error(errors[0], ferry.InvalidArgument, "stride")
    assert_error(errors[1], ferry.Mismatch, "stride", ranks=[0, 2])
    job.assert_usable()


def test_empty_tensors_give_empty_results(job):
    def call_all(group):
        results = {name: call() for name, call in every_collective(group, (1, 0, 2))[0].items()}
        group.all_gather(made := [], torch.ones(1, 0, 2))
        return results["all_gather_shared"].shape, [part.shape for part in made]

    assert job.run(call_all) == [((3, 1, 0, 2), [(1, 0, 2)] * 3)] * 3
    job.assert_usable()


def test_an_empty_tensor_on_one_rank_only_is_a_mismatch(job):
    def call_all(group):
        calls, tensors = every_collective(group, (1, 1 if group.rank else 0, 2))
        for call in calls.values():
            with pytest.raises(ferry.Mismatch) as caught:
                call()
            assert 0 in caught.value.ranks
        assert all((tensor == GUARD).all() for tensor in tensors)

    job.run(call_all)
    job.assert_usable()


def test_a_group_made_again_with_other_members_waits_for_them(cluster):
    with Job(cluster, [0, 1]) as old, connect(cluster, 2) as newcomer:
        old.run(lambda group: group.barrier())
        for group in old.groups:
            group.close()

        def join_and_pass(client, rank):
            with client.group(old.name, rank, 2) as group:
                group.barrier()
                return group.all_gather_shared(np.array(id(client))).tolist()

        with ThreadPoolExecutor() as threads:
            early = threads.submit(join_and_pass, old.clients[0], 0)
            assert not wait([early], timeout=1).done
            assert (
                join_and_pass(newcomer, 1) == early.result() == [id(old.clients[0]), id(newcomer)]
            )


def read_only():
    return np.frombuffer(bytes(48), np.float32)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"out": guarded(11)}, "the output is float32[11]"),
        ({"out": [guarded(4)]}, "has 1 tensors"),
        ({"out": [guarded(4)] * 3}, "overlap"),
        ({"out": read_only()}, "read-only"),
        ({"out": None}, "out is None"),
        ({"out": guarded(12).cfloat().conj()}, "conjugate"),
        ({"x": "weights\ud800"}, "x is 'weights"),
        ({"x": torch.ones(4, device="meta")}, "on meta"),
        ({"x": np.array(list("abcd"))}, "give numbers"),
        ({"x": torch.ones([1] * 17)}, "16"),
        ({"timeout": float("nan")}, "timeout is nan"),
        ({"sync_op": False, "use_calc_stream": True}, "use_calc_stream"),
    ],
)
def test_one_ranks_invalid_call_fails_on_all_and_the_next_works(job, arguments, reason):
    def gather(group):
        group.all_gather(
            **{"out": guarded(12), "x": torch.ones(4)} | (arguments if group.rank == 1 else {})
        )

    first, own, last = job.errors(gather)
    assert_error(own, ferry.InvalidArgument, reason)
    for error in first, last:
        assert_error(error, ferry.Mismatch, "rank 1 had a call refused", reason, ranks=[1])
    job.assert_usable()


@pytest.mark.parametrize("arguments", [{"root": 3}, {"root": 2**40}, {"root": "0"}, {"op": "mean"}])
def test_one_ranks_invalid_root_or_reduction_fails_on_all(job, arguments):
    errors = job.errors(lambda g: g.reduce(torch.ones(4), **(arguments if g.rank == 1 else {})))
    assert list(map(type, errors)) == [ferry.Mismatch, ferry.InvalidArgument, ferry.Mismatch]
    assert all(repr(*arguments.values()) in str(error) for error in errors)
    job.assert_usable()


def test_two_jobs_may_use_one_name_in_two_namespaces_only(cluster):
    with (
        Job(cluster, [0, 1], name="trainers", namespace="first") as first,
        Job(cluster, [1, 0], name="trainers", namespace="second") as second,
        connect(cluster, 2, namespace="first") as intruder,
    ):
        waiting = first.groups[0].barrier(sync_op=False)
        second.assert_usable()
        with pytest.raises(ferry.AlreadyExists, match="rank 1"):
            intruder.group("trainers", rank=1, size=2)
        assert not waiting.done()
        first.groups[1].barrier()
        waiting.wait()
