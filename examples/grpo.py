"""TRL's GRPOTrainer under FSDP2 on one daemon, and an unmodified `vllm serve` on another.

    ./dev venv --engines && .dev/engines/bin/python examples/grpo.py

The reward is the share of digits in a completion. Midway the engine is killed, and comes back with
no checkpoint. At the end the trainer is killed, and the engine goes on serving. Killed again, with
no newer version to fetch, it comes back from its own node alone. It runs on the CPU.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import psutil
import torch
import transformers

import tensorferry as ferry
from tensorferry.vllm import Engines

PROMPTS = ["The answer is", "Look at page", "It was in", "My score was"]
ON_A_CPU = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
}
NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}


def share_of_digits(completions: list[str], **_: Any) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def train(checkpoint: str, url: str, folder: str) -> None:
    """Each of the trainer's ranks. Only the import of GRPOTrainer is Tensorferry's."""
    import datasets
    import trl
    from torch.distributed.fsdp import fully_shard

    from tensorferry.trl import GRPOTrainer

    config = trl.GRPOConfig(
        folder,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=url,
        vllm_server_timeout=600,
        per_device_train_batch_size=8,
        num_generations=8,
        max_completion_length=8,
        learning_rate=3e-5,
        lr_scheduler_type="constant",
        max_steps=1000,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    # On GPUs, accelerate would do this. On a CPU it knows only DDP.
    for module in *model.model.layers, model:
        fully_shard(module)
    model._is_accelerate_prepared = True
    prompts = datasets.Dataset.from_dict({"prompt": PROMPTS})
    GRPOTrainer(model, share_of_digits, config, prompts).train()


@contextlib.contextmanager
def started(command: list[str], daemon: str, log: Path | None) -> Iterator["subprocess.Popen[str]"]:
    """With all its children, it is killed at the end of the block."""
    own = {"FERRY_ADDRESS": daemon, "VLLM_SERVER_DEV_MODE": "1", "PYTHONUNBUFFERED": "1"}
    with contextlib.ExitStack() as stack:
        output = subprocess.PIPE if log is None else stack.enter_context(log.open("w"))
        process = subprocess.Popen(
            command,
            env=os.environ | ON_A_CPU | NO_TELEMETRY | own,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        stack.enter_context(process)
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
            process.send_signal(signal.SIGKILL)


def rewards_of(trainer: "subprocess.Popen[str]") -> Iterator[float]:
    assert trainer.stdout is not None
    said = []
    for line in trainer.stdout:
        said.append(line)
        if found := re.search(r"'reward': '?([-+.e\d]+)", line):
            yield float(found[1])
    sys.exit("".join(said) + "the trainer has ended")


def ask(url: str, path: str, request: dict[str, Any] | None = None) -> Any:
    body = None if request is None else json.dumps(request).encode()
    headers = {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url + path, body, headers)) as response:
        return json.load(response)


def wait_until_up(url: str, engine: "subprocess.Popen[str]") -> None:
    while engine.poll() is None:
        with contextlib.suppress(OSError):
            ask(url, "/v1/models")
            return
        time.sleep(0.5)
    sys.exit("the engine has not started")


def first_load(log: Path) -> str:
    return str(re.findall(r"Loaded version.*", log.read_text())[0])


def main(checkpoint: str, steps: int, folder: Path, daemons: list[str]) -> None:
    # The engine gets a folder with no weights in it.
    transformers.AutoConfig.from_pretrained(checkpoint).save_pretrained(folder / "config")
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.save_pretrained(folder / "config")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    serve = [str(Path(sys.executable).with_name("vllm")), "serve", str(folder / "config")]
    serve += ["--load-format", "ferry", "--model-loader-extra-config", '{"model": "policy"}']
    serve += ["--weight-transfer-config", '{"backend": "ferry"}']
    serve += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--enforce-eager"]
    serve += ["--max-model-len=256", "--max-num-seqs=16", "--kv-cache-memory-bytes=268435456"]
    serve += ["--logprobs-mode=processed_logprobs"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch += [__file__, checkpoint, "--train", url, str(folder)]

    rewards: list[float] = []

    def run_until(step: int) -> None:
        while len(rewards) < step:
            rewards.append(next(coming))
            print(f"step {len(rewards):2}  reward {rewards[-1]:.2f}", flush=True)

    with contextlib.ExitStack() as engine, contextlib.ExitStack() as trainer:
        engine.enter_context(started(serve, daemons[1], folder / "first.log"))
        coming = rewards_of(trainer.enter_context(started(launch, daemons[0], None)))
        run_until(steps // 2)
        engine.close()
        print("the engine has been killed", flush=True)
        engine.enter_context(started(serve, daemons[1], folder / "second.log"))
        run_until(steps)
        print(f"the engine came back with no checkpoint: {first_load(folder / 'second.log')}")
        trainer.close()
        print("the trainer has been killed", flush=True)

        # It may have been in the middle of an update.
        served = Engines([url], "policy").update().served[url]
        request = {"prompt": PROMPTS[0], "max_tokens": 8, "temperature": 0}
        text = ask(url, "/v1/completions", request)["choices"][0]["text"]
        print(f"the engine serves version {served.version}: {PROMPTS[0]!r} -> {text!r}")

        engine.close()
        print("the engine has been killed again", flush=True)
        wait_until_up(url, engine.enter_context(started(serve, daemons[1], folder / "third.log")))
        loaded = first_load(folder / "third.log")
        print(f"the engine came back from its own node: {loaded}")
        if "other nodes sent 0 bytes" not in loaded:
            sys.exit("that took bytes from another node")
        if ask(url, "/v1/completions", request)["choices"][0]["text"] != text:
            sys.exit("it now gives another text")

    policy = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with ferry.connect(daemons[1]) as client:
        client.fetch("policy", served.version, into=policy.state_dict())
    tokens = tokenizer(PROMPTS[0], return_tensors="pt")
    made = policy.generate(**tokens, max_new_tokens=8, do_sample=False)[
        0, tokens.input_ids.numel() :
    ]
    if tokenizer.decode(made, skip_special_tokens=True) != text:
        sys.exit(f"transformers gives {tokenizer.decode(made)!r} with that version")
    first, last = mean(rewards[: steps // 3]), mean(rewards[-(steps // 3) :])
    print(f"transformers gives the same. The reward went from {first:.2f} to {last:.2f}")
    if last <= first:
        sys.exit("the reward has not risen")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12, choices=range(4, 1000), metavar="N")
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        train(arguments.checkpoint, *arguments.train)
    else:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that its children end too.
        with tempfile.TemporaryDirectory() as scratch, ferry.LocalCluster(nodes=2) as cluster:
            main(arguments.checkpoint, arguments.steps, Path(scratch), cluster.addresses)
