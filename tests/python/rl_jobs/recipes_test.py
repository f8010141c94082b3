"""Runs the code of docs/weights.md as it stands there, and checks what help() shows."""

import asyncio
import dataclasses
import inspect
import math
import pydoc
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tensorferry as ferry
import tensorferry.torch
import tensorferry.vllm
from architectures import new_model
from daemons import Fleet
from harness import PATIENCE, connect
from operator_tools import command

SECTIONS = dict(
    part.split("\n", 1) for part in Path("docs/weights.md").read_text().split("\n## ")[1:]
)


def blocks(heading):
    return re.findall(r"(?s)```\w+\n(.*?)```", SECTIONS[heading])


def recipe(heading, **names):
    """Returns the names that the section's code leaves."""
    for block in blocks(heading):
        exec(block, names)
    return names


@pytest.fixture
def job(cluster, model, stack):
    """Connects to a node, in a namespace of this test's own."""
    return lambda node: stack.enter_context(connect(cluster, node, namespace=model))


class Trainee(torch.nn.Linear):
    """Its weights are the number of steps that it has taken."""

    def __init__(self):
        super().__init__(2, 2, bias=False)
        self.weight.data.zero_()

    def step(self):
        self.weight.data += 1

    @property
    def steps(self):
        return int(self.weight[0, 0].item())


def test_an_asynchronous_rl_loop(job):
    trainee, engines, gaps = Trainee(), [Trainee(), Trainee()], []

    async def work(index):
        async def generate_a_batch():
            gaps.append(trainee.steps - engines[index].steps)
            await asyncio.sleep(0)

        names = dict(
            client=job(1 + index), engine=engines[index], generate_a_batch=generate_a_batch
        )
        await recipe("An asynchronous RL loop", **names)["serve"](f"worker-{index}")

    async def main(threads):
        workers = [asyncio.ensure_future(work(index)) for index in range(2)]
        names = recipe(
            "An asynchronous RL loop", client=job(0), model=trainee, train_step=trainee.step
        )
        await asyncio.wrap_future(threads.submit(names["train"], 12, 2))
        while any(engine.steps < 12 for engine in engines):
            await asyncio.sleep(0)
        assert not any(worker.done() for worker in workers)

    with ThreadPoolExecutor() as threads:
        asyncio.run(asyncio.wait_for(main(threads), PATIENCE))
    assert gaps and max(gaps) <= 2


def test_see_who_serves_what(job, capsys):
    client, trainee, engine = job(0), Trainee(), Trainee()
    client.publish("policy", trainee.state_dict(), 1).wait()
    client.fetch("policy", reader="old")
    trainee.step()
    client.publish("policy", trainee.state_dict(), 3).wait()
    recipe("See who serves what", client=job(1), engine=engine)
    assert capsys.readouterr().out == f"old {client.status()['name']} 1 2\n" and engine.steps == 1
    assert [(one.name, one.version) for one in client.readers()] == [("old", 1), ("worker-3", 3)]


def test_keep_the_best_and_roll_back_to_it(job):
    client, worker, trainee, engine = job(0), job(1), Trainee(), Trainee()
    names = recipe(
        "Keep the reference policy and the best checkpoint",
        client=client,
        model=trainee,
        math=math,
        train_step=trainee.step,
        evaluate=lambda: -abs(trainee.steps - 3),
    )
    assert not names["reference"]["weight"].torch().any()
    serial = worker.fetch("policy", version=7, into=engine.state_dict()).serial
    assert [info.version for info in client.versions("policy")] == [0, 3, 6, 7]
    with ThreadPoolExecutor() as threads:
        threads.submit(worker.fetch, "policy", newer_than=serial, into=engine.state_dict())
        recipe("Roll back a bad version", client=client)
        assert engine.steps == 3


