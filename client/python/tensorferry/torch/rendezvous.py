"""From PyTorch's store to a seat in a group."""

import contextlib
import json
import os
import threading
import time
import uuid
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from tensorferry.client import Client, connect
from tensorferry.errors import Error, Unavailable
from tensorferry.group import Group

# A daemon that has just started may not have reached its coordinator yet.
_COORDINATOR_PATIENCE_SECONDS = 5

_connecting = threading.Lock()
_clients: weakref.WeakValueDictionary[str, Client] = weakref.WeakValueDictionary()


def join(store: dist.Store, rank: int, size: int, timeout: timedelta) -> tuple[Client, Group]:
    """The groups of a process share the client, for as long as one of them holds it."""
    # The store outlives a restart of the workers, and a destroyed group of the same name.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    generation = store.add(f"ferry/{attempt}/generation/{rank}", 1)
    store = dist.PrefixStore(f"ferry/{attempt}/{generation}", store)

    try:
        client = _shared_client()
        report = _locate(client)
    except Error as error:
        with contextlib.suppress(Unavailable):
            _agree_on_name(store, rank, size, {"error": str(error)}, timeout)
        raise
    name = _agree_on_name(store, rank, size, report, timeout)
    backend = os.environ.get("FERRY_BACKEND") or "auto"
    return client, client.group(name, rank, size, backend, timeout)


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
    store.set(f"report/{rank}", json.dumps(report))
    if rank == 0:
        keys = [f"report/{other}" for other in range(size)]
        store.wait(keys, timeout)
        obstacle = _find_obstacle([json.loads(store.get(key)) for key in keys])
        store.set("verdict", json.dumps([f"torch-{uuid.uuid4().hex}", obstacle]))
    store.wait(["verdict"], timeout)
    name, obstacle = json.loads(store.get("verdict"))
    if obstacle is None:
        return str(name)
    # Rank 0 may host the store, which must last until all have read why.
    with contextlib.suppress(dist.DistError):
        store.set(f"told/{rank}", "")
        if rank == 0:
            store.wait([f"told/{other}" for other in range(size)], timedelta(seconds=5))
    raise Unavailable(obstacle)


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
