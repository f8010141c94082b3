"""The package's collectives, against their definitions written in PyTorch."""

import functools
import operator
import random

import numpy as np
import pytest
import torch

import tensorferry as ferry
from harness import DTYPES, Job, assert_error, random_bits, same_bits

COLLECTIVES = ["all_gather", "all_reduce", "all_to_all", "broadcast", "gather", "reduce"]
COLLECTIVES += ["reduce_scatter", "scatter"]


class Placed:
    """A tensor argument of a random kind and layout, inside a larger one that must not change."""

    def __init__(self, client, values, rng):
        steps = [rng.choice([1, 1, 2, 3]) for _ in values.shape]
        order = rng.sample(range(values.dim()), values.dim())
        if rng.random() < 0.4:
            steps, order = [1] * values.dim(), sorted(order)
        strides, extent = [0] * values.dim(), 1
        for axis in reversed(order):
            strides[axis] = extent * steps[axis]
            extent = strides[axis] * max(values.shape[axis], 1)
        self._layout = (values.shape, strides, rng.randrange(3))
        self._before = random_bits([extent + 4], values.dtype, rng.randrange(1000))
        self._before.as_strided(*self._layout).copy_(values)

        kind = rng.choice(["torch", "numpy", "view", "ferry"])
        self._base = client.tensor(self._before).torch() if kind == "view" else self._before.clone()
        self.argument = self._base.as_strided(*self._layout)
        if kind == "numpy" and values.dtype.itemsize > 2:
            self.argument = self.argument.numpy()
        if kind == "ferry":
            self.argument = client.tensor(values)
        self.expected = values

    def check(self):
        if isinstance(self.argument, ferry.Tensor):
            assert same_bits(self.argument.torch(), self.expected)
        else:
            self._before.as_strided(*self._layout).copy_(self.expected)
            assert same_bits(self._base, self._before)


class Trial:
    """One random call on every rank."""

    def __init__(self, job, name, rng):
        self.job, self.name, self.rng, self.placed = job, name, rng, []
        self.ranks = range(job.size)
        self.root = rng.randrange(job.size)
        self.reduces = "reduce" in name
        self.dtype = rng.choice(["uint8", "int16", "int64"] if self.reduces else DTYPES)
        self.tail = [rng.choice([0, 1, 2, 3, 5, 7]) for _ in range(rng.randrange(3))]
        self.rows = rng.choice([1, 2, 3, 9001])
        self.uneven = name in ("all_gather", "all_to_all", "reduce_scatter") and rng.random() < 0.5
        self.arguments = getattr(self, name)()

    def new(self, rows=None):
        shape = [self.rows if rows is None else rows, *self.tail]
        return random_bits(shape, self.dtype, self.rng.randrange(1 << 30))

    def lengths(self):
        return [self.rng.randrange(3) * self.rows if self.uneven else self.rows for _ in self.ranks]

    def place(self, rank, given=None, expected=None):
        values = self.new(len(expected)) if given is None else given
        self.placed.append(Placed(self.job.clients[rank], values, self.rng))
        if expected is not None:
            self.placed[-1].expected = expected
        return self.placed[-1].argument

    def parts(self, rank, side, parts):
        if self.uneven or self.rng.random() < 0.5:
            return [self.place(rank, **{side: part}) for part in parts]
        return self.place(rank, **{side: torch.cat(parts)})

    def all_gather(self):
        xs = [self.new(rows) for rows in self.lengths()]
        return [(self.parts(r, "expected", xs), self.place(r, xs[r])) for r in self.ranks]

    def gather(self):
        xs = [self.new() for _ in self.ranks]
        out = self.parts(self.root, "expected", xs)
        return [
            (out if r == self.root else None, self.place(r, xs[r]), self.root) for r in self.ranks
        ]

    def scatter(self):
        xs = [self.new() for _ in self.ranks]
        x = self.parts(self.root, "given", xs)
        return [
            (self.place(r, None, xs[r]), x if r == self.root else None, self.root)
            for r in self.ranks
        ]

    def broadcast(self):
        x = self.new()
        return [(self.place(r, x if r == self.root else None, x), self.root) for r in self.ranks]

    def all_reduce(self):
        xs = [self.new() for _ in self.ranks]
        return [(self.place(r, xs[r], sum(xs)),) for r in self.ranks]

    def reduce(self):
        xs = [self.new() for _ in self.ranks]
        return [
            (self.place(r, xs[r], sum(xs) if r == self.root else None), self.root)
            for r in self.ranks
        ]

    def reduce_scatter(self):
        lengths = self.lengths()
        xs = [[self.new(rows) for rows in lengths] for _ in self.ranks]
        return [
            (self.place(r, None, sum(x[r] for x in xs)), self.parts(r, "given", xs[r]))
            for r in self.ranks
        ]

    def all_to_all(self):
        xs = [[self.new(rows) for rows in self.lengths()] for _ in self.ranks]

        def arguments(rank):
            wanted = [x[rank] for x in xs]
            if self.rng.random() < 0.5:
                return self.parts(rank, "expected", wanted), self.parts(rank, "given", xs[rank])
            out, x = (
                self.place(rank, None, torch.cat(wanted)),
                self.place(rank, torch.cat(xs[rank])),
            )
            return out, x, list(map(len, wanted)), list(map(len, xs[rank]))

        return [arguments(rank) for rank in self.ranks]


