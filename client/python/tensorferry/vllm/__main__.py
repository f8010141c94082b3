"""python -m tensorferry.vllm follow|update|layout MODEL URL..."""

import argparse
import logging
import math
import os
import signal
import sys
import threading

from tensorferry.errors import Error
from tensorferry.vllm.engines import Engines


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tensorferry.vllm",
        description="Drives vLLM servers whose weight transfer backend is ferry.",
        epilog="$VLLM_API_KEY, if it is set, is sent to the servers.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    follow = commands.add_parser("follow", help="keep the servers at the newest version")
    update = commands.add_parser("update", help="switch the servers once")
    layout = commands.add_parser("layout", help="save how a server's workers hold the model")
    for command in follow, update, layout:
        command.add_argument("model", help="its published name")
        command.add_argument("urls", nargs=1 if command is layout else "+", metavar="url")
        command.add_argument("--ignore", action="append", default=[], help="tensors to leave out")
        command.add_argument("--namespace")
        command.add_argument("--timeout", type=float, default=600.0, help="in seconds; default 600")
    for command in follow, update:
        command.add_argument("--pause_mode", choices=["keep", "wait", "abort"], default="keep")
    for command in update, layout:
        command.add_argument("--version", type=int, help="default: the newest")
    update.add_argument("--tag", help="instead of --version")
    layout.add_argument("file", help="such as layout.json")
    return parser.parse_args()


def main(arguments: argparse.Namespace) -> int:
    key = os.environ.get("VLLM_API_KEY")
    engines = Engines(
        arguments.urls,
        arguments.model,
        ignore=arguments.ignore,
        namespace=arguments.namespace,
        pause_mode=getattr(arguments, "pause_mode", "keep"),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    )
    if arguments.command == "layout":
        engines.layout(arguments.version, arguments.timeout).save(arguments.file)
        return 0
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    if arguments.command == "update":
        done = engines.update(arguments.version, arguments.timeout, math.inf, tag=arguments.tag)
        return 1 if done.failed else 0
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    engines.follow(stop, timeout=arguments.timeout)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main(parse()))
    except (Error, OSError) as error:
        sys.exit(f"tensorferry: {error}")