def test_lora(job):
    settings = dict(target_modules=["q_proj"], init_lora_weights=False)
    tuned, served = (
        peft.get_peft_model(new_model("llama"), peft.LoraConfig(**settings)) for _ in "ab"
    )
    next(value for name, value in tuned.named_parameters() if "lora_" in name).data += 1
    tokens = torch.tensor([[3, 4, 5]])
    assert not torch.equal(served(tokens).logits, tuned(tokens).logits)
    recipe(
        "LoRA",
        client=job(0),
        peft_model=tuned,
        served_model=served,
        peft=peft,
        tensorferry=tensorferry,
    )
    assert torch.equal(served(tokens).logits, tuned(tokens).logits)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_resume_after_a_restart():
    def train(client, steps):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        optimizer, taken = torch.optim.AdamW(model.parameters(), 0.1), []

        def train_step():
            model(torch.ones(4)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            taken.append(model.weight.detach().clone())

        names = dict(client=client, model=model, optimizer=optimizer, train_step=train_step)
        helpers = dict(get_state_dict=get_state_dict, set_state_dict=set_state_dict)
        recipe("Resume after a restart", dcp=dcp, tensorferry=tensorferry, **names, **helpers)[
            "run"
        ](steps)
        return torch.stack(taken)

    with Fleet(2, "--peer_timeout=2s", saves=True) as fleet:
        unbroken = train(fleet[1].connect(namespace="unbroken"), 5)
        train(fleet[1].connect(), 3)
        fleet.restart()
        assert torch.equal(train(fleet[0].connect(), 5), unbroken[3:])


def test_a_trainer_with_no_daemon_on_its_host():
    with Fleet(1) as fleet:
        trainee = Trainee()
        trainee.step()
        names = dict(ferry=ferry, address=fleet[0].tcp_address, token=fleet.token, model=trainee)
        assert not recipe("A trainer with no daemon on its host", **names)["client"].is_local
        weight = fleet[0].connect().fetch("policy").tensors["weight"].torch()
        assert torch.equal(weight, torch.ones(2, 2, dtype=torch.bfloat16))


def test_export_a_version(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Fleet(1) as (daemon,), daemon.connect() as client:
        for version in 7, 8:
            whole = new_model("llama", seed=version)
            tensorferry.torch.Publisher(whole, "policy", client=client).publish(version).wait()
        for line in blocks("Export a version, and serve it")[0].splitlines():
            command(daemon, *shlex.split(line)[1:])
        assert [(one.version, one.tags) for one in client.versions()] == [(8, ()), (7, ())]
    exported = type(whole).from_pretrained("best-policy")
    assert torch.equal(exported.lm_head.weight, new_model("llama", seed=7).lm_head.weight)


def attributes_of(kind):
    """Those that it declares, or that its own code assigns."""
    names = (
        {field.name for field in dataclasses.fields(kind)}
        if dataclasses.is_dataclass(kind)
        else set()
    )
    for own in kind.__mro__:
        if own.__module__.startswith("tensorferry"):
            names |= {*inspect.get_annotations(own)}
            names |= {*re.findall(r"self\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(own))}
    return {name for name in names if not name.startswith("_")}


PUBLIC = [
    getattr(module, name)
    for module in (ferry, tensorferry.torch, tensorferry.vllm)
    for name in module.__all__
    if name != "TensorLike"  # An alias.
]


@pytest.mark.parametrize("thing", PUBLIC, ids=lambda thing: thing.__name__)
def test_help_describes_every_public_attribute(thing):
    assert thing.__doc__
    if not inspect.isclass(thing):
        return
    shown = pydoc.render_doc(thing, renderer=pydoc.plaintext)
    if issubclass(thing, ferry.Error):
        shown = pydoc.render_doc(ferry.Error, renderer=pydoc.plaintext)
    assert [
        name for name in attributes_of(thing) if not re.search(rf"(?m)^ \| +{name}: ", shown)
    ] == []
    for name, member in inspect.getmembers(thing):
        if not name.startswith("_") and (
            inspect.isfunction(member) or isinstance(member, property)
        ):
            assert inspect.getdoc(member), name