@pytest.mark.parametrize("seed", range(24))
def test_any_shapes_strides_and_placement(cluster, seed):
    rng = random.Random(seed)
    nodes = [rng.randrange(1 + seed % 3) for _ in range(1 + seed % 5)]
    with Job(cluster, nodes, remote=seed % 4 == 3) as job:
        trials = [Trial(job, name, rng) for name in rng.sample(COLLECTIVES * 2, 16)]
        sync_ops = [[rng.random() < 0.3 for _ in trials] for _ in nodes]

        def call_all(group):
            tasks = [
                getattr(group, trial.name)(*trial.arguments[group.rank], sync_op=sync_op)
                for trial, sync_op in zip(trials, sync_ops[group.rank], strict=True)
            ]
            for task in tasks:
                task.wait()

        job.run(call_all)
        for trial in trials:
            for placed in trial.placed:
                placed.check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("count", [1000, 1_300_001])
def test_all_ranks_get_the_same_bits_run_after_run(cluster, dtype, count):
    xs = torch.randn(5, count, generator=torch.Generator().manual_seed(1)).to(dtype)
    results = []
    for _ in range(2):
        with Job(cluster, [2, 0, 1, 0, 2]) as job:
            results += (outputs := [x.clone() for x in xs])
            job.run(lambda group, outputs=outputs: group.all_reduce(outputs[group.rank]))
    assert all(same_bits(result, results[0]) for result in results)
    # Each node's partial sum is rounded once, and then the total.
    error = (results[0].double() - xs.double().sum(0)).abs()
    assert (error <= 2 * torch.finfo(dtype).eps * xs.double().abs().sum(0) + 1e-7).all()


@pytest.mark.parametrize(("dtype", "large"), [(torch.float16, 2048), (torch.bfloat16, 256)])
def test_16_bit_floats_accumulate_in_float32_within_a_node(cluster, dtype, large):
    xs = [torch.full([100], value, dtype=dtype) for value in (large, 1, 1)]
    assert (xs[0] + xs[1] + xs[2] == large).all()
    with Job(cluster, [0, 0, 0]) as job:
        job.run(lambda group: group.all_reduce(xs[group.rank]))
    assert (xs[0] == large + 2).all()


def test_a_float16_average_survives_a_sum_that_overflows(job):
    xs = [torch.full([5], 60000, dtype=torch.float16) for _ in range(3)]
    job.run(lambda group: group.all_reduce(xs[group.rank], "avg"))
    assert (xs[0] == 60000).all()


