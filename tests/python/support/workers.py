"""Processes that are the ranks of a torch.distributed job, whose default group is Gloo's."""

import contextlib
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import torch.distributed as dist

import tensorferry.torch  # noqa: F401
from harness import PATIENCE


class Workers:
    def __init__(self, size):
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = [theirs, rank, size, self._folder.name]
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def run(self, addresses, function, *arguments):
        """Calls function(*arguments) in each, with $FERRY_ADDRESS from `addresses`."""
        for pipe, address in zip(self._pipes, addresses, strict=True):
            pipe.send((address, function, arguments))
        replies = [pipe.recv() for pipe in self._pipes]
        failures = [f"rank {rank}: {trace}" for rank, (_, trace) in enumerate(replies) if trace]
        assert not failures, "\n".join(failures)
        return [result for result, _ in replies]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


@contextlib.contextmanager
def ferry_group(ranks=None, timeout=PATIENCE):
    group = dist.new_group(ranks, timedelta(seconds=timeout), backend="ferry")
    try:
        yield group
    finally:
        dist.destroy_process_group(group)


def _serve(pipe, rank, size, folder):
    timeout = timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    while True:
        os.environ["FERRY_ADDRESS"], function, arguments = pipe.recv()
        try:
            pipe.send((function(*arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))
