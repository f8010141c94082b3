"""From PyTorch's store to a slot in a group.

The store outlives a restart of the workers, and a destroyed group of the same name, so it may hold
the keys of attempts that stopped at any point. The ranks therefore meet in numbered rounds:

- Rank 0 voids the last round unless that has a result, and opens the next.
- The others report only in a round that is open and has no result. If a dead rank 0 opened it, the
  live one voids it, and they go on to the next.
- Rank 0 reads its own round's reports, and writes the result.

So rank 0 reads only reports that were written after it began, and the others accept only a result
that was written after they began.
"""

import contextlib
import json
import os
import threading
import time
import uuid
import weakref
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from tensorferry.client import Client, connect
from tensorferry.errors import Error, Unavailable
from tensorferry.group import Group

# A daemon that has just started may not have reached its coordinator yet.
_COORDINATOR_PATIENCE_SECONDS = 5

_connecting = threading.Lock()
_clients: weakref.WeakValueDictionary[str, Client] = weakref.WeakValueDictionary()


class _Result(NamedTuple):
    round_number: int
    group_name: str
    obstacle: str | None
    """Why the ranks cannot meet."""


def join(store: dist.Store, rank: int, size: int, timeout: timedelta) -> tuple[Client, Group, str]:
    """Also returns the group's name, which no other has had.

    The groups of a process share the client, for as long as one of them holds it.
    """
    store = dist.PrefixStore("ferry", store)
    try:
        client = _shared_client()
        report = _locate(client)
    except Error as error:
        with contextlib.suppress(Unavailable):
            _agree_on_name(store, rank, size, {"error": str(error)}, timeout)
        raise
    name = _agree_on_name(store, rank, size, report, timeout)
    return client, client.group(name, rank, size, transport(), timeout), name


def transport() -> str:
    return os.environ.get("FERRY_BACKEND") or "auto"


def _shared_client() -> Client:
    address = os.environ.get("FERRY_ADDRESS", "")
    with _connecting:
        client = _clients.get(address)
        if client is not None:
            with contextlib.suppress(Unavailable):
                client.zeros(0, "uint8")  # Fails if its daemon has gone, even if one is back.
                return client
        client = _clients[address] = connect()
        return client


def _locate(client: Client) -> dict[str, str]:
    deadline = time.monotonic() + _COORDINATOR_PATIENCE_SECONDS
    while not (status := client.status())["members"]:
        if time.monotonic() > deadline:
            raise Unavailable(
                f"the daemon {status['name']!r} is in no cluster ({status['coordinator_error']}); "
                "check its --join"
            )
        time.sleep(0.1)
    return {"cluster": status["members"][0]["id"], "daemon": status["name"]}


def _agree_on_name(
    store: dist.Store, rank: int, size: int, report: dict[str, str], timeout: timedelta
) -> str:
    """Returns a name that no other job has, or raises on all ranks why they cannot meet."""
    if rank == 0:
        number, name, obstacle = _lead(store, size, report, timeout)
    else:
        number, name, obstacle = _follow(store, rank, report, timeout)
    if obstacle is None:
        return name
    # Rank 0 may host the store, which must last until all have read why.
    with contextlib.suppress(dist.DistError):
        store.set(f"{number}/told/{rank}", "")
        if rank == 0:
            store.wait([f"{number}/told/{other}" for other in range(size)], timedelta(seconds=5))
    raise Unavailable(obstacle)


def _lead(store: dist.Store, size: int, report: dict[str, str], timeout: timedelta) -> _Result:
    last = _last_round(store)
    if last > 0 and not store.check([f"{last}/result"]):
        store.set(f"{last}/result", json.dumps(None))
    number = last + 1
    store.set(f"{number}/open", "")
    store.set(f"{number}/report/0", json.dumps(report))
    keys = [f"{number}/report/{rank}" for rank in range(size)]
    store.wait(keys, timeout)
    obstacle = _find_obstacle([json.loads(store.get(key)) for key in keys])
    result = _Result(number, f"torch-{uuid.uuid4().hex}", obstacle)
    store.set(f"{number}/result", json.dumps(result))
    return result


def _follow(store: dist.Store, rank: int, report: dict[str, str], timeout: timedelta) -> _Result:
    number = max(_last_round(store), 1)
    while True:
        store.wait([f"{number}/open"], timeout)
        if not store.check([f"{number}/result"]):
            store.set(f"{number}/report/{rank}", json.dumps(report))
            store.wait([f"{number}/result"], timeout)
            if (result := json.loads(store.get(f"{number}/result"))) is not None:
                return _Result(*result)
        number += 1


def _last_round(store: dist.Store) -> int:
    """0 if none has been opened."""
    number = 0
    while store.check([f"{number + 1}/open"]):
        number += 1
    return number


def _find_obstacle(reports: list[dict[str, Any]]) -> str | None:
    for rank, report in enumerate(reports):
        if "error" in report:
            return f"rank {rank} has no daemon to use: {report['error']}"
        if report["cluster"] != reports[0]["cluster"]:
            return (
                f"the daemons of rank 0 ({reports[0]['daemon']!r}) and rank {rank} "
                f"({report['daemon']!r}) are not in one cluster; run ferryd on each node with "
                "--listen, and with --join for one of them, and check $FERRY_ADDRESS"
            )
    return None