@pytest.mark.parametrize("nodes", [[0, 0, 1, 1], [0, 0, 0, 1], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("count", [3, 20_001, 700_001])
def test_a_narrow_result_that_fits_does_not_depend_on_the_nodes(cluster, nodes, count):
    trials = [
        (torch.float16, "sum", [40000, 40000, -40000, -39008]),
        (torch.float16, "avg", [40000, 40000, -40000, -39008]),
        (torch.float16, "prod", [512, 512, 2**-12, 3]),
        (torch.float16, "prod", [2**-14, 2**-14, 4096, 4096]),
        (torch.float16, "max", [1, -60000, 60000, 2]),
        (torch.float8_e4m3fn, "sum", [384, 384, -448, -256]),
        (torch.float8_e5m2, "prod", [512, 512, 2**-12, 3]),
        (torch.float8_e5m2, "min", [1, -torch.inf, 3, 2]),
    ]
    oracles = {"sum": torch.sum, "avg": torch.mean, "prod": torch.prod}
    oracles |= {"min": torch.min, "max": torch.max}

    def check(group):
        results = []
        for dtype, op, values in trials:
            x = torch.full([count], float(values[group.rank])).to(dtype)
            everywhere, at_root, part = x.clone(), x.clone(), torch.empty_like(x)
            group.all_reduce(everywhere, op)
            group.reduce(at_root, 0, op)
            group.reduce_scatter(part, [x] * group.size, op)
            exact = oracles[op](torch.tensor(values[: group.size], dtype=torch.float64))
            expected = exact.expand(count).to(dtype)
            outputs = [everywhere, part] + [at_root] * (group.rank == 0)
            results += [(dtype, op) for output in outputs if not same_bits(output, expected)]
        return results

    with Job(cluster, nodes) as job:
        assert job.run(check) == [[]] * len(nodes)


def test_calls_in_flight_on_one_array_run_in_order(job):
    def triple_often(group):
        x, other = np.ones(3, np.int64), [np.array([i]) for i in range(100)]
        tasks = [group.all_reduce(number, sync_op=False) for number in other]
        tasks += [group.all_reduce(x, sync_op=False) for _ in range(20)]
        tasks[-1].wait()
        assert all(task.wait() is None and task.done() for task in tasks)
        return x.tolist(), np.concatenate(other).tolist()

    assert job.run(triple_often) == [([3**20] * 3, list(range(0, 300, 3)))] * 3


def test_a_strided_view_and_its_tensor_are_used_in_order(cluster):
    def triple_twice(group):
        client = job.clients[group.rank]
        tensor = client.tensor(np.ones((1000, 1000), np.float32))
        view = tensor.numpy()
        group.all_reduce(view.T, sync_op=False)
        group.all_reduce(tensor, sync_op=False)
        group.all_reduce(view[::-1], sync_op=False)
        return np.unique(tensor.numpy()[::-1].copy()).tolist()

    with Job(cluster, [0, 0, 0]) as job:
        assert job.run(triple_twice) == [[27]] * 3


@pytest.mark.parametrize("in_daemon", [False, True])
def test_a_call_that_waits_for_an_earlier_one_on_its_array_heeds_its_timeout(cluster, in_daemon):
    with Job(cluster, [0, 0]) as job:
        x = job.clients[0].zeros(4, "int8").numpy() if in_daemon else np.zeros(4, np.int8)
        job.groups[0].all_reduce(x, sync_op=False)
        with pytest.raises(ferry.Timeout, match="50ms"):
            job.groups[0].all_reduce(x[::2], timeout=0.05)
        with pytest.raises(ferry.Error):
            job.groups[1].all_reduce(np.zeros(4, np.int8))
            job.groups[1].barrier()


def test_the_input_may_be_its_own_part_of_the_output(job):
    def gather_and_scatter(group):
        out = (
            job.clients[group.rank].zeros(6, "int32").torch()
            if group.rank
            else torch.zeros(6).int()
        )
        own = out[2 * group.rank :][:2].fill_(group.rank + 1)
        group.all_gather(out, own)
        group.reduce_scatter(own, out)
        return out.tolist()

    assert job.run(gather_and_scatter) == [
        [3, 3, 2, 2, 3, 3],
        [1, 1, 6, 6, 3, 3],
        [1, 1, 2, 2, 9, 9],
    ]


@pytest.mark.parametrize("sync_op", [True, False])
def test_results_are_of_the_inputs_kind(job, sync_op):
    def gather(group):
        x = torch.full([2], group.rank)
        x = [x, x.numpy(), job.clients[2].tensor(x)][group.rank]
        everywhere, at_root = [], []
        group.all_gather(everywhere, x, sync_op).wait()
        group.gather(at_root, x, 2, sync_op).wait()
        shared = group.all_gather_shared(x, sync_op)
        shared = shared if sync_op else shared.wait()
        assert {type(result) for result in [shared, *everywhere, *at_root]} == {type(x)}
        assert len(at_root) == (3 if group.rank == 2 else 0)
        for parts in [np.from_dlpack(shared), everywhere] + [at_root] * (group.rank == 2):
            assert [np.from_dlpack(part).tolist() for part in parts] == [[0, 0], [1, 1], [2, 2]]

    job.run(gather)


def test_a_shared_result_takes_one_copy_a_node_and_no_rank_can_spoil_it():
    size = 8 << 20
    with ferry.LocalCluster() as cluster, Job(cluster, [0, 0, 0]) as job:
        xs = [
            client.tensor(np.full(size, rank, np.uint8)) for rank, client in enumerate(job.clients)
        ]
        results = job.run(lambda group: group.all_gather_shared(xs[group.rank]))
        assert int(job.clients[0].status()["memory"][0]["used_bytes"]) == 6 * size

        results[0].torch().fill_(9)
        assert not results[1].numpy().flags.writeable
        with pytest.raises(ferry.InvalidArgument, match="read-only"):
            job.clients[2].move(np.zeros(1), results[2])
        job.clients[0].close()
        for result in results[1:]:
            assert (result.numpy() == np.arange(3)[:, None]).all()


def test_uneven_lengths_that_do_not_pair_up_are_a_mismatch(job):
    outputs = [torch.full([3], 7) for _ in range(3)]
    splits = [[1, 1, 1], [1, 1, 1], [2, 0, 1]]
    errors = job.errors(
        lambda g: g.all_to_all(outputs[g.rank], torch.arange(3), splits[g.rank], [1, 1, 1])
    )
    for error in errors:
        assert_error(error, ferry.Mismatch, "rank 2")
    assert (torch.cat(outputs) == 7).all()
    job.assert_usable()


def by_definition(xs, op):
    combine = {
        "prod": operator.mul,
        "min": torch.minimum,
        "max": torch.maximum,
        "band": operator.and_,
        "bor": operator.or_,
        "bxor": operator.xor,
    }.get(op, operator.add)
    dtype = xs[0].dtype
    wide = torch.cdouble if dtype.is_complex else torch.double if dtype.is_floating_point else int
    result = functools.reduce(combine, [x.to(wide) for x in xs])
    return (result / len(xs) if op == "avg" else result).to(dtype)


@pytest.mark.parametrize("nodes", [[0, 0, 0, 0], [0, 1, 2, 1]], ids=["one node", "three nodes"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_right_or_refused_in_every_reduction(cluster, dtype, nodes):
    dtype = getattr(torch, dtype)
    generator = torch.Generator().manual_seed(6)
    values = torch.randint(-3 if dtype.is_signed else 0, 4, (2, 4, 4, 33), generator=generator)
    xs = (values[0] + 1j * values[1] if dtype.is_complex else values[0]).to(dtype)
    legal = ["sum", "prod"] + ["min", "max"] * (not dtype.is_complex)
    legal += ["avg"] if dtype.is_complex or dtype.is_floating_point else ["band", "bor", "bxor"]

    def reduce_thrice(group, op):
        everywhere, at_root, part = (xs[group.rank].clone() for _ in range(3))
        group.all_reduce(everywhere, op)
        group.reduce(at_root, 1, op)
        group.reduce_scatter(part[0], xs[group.rank], op)
        expected = by_definition(list(xs), op).to(torch.cdouble)
        assert torch.equal(everywhere.to(torch.cdouble), expected), op
        assert torch.equal(part[0].to(torch.cdouble), expected[group.rank]), op
        assert same_bits(at_root, everywhere if group.rank == 1 else xs[group.rank]), op

    with Job(cluster, nodes) as job:
        for op in "sum", "avg", "prod", "min", "max", "band", "bor", "bxor":
            for error in job.errors(functools.partial(reduce_thrice, op=op)):
                if op in legal:
                    assert error is None
                else:
                    assert_error(error, ferry.InvalidArgument, f"there is no {op} of")


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_copied_bit_for_bit(cluster, dtype):
    xs = random_bits([3, 3, 37], dtype, seed=2)

    def copy_every_way(group):
        rank = group.rank
        gathered, at_root, swapped, told, own, sent = random_bits([6, 3, 37], dtype, seed=rank)
        group.all_gather(gathered, xs[rank, 0])
        group.gather(at_root, xs[rank, 0], root=1)
        group.all_to_all(swapped, xs[rank])
        group.broadcast(xs[2] if rank == 2 else told, root=2)
        group.scatter(own[0], xs[1], root=1)
        group.send(xs[rank], (rank + 1) % 3, sync_op=False)
        group.recv(sent, (rank - 1) % 3)
        assert same_bits(group.all_gather_shared(xs[rank]), xs)
        assert same_bits(gathered, xs[:, 0]) and (rank != 1 or same_bits(at_root, xs[:, 0]))
        assert same_bits(swapped, xs[:, rank]) and (rank == 2 or same_bits(told, xs[2]))
        assert same_bits(own[0], xs[1, rank]) and same_bits(sent, xs[rank - 1])

    with Job(cluster, [0, 1, 0]) as job:
        job.run(copy_every_way)


def test_a_large_shared_result_shows_nothing_that_was_written_to_an_earlier_one(cluster):
    with ferry.connect(cluster.addresses[0]) as client, client.group("remapped", 0, 1) as group:
        places = []
        for step in range(8):
            result = group.all_gather_shared(torch.full([2_000_000], float(step)))
            assert bool((result == step).all())
            places.append(result.data_ptr())
            if step % 3 == 1:
                result[0, step * 250_000] = -1
            del result
        with open("/proc/self/maps") as maps:
            assert f"{places[-1]:x}-" in maps.read(), "the mapping is kept for the next result"
