"""FSDP2 trainers publish their weights after each step, and a tensor-parallel engine follows.

The two sides use different daemons. Halfway, one of the engine's ranks is killed.

    python rl_weight_sync.py                              # a tiny random model
    python rl_weight_sync.py SmolLM2-135M-Instruct --tp 3
"""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig

import tensorferry as ferry

TOKENS = torch.arange(16)[None] * 7


def load(folder: str, **options: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def train(client: ferry.Client, folder: str, rank: int, size: int, boss: Connection) -> None:
    model = fully_shard(load(folder), mesh=init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    while step := boss.recv():
        batch = TOKENS + step + rank
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            logits = model(TOKENS).logits  # Only so that the engine can check itself.
        model.reshard()

        # The DTensors say where each shard belongs. This returns after one local copy.
        state = model.state_dict() | {"logits": logits}
        client.publish("policy", state, version=step, rank=rank, size=size)


def serve(client: ferry.Client, folder: str, rank: int, size: int, boss: Connection) -> None:
    model = load(folder, distributed_config=DistributedConfig(tp_size=size))
    expected = torch.empty(*TOKENS.shape, model.config.vocab_size)
    engine, serial = client.group("engine", rank, size), 0
    while boss.recv():
        # Waits for a newer version, and fills the parameters in place. All ranks get the same one.
        state = model.state_dict() | {"logits": expected}
        got = client.fetch("policy", newer_than=serial, into=state, group=engine)
        serial = got.serial

        with torch.no_grad():
            error = (model(TOKENS).logits - expected).abs().max().item()
        boss.send((got.version, got.bytes_received, error))


Role = Callable[[ferry.Client, str, int, int, Connection], None]


def run_rank(role: Role, address: str, folder: str, store: str, *slot: Any) -> None:
    rank, size, boss = slot
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    with ferry.connect(address) as client:
        role(client, folder, rank, size, boss)
    dist.destroy_process_group()


class Job:
    """A process for each rank, as a launcher would start them."""

    def __init__(self, role: Role, size: int, address: str, folder: str, store: str) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "transformers.modeling_utils"])
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = role, address, folder, store, rank, size, theirs
            self.processes.append(context.Process(target=run_rank, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)

    def tell(self, step: int) -> None:
        """0 ends the job."""
        for pipe in self.pipes:
            pipe.send(step)

    def join(self) -> None:
        for process in self.processes:
            process.join()


def catch_up(engine: Job) -> None:
    engine.tell(1)
    versions, received, errors = zip(*(pipe.recv() for pipe in engine.pipes), strict=True)
    print(
        f"the engine has version {versions[0]}: {sum(received) / 1e6:.1f} MB over the network, "
        f"logits within {max(errors):.0e} of the trainer's",
        flush=True,
    )
    if len(set(versions)) > 1 or not all(error < 1e-3 for error in errors):
        raise SystemExit("the engine does not match the trainer")


def save_tiny_model(folder: str) -> str:
    sizes = {"vocab_size": 1000, "hidden_size": 96, "intermediate_size": 192}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=6, tie_word_embeddings=True
    )
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", help="a checkpoint's folder; default a tiny model")
    parser.add_argument("--dp", type=int, default=2, help="the trainer's ranks")
    parser.add_argument("--tp", type=int, default=2, help="the engine's ranks")
    options = parser.parse_args()

    with ferry.LocalCluster(nodes=2) as cluster, tempfile.TemporaryDirectory() as scratch:
        folder = options.model or save_tiny_model(f"{scratch}/model")
        trainer = Job(train, options.dp, cluster.addresses[0], folder, f"{scratch}/trainer")
        engine = Job(serve, options.tp, cluster.addresses[1], folder, f"{scratch}/engine")
        for step in 1, 2:
            trainer.tell(step)
            catch_up(engine)

        print("killing a rank of the engine, and starting the engine again", flush=True)
        engine.processes.pop().kill()
        for process in engine.processes:  # Its own Gloo group cannot take a rank back.
            process.terminate()
        engine.join()
        engine = Job(serve, options.tp, cluster.addresses[1], folder, f"{scratch}/engine again")
        catch_up(engine)

        trainer.tell(3)
        catch_up(engine)
        for job in trainer, engine:
            job.tell(0)
            job.join()


if __name__ == "__main__":
    main()
