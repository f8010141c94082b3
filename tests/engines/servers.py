"""Real `vllm serve` processes, and transformers as the judge of what they generate."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import torch

STARTUP_SECONDS = 600
ON_A_CPU = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_CI_ENV": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_SERVER_DEV_MODE": "1",
}
SMALL = ["--enforce-eager", "--max-model-len=256", "--max-num-seqs=4"]
SMALL += ["--kv-cache-memory-bytes=134217728"]
BACKEND = ["--weight-transfer-config", '{"backend": "ferry"}']
# Longer than a block of the prefix cache, so that a stale block would show.
PROMPT = [3 + 7 * i % 400 for i in range(150)]

_HOSTS = itertools.count(1)


def from_ferry(model, **settings):
    extra = json.dumps({"model": model} | settings)
    return ["--load-format", "ferry", "--model-loader-extra-config", extra, *BACKEND]


class Server:
    def __init__(self, folder, daemon, *flags, venv=sys.prefix, dtype="float32", **environment):
        # An address of its own, so that no one else is given its port while it is down.
        host = f"127.1.{os.getpid() % 250}.{next(_HOSTS)}"
        with socket.create_server((host, 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://{host}:{port}"
        self._command = [
            f"{venv}/bin/vllm",
            "serve",
            str(folder),
            f"--host={host}",
            f"--port={port}",
        ]
        self._command += [*SMALL, f"--dtype={dtype}", "--served-model-name=served", *flags]
        if not any(Path(folder).glob("tokenizer*")):
            self._command.append("--skip-tokenizer-init")
        self._environment = os.environ | ON_A_CPU | {"FERRY_ADDRESS": daemon} | environment
        self._log = tempfile.NamedTemporaryFile()
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def wait(self):
        until(self._is_up, STARTUP_SECONDS)
        return self

    def _is_up(self):
        assert self.process.poll() is None, "the server has exited"
        with contextlib.suppress(OSError):
            return self.get("/v1/models")

    def signal(self, number):
        """To the server and all its workers."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def workers(self):
        children = psutil.Process(self.process.pid).children(recursive=True)
        return [child for child in children if "Worker" in " ".join(child.cmdline())]

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def get(self, path):
        with urllib.request.urlopen(self.url + path, timeout=60) as response:
            return json.load(response)

    def post(self, path, **body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=120) as response:
            is_json = response.headers.get_content_type() == "application/json"
            return json.load(response) if is_json else response.read()

    def generate(self, name="served", count=6):
        """Greedy tokens, and the log of the probability of each."""
        (choice,) = self.post(
            "/v1/completions",
            model=name,
            prompt=PROMPT,
            max_tokens=count,
            temperature=0,
            ignore_eos=True,
            logprobs=0,
            return_token_ids=True,
            return_tokens_as_token_ids=True,
        )["choices"]
        return choice["token_ids"], torch.tensor(choice["logprobs"]["token_logprobs"])

    def assert_serves(self, model, name="served", tolerance=2e-3):
        tokens, actual = self.generate(name)
        with torch.no_grad():
            logits = model(torch.tensor([PROMPT + tokens[:-1]])).logits[0, -len(tokens) :]
        expected = logits.float().log_softmax(-1)
        # With rounding, either of two tokens that are all but level may be the greedy one.
        for of_token in expected[range(len(tokens)), tokens], expected.amax(-1):
            torch.testing.assert_close(actual, of_token, atol=tolerance, rtol=0)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.kill()
        if failure:
            print(*self.log.splitlines()[-120:], sep="\n")
        self._log.close()


def until(condition, seconds=120):
    """Polls at a pace that leaves the cores to the servers."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition was never met"
        time.sleep(0.1)
