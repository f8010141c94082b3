"""The trainers and the readers. Each checks all that it gets, and exits with 1 if it is wrong."""

import collections
import contextlib
import multiprocessing
import os
import random
import time

import numpy as np

import tensorferry as ferry

TRAINER_COUNT, READER_COUNT = 4, 4
TIMEOUT = 5  # Longer than any fault, so it is not how one should be noticed.
LARGEST = 200_000  # Elements of a rank's part.
ROWS, COLUMNS = 48, 2048
UNTOUCHED = -0x5A5A5A5A5A5A5A5A

# What a fault may cause. Any other error is a failure.
FAULTS = (ferry.PeerLost, ferry.Timeout, ferry.Unavailable)

# Counts, by worker. Only that worker writes its own, so a kill cannot leave a lock held.
Board = collections.namedtuple("Board", "collectives commits fetches recoveries shrinks timeouts")


def new_board():
    count = TRAINER_COUNT + READER_COUNT
    return Board(*(multiprocessing.RawArray("q", count) for _ in Board._fields))


def check(actual, expected, what):
    actual = np.asarray(actual)  # array_equal would take an error in mapping it for a difference.
    if not np.array_equal(actual, expected):
        raise AssertionError(f"WRONG BYTES in {what}, at {np.argwhere(actual != expected)}")


def model_of(stamp):
    """Every row depends on the stamp, and most elements do not, so that deltas are used."""
    weights = np.arange(ROWS * COLUMNS).reshape(ROWS, COLUMNS)
    weights[:, :: 1 if stamp % 3 == 0 else 200] += stamp
    return weights


class Trainer:
    def __init__(self, client, rank, board):
        self.client, self.rank, self.board = client, rank, board
        self.out, self.quarantined = self._buffer(), self._buffer()
        self.seed = 1

    def _buffer(self):
        view = self.client.empty(TRAINER_COUNT * LARGEST, "int64").numpy()
        view[:] = UNTOUCHED
        return view

    def run(self):
        """Returns when it must join again."""
        with self.client.group("chaos", self.rank, TRAINER_COUNT, timeout=TIMEOUT) as group:
            while True:
                try:
                    self._train(group, steps=10**9)
                except FAULTS as error:
                    self._quarantine(error)
                if self.seed % 4 == 0:
                    with group.shrink() as smaller:
                        self.board.shrinks[self.rank] += 1
                        return self._train(smaller, steps=4)
                group.recover()
                self.board.recoveries[self.rank] += 1

    def _quarantine(self, error):
        """The failed op's output is watched until the next fails."""
        self.board.timeouts[self.rank] += isinstance(error, ferry.Timeout)
        if not (self.quarantined == UNTOUCHED).all():
            raise AssertionError("LATE BYTES in the output of an op that had failed")
        self.out, self.quarantined = self.quarantined, self.out
        self.quarantined[:] = UNTOUCHED

    def _train(self, group, steps):
        self.seed, nonces = 1, np.zeros(group.size, np.int64)
        group.all_gather(nonces, np.array([random.getrandbits(38)]))
        self.seed = int(nonces.sum())
        choices = random.Random(self.seed)
        for step in range(steps):
            self._exchange(group, choices)
            self.board.collectives[self.rank] += group.size == TRAINER_COUNT
            if step % 3 == 1 and not self._publish(group, step):
                return

    def _exchange(self, group, choices):
        rank, size, salt = group.rank, group.size, choices.getrandbits(40)
        count = int(LARGEST ** choices.random())
        kind, root = choices.randrange(6), choices.randrange(size)

        def part(source, destination=0):
            return np.arange(count) * (2 * source + 1) + (salt + 1000 * destination + source)

        one, each, ranks = self.out[:count], self.out[: size * count], range(size)
        if kind == 0:
            one[:] = part(rank)
            group.all_reduce(one)
            check(one, sum(map(part, ranks)), "all_reduce")
        elif kind == 1:
            group.all_gather(each, part(rank))
            check(each, np.concatenate([part(other) for other in ranks]), "all_gather")
        elif kind == 2:
            one[:] = part(rank)
            group.broadcast(one, root)
            check(one, part(root), "broadcast")
        elif kind == 3:
            group.all_to_all(each, np.concatenate([part(rank, other) for other in ranks]))
            check(each, np.concatenate([part(other, rank) for other in ranks]), "all_to_all")
        elif kind == 4:
            group.reduce_scatter(one, np.concatenate([part(rank, other) for other in ranks]))
            check(one, sum(part(other, rank) for other in ranks), "reduce_scatter")
        else:
            sent = group.send(part(rank), (rank + 1) % size, sync_op=False)
            group.recv(one, (rank - 1) % size)
            sent.wait()
            check(one, part((rank - 1) % size), "recv")

    def _publish(self, group, step):
        """Every epoch uses the same labels, which invites a mixed version."""
        stamp, rows = self.seed + step, ROWS // group.size
        own = model_of(stamp)[group.rank * rows :][:rows]
        shard = {"w": ferry.Shard(own, (ROWS, COLUMNS), (group.rank * rows, 0))}
        options = {"run": str(self.seed), "metadata": stamp, "timeout": TIMEOUT}
        try:
            task = self.client.publish("m", shard, step, group.rank, group.size, **options)
            group.barrier()  # Notices a lost rank that has never published.
            task.wait(2 * TIMEOUT)
        except ferry.Mismatch as error:
            assert "newer run" in str(error) or "has restarted" in str(error), error
            return False
        self.board.commits[self.rank] += group.size == TRAINER_COUNT
        return True


def train(address, rank, board):
    os.nice(5)  # The daemons and the relay come first.
    random.seed()
    while True:
        with contextlib.suppress(ferry.Unavailable), ferry.connect(address) as client:
            trainer = Trainer(client, rank, board)
            while True:
                # While the others have shrunk, the slot is taken.
                with contextlib.suppress(ferry.PeerLost, ferry.Timeout, ferry.AlreadyExists):
                    trainer.run()
        time.sleep(0.02)


def fetch_and_check(client, newer_than=None):
    with client.fetch("m", newer_than=newer_than, timeout=TIMEOUT) as got:
        check(got.tensors["w"], model_of(got.metadata), f"version {got.version}")
        return got.serial


def fetch_columns_and_check(client, newer_than):
    into = np.full((ROWS, 700), UNTOUCHED)
    try:
        shard = ferry.Shard(into, (ROWS, COLUMNS), (0, 300))
        got = client.fetch("m", newer_than=newer_than, into={"w": shard}, timeout=TIMEOUT)
    except ferry.Error:
        check(into, np.full_like(into, UNTOUCHED), "the `into` of a fetch that failed")
        raise
    check(into, model_of(got.metadata)[:, 300:1000], f"columns of version {got.version}")
    return got.serial


def read(address, index, board):
    os.nice(5)
    fetch, serial = fetch_columns_and_check if index == TRAINER_COUNT + 1 else fetch_and_check, 0
    while True:
        with contextlib.suppress(*FAULTS), ferry.connect(address) as client:
            while True:
                before, serial = serial, fetch(client, serial)
                assert serial > before
                board.fetches[index] += 1
        time.sleep(0.02)
