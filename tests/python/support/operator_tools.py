"""What an operator looks at a cluster with."""

import json
import os
import re
import subprocess
import urllib.request

import tensorferry as ferry
from harness import PATIENCE

COMMAND = os.path.join(os.path.dirname(ferry.__file__), "bin/ferry")


def command(daemon, *words, exit_code=0):
    """Runs `ferry` on a daemon, or on an address, and gives all that it prints."""
    done = subprocess.run(
        [COMMAND, "--address", getattr(daemon, "address", daemon), *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == exit_code, done.stdout
    return done.stdout


def findings(daemon, exit_code=0):
    """What `ferry doctor` says, as lists of "LEVEL detail" by subject."""
    report, _ = json.JSONDecoder().raw_decode(
        re.sub(r"(?m)^ferry: .*\n", "", command(daemon, "doctor", "--json", exit_code=exit_code))
    )
    by_subject = {}
    for finding in report["findings"]:
        text = f"{finding['level'].removeprefix('LEVEL_')} {finding['detail']}"
        by_subject.setdefault(finding["subject"], []).append(text)
    return by_subject


def scrape(daemon):
    address = daemon.status()["metrics_address"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics", timeout=PATIENCE) as response:
        return response.read().decode()


def metrics(daemon):
    samples = [line.rpartition(" ") for line in scrape(daemon).splitlines() if line[0] != "#"]
    return {name.removeprefix("ferry_"): float(value) for name, _, value in samples}


def events(daemon):
    """Of a daemon with --log_format=json."""
    return [json.loads(line) for line in daemon.log.splitlines()]
