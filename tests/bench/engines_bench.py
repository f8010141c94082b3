"""Weight sync into a real vLLM server on SmolLM2-135M, beside a checkpoint on tmpfs."""

import itertools
import tempfile
import time

import numpy as np
import torch
import transformers
from rows import Row, by_turns

import tensorferry as ferry
from servers import Server, from_ferry
from tensorferry.torch import Publisher
from tensorferry.vllm import Engines

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS = 7


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def many_tensors(client):
    """How long `Publisher` holds the trainer for the same bytes in few tensors and in many."""

    def contender(count):
        layers = [
            torch.nn.Linear(134_500_000 // count // 64, 64, False, "meta") for _ in range(count)
        ]
        model = torch.nn.Sequential(*layers).bfloat16().to_empty(device="cpu").requires_grad_(False)
        for parameter in model.parameters():
            parameter.fill_(1)
        publisher, steps = Publisher(model, f"in {count}", client=client), itertools.count()

        def publish():
            start = time.perf_counter()
            task = publisher.publish(next(steps))
            seconds = time.perf_counter() - start
            task.wait()
            return seconds

        return publish

    samples = by_turns({"ferry": contender(20_000), "272 tensors": contender(272)}, REPEATS, 4)
    for count in 20_000, 272:
        client.drop(f"in {count}")
    return Row.of("goals", "publish 269 MB in 20,000 tensors", samples, {"272 tensors": 1 / 2})


class Sync:
    def __init__(self, server, model, publisher, folder):
        self.server, self.model, self.publisher, self.folder = server, model, publisher, folder
        self.engines, self.step, self.pauses = Engines([server.url], "policy"), 0, []
        self.bytes = np.ones((2, sum(p.nbytes for p in model.parameters())), np.uint8)

    def take_step(self):
        """Changes every element, so that no delta helps."""
        self.step += 1
        for parameter in self.model.parameters():
            parameter.data.view(torch.int16).bitwise_xor_(1)

    def by_ferry(self):
        self.take_step()
        start = time.perf_counter()
        self.publisher.publish(self.step).wait()
        served = self.engines.update().served[self.server.url]
        seconds = time.perf_counter() - start
        assert served.version == self.step
        self.pauses.append(served.paused_seconds)
        return seconds

    def by_files(self, server):
        self.take_step()
        start = time.perf_counter()
        self.model.save_pretrained(self.folder)
        server.post("/pause?mode=keep")
        server.post("/collective_rpc", method="reload_weights")
        server.post("/resume")
        return time.perf_counter() - start

    def floor(self):
        """Three copies of the shard, and vLLM's calls with nothing to load."""
        copy = timed(lambda: np.copyto(*self.bytes))
        start = time.perf_counter()
        for path in "/pause?mode=keep", "/start_weight_update", "/finish_weight_update", "/resume":
            self.server.post(path)
        return 3 * copy + time.perf_counter() - start


def into_vllm(cluster, client, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    publisher = Publisher(model, "policy", client=client)
    publisher.publish(0).wait()
    node = cluster.addresses[0]
    with (
        Server(folder, node, *from_ferry("policy"), dtype="bfloat16") as ours,
        Server(folder, node, dtype="bfloat16") as theirs,
    ):
        sync = Sync(ours.wait(), model, publisher, folder)
        theirs.wait()
        files = "save_pretrained and reload"
        contenders = {
            "ferry": sync.by_ferry,
            files: lambda: sync.by_files(theirs),
            "floor": sync.floor,
        }
        samples = by_turns(contenders, REPEATS, 4)
        sync.by_ferry()
        sync.take_step()
        sync.by_files(theirs)  # Two steps restore the bits.
        assert ours.generate()[0] == theirs.generate()[0]
    floor = "3 memcpys and an empty update"
    pause = {"ferry": sync.pauses[4:], floor: samples.pop("floor")}
    yield Row.of("goals", "pause to resume", pause, {floor: 1})
    yield Row.of("goals", "optimizer step to serving", samples, {files: 3})


def show(row):
    (peer,) = row.peers
    verdict = "missed" if peer.is_missed else "met"
    print(f"{row.work}: {row.ours}; {peer.name}: {peer.times}")
    print(f"  {peer.speedup:.2f} times as fast; the goal of {peer.goal:g} is {verdict}", flush=True)


if __name__ == "__main__":
    with ferry.LocalCluster() as cluster, ferry.connect(cluster.addresses[0]) as client:
        show(many_tensors(client))
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            for row in into_vllm(cluster, client, folder):
                show(row)
