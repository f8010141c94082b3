"""The tracer, against the traced function itself when that is given real tensors."""

import copy
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorferry as ferry
from models import CONFIGS, tiny_model
from tensorferry.torch import trace
from weight_harness import as_torch, assert_same, publish


def weights(**shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


class Engine(torch.nn.Module):
    """`body(engine, tensors)` is its way to load."""

    def __init__(self, body, dtype=torch.float32, **shapes):
        super().__init__()
        self.body = body
        for name, shape in shapes.items():
            self.register_parameter(name, torch.nn.Parameter(torch.full(shape, 7, dtype=dtype)))

    def load_weights(self, stream):
        return self.body(self, dict(stream))


@pytest.fixture
def check(trainer, reader, model):
    """Loads an engine by way of its trace, compares it with a twin, and returns the trace."""

    def run(engine, state, **options):
        publish([trainer] * 2, model, state, 1)
        twin, before = copy.deepcopy(engine), copy.deepcopy(engine.state_dict())
        with torch.no_grad():
            twin.load_weights((name, value.clone()) for name, value in state.items())
        traced = trace(engine.load_weights, reader.describe(model), engine, **options)
        assert_same(engine.state_dict(), before)
        traced.load(reader.fetch(model, layout=traced.layout, ignore=traced.unused).tensors)
        assert_same(engine.state_dict(), twin.state_dict())
        return traced

    return run


def each(**rules):
    """A body that applies each tensor's rule, if the tensor is there."""

    def body(engine, tensors):
        for name, tensor in tensors.items():
            if name in rules:
                rules[name](engine, tensor)

    return body


TRACEABLE = {
    "a box": lambda e, w: e.p.data[1:3, :3].copy_(w.narrow(0, 2, 2)[:, 3:]),
    "a transpose": lambda e, w: e.p.copy_(w[:, :4].t().contiguous()),
    "interleaved rows": lambda e, w: e.p[:3].copy_(w[1::2]),
    "interleaved columns": lambda e, w: e.p[:, ::2].copy_(w[:4, 1::2]),
    "a concatenation": lambda e, w: e.p.copy_(torch.cat([w[4:], w[:2]])),
    "a stack": lambda e, w: e.p.copy_(torch.stack(w.unbind(1)[2:])),
    "a permutation of heads": lambda e, w: e.p.copy_(
        w[:4].view(2, 2, 6).transpose(0, 1).reshape(4, 6)
    ),
    "a reshape": lambda e, w: e.p.view(-1)[3:21].copy_(w[:3].flatten()),
    "a broadcast": lambda e, w: e.p.copy_(w[5]),
    "a diagonal": lambda e, w: e.p[2].copy_(w.diagonal()),
    "zeros for padding": lambda e, w: (e.p[:2].copy_(w[:2]), e.p[2:].fill_(0)),
    "zeros first": lambda e, w: (e.p.zero_(), e.p.__setitem__(1, w[3])),
    "a cast there and back": lambda e, w: e.p.copy_(w[:4].double().to(e.p.dtype)),
    "inference mode": torch.inference_mode()(lambda e, w: e.p.copy_(w.narrow(0, 1, 4).to("cpu"))),
}


@pytest.mark.parametrize("rule", TRACEABLE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_copies_of_views_are_traced(check, rule, dtype):
    engine = Engine(each(w=TRACEABLE[rule]), dtype, p=(4, 6))
    traced = check(engine, weights(w=(6, 6), other=(2,)))
    assert (traced.untraced, traced.unused) == ({}, ["other"])
    assert traced.unfilled == ["p"] * bool((engine.p == 7).any())


def through_a_temporary(engine, tensor):
    temporary = torch.empty(4, 6)
    temporary.copy_(tensor[:4])
    engine.p.copy_(temporary)


def changed_in_place(engine, tensor):
    view = tensor[:4]
    tensor.mul_(2)
    engine.p.copy_(view)


UNTRACEABLE = {
    "mul": lambda e, w: e.p.copy_(w[:4] * 2),
    "mul_": changed_in_place,
    "exp": lambda e, w: (e.p.copy_(w[:4]), e.p.copy_(-torch.exp(e.p))),
    "add_": lambda e, w: e.p.add_(w[:4]),
    "fill_": lambda e, w: e.p.fill_(w[0, 0].item()),
    "index": lambda e, w: e.p.copy_(w[torch.tensor([3, 1, 2, 0])]),
    "as_strided": lambda e, w: e.p.copy_(w.t().contiguous().as_strided((4, 6), (6, 1))),
    "no destination": through_a_temporary,
    "overwrites": lambda e, w: (e.p.copy_(w[:4]), e.p[0].zero_()),
    "one cast": lambda e, w: e.p.copy_(w[:4].bfloat16()),
}


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_anything_else_sends_just_that_tensor_whole(check, reason):
    body = each(w=UNTRACEABLE[reason], plain=lambda e, w: e.q.copy_(w[1]))
    traced = check(Engine(body, p=(4, 6), q=(3,)), weights(w=(6, 6), plain=(2, 3)))
    assert list(traced.untraced) == ["w"] and reason in traced.untraced["w"]
    assert traced.layout.buffers(0) == {"q": (3,), "whole:w": (6, 6)}


def test_tensors_that_share_a_destination_with_an_untraced_one_go_whole_too(check):
    body = each(
        a=lambda e, w: e.p.copy_(w * 3), b=lambda e, w: e.p[0].copy_(w), c=lambda e, w: e.q.copy_(w)
    )
    traced = check(Engine(body, p=(2, 3), q=(3,)), weights(a=(2, 3), b=(3,), c=(3,)))
    assert list(traced.untraced) == ["a", "b"]


def by_a_flag(engine, tensors):
    engine.p.copy_(tensors["w"].t() if tensors["flag"][0] < 1e9 else tensors["w"])


def by_a_flag_or_a_default(engine, tensors):
    try:
        row = int(tensors["flag"].abs().argmax()) + 1
    except Exception:
        row = 0
    engine.p[row].copy_(tensors["w"][0])


def only_in_pairs(engine, tensors):
    if len(tensors) == 2:
        engine.p.copy_(tensors["w"])
        engine.q.copy_(tensors["flag"] + 1)


def by_assignment(engine, tensors):
    engine.q = torch.nn.Parameter(tensors["flag"])


def on_a_thread(engine, tensors):
    with ThreadPoolExecutor(1) as threads:
        threads.submit(lambda: engine.p.data.copy_(tensors["w"]))


def by_the_old_value(engine, tensors):
    engine.p.copy_(tensors["w"].t() if engine.p.sum() > 0 else tensors["w"])


@pytest.mark.parametrize(
    "body, reason",
    [
        (by_a_flag, "needs the values of 'flag'"),
        (by_a_flag_or_a_default, "needs the values of 'flag'"),
        (lambda e, t: e.p.copy_(torch.from_numpy(t["w"].numpy())), "through numpy"),
        (lambda e, t: setattr(e.p, "data", t["w"]), ".data"),
        (by_assignment, "assigns a tensor to 'q'"),
        (by_the_old_value, "reads 'p' before it writes it"),
        (on_a_thread, "on another thread"),
        (lambda e, t: vars(e).setdefault("kept", {}).update(flag=t["flag"]), "keeps a tensor"),
        (lambda e, t: e.p.copy_(t["w"].t_()), "shape in place"),
        (only_in_pairs, "only together with the others"),
    ],
)
def test_where_other_copies_may_depend_on_it_all_tensors_go_whole(check, body, reason):
    traced = check(Engine(body, p=(3, 3), q=(2,)), weights(w=(3, 3), flag=(2,)))
    assert traced.untraced.keys() == {"w", "flag"} and reason in traced.untraced["w"]


def test_a_look_up_in_a_buffer_and_tied_destinations_are_traced(check):
    engine = Engine(each(w=lambda e, w: e.head.copy_(w[e.table[1].item()])), p=(3,))
    engine.head = engine.p
    engine.register_buffer("table", torch.tensor([0, 2]))
    traced = check(engine, weights(w=(4, 3)))
    assert traced.layout.pieces(0) == [ferry.Piece("w", (2, 0), (1, 3), False, None, "p", (0,))]


def test_tensors_of_two_dtypes_in_one_destination_go_whole(check):
    body = each(a=lambda e, w: e.p[0].copy_(w), b=lambda e, w: e.p[1].copy_(w))
    state = weights(a=(3,), b=(3,))
    traced = check(Engine(body, p=(2, 3)), state | {"b": state["b"].half()})
    assert "different dtypes" in traced.untraced["a"]


def test_whole_sends_only_what_is_used(check):
    engine = Engine(each(a=lambda e, w: e.p.copy_(w[0])), p=(3,))
    traced = check(engine, weights(a=(2, 3), b=(3,)), whole="asked")
    assert (traced.untraced, traced.unused) == ({"a": "asked"}, ["b"])


@pytest.mark.parametrize("kind", TRACEABLE)
def test_an_indirect_load_fetches_no_more_than_a_direct_one(check, kind):
    state = weights(w=(6, 6), b=(3,))
    sizes = []
    for direct in True, False:
        traced = check(Engine(each(w=TRACEABLE[kind]), p=(4, 6)), state, direct=direct)
        sizes.append(sum(math.prod(piece.shape) for piece in traced.layout.pieces(0)))
        assert ("p" in traced.layout.buffers(0), traced.untraced) == (direct, {})
    assert sizes[1] <= sizes[0]


def test_the_functions_own_errors_are_raised():
    engine = Engine(lambda e, tensors: e.p.copy_(tensors["w"]), p=(3,))
    with pytest.raises(KeyError, match="'w'"):
        trace(engine.load_weights, {"x": ((3,), "float32")}, engine)
    for shape in (4,), (2, 3):
        with pytest.raises(RuntimeError, match="size|shape|broadcast"):
            trace(engine.load_weights, {"w": (shape, "float32")}, engine)


def random_view(rng, tensor):
    for _ in range(rng.randint(1, 5)):
        axis, other = (rng.randrange(tensor.dim()) for _ in range(2))
        size = tensor.shape[axis]
        tensor = rng.choice(
            [
                lambda t: t.transpose(axis, other),  # noqa: B023
                lambda t: t.contiguous(),
                lambda t: t.chunk(2, axis)[-1],  # noqa: B023
                lambda t: t[(slice(None),) * axis + (slice(size > 1, None, 2),)],  # noqa: B023
                lambda t: t.unflatten(axis, (2, -1) if size % 2 == 0 else (1, -1)),  # noqa: B023
                lambda t: t.flatten(min(axis, other), max(axis, other)),  # noqa: B023
                lambda t: torch.cat([t, t.clone()], axis),  # noqa: B023
            ]
        )(tensor)
    return tensor


def test_random_chains_of_views_are_never_loaded_wrongly(check):
    state = weights(**{f"w{seed}": (4, 6, 4) for seed in range(200)})
    shapes = {f"p{n[1:]}": random_view(random.Random(n), w).shape for n, w in state.items()}

    def body(engine, tensors):
        for name, tensor in tensors.items():
            getattr(engine, f"p{name[1:]}").copy_(random_view(random.Random(name), tensor))

    assert len(check(Engine(body, **shapes), state).untraced) < len(state) / 2


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("preset", ["megatron:tp=2,pp=2", "vllm:tp=2", "zero3:dp=3"])
def test_a_trace_of_a_presets_plan_is_that_preset(trainer, reader, model, family, preset):
    whole = tiny_model(family)
    publish([trainer], model, whole.state_dict(), 1)
    layout = ferry.layout(whole.config, preset)
    tensors = {name: (shape, "float32") for name, shape in layout.tensors.items()}
    boxes = [ferry.Piece(name, (0,) * len(shape), shape) for name, shape in layout.tensors.items()]
    plan = ferry.plan_transfer(ferry.Layout.build(tensors, [(layout.tensors, boxes)]), layout)

    def trace_rank(rank):
        buffers = {name: torch.empty(shape) for name, shape in layout.buffers(rank).items()}

        def load_weights(stream):
            given = dict(stream)
            for transfer in plan:
                box = zip(transfer.offset, transfer.shape, strict=True)
                values = given[transfer.tensor][tuple(slice(at, at + size) for at, size in box)]
                for place in transfer.destinations:
                    if place.rank == rank:
                        place.view(buffers[place.buffer]).copy_(values)

        traced = trace(load_weights, tensors, buffers)
        assert not traced.untraced
        return traced.layout

    joined = ferry.Layout.join(map(trace_rank, range(layout.size)))
    for rank in range(layout.size):
        got = as_torch(reader.fetch(model, layout=joined, rank=rank))
        expected = as_torch(reader.fetch(model, layout=layout, rank=rank))
        assert_same(got, {name: value for name, value in expected.items() if value.any()})
