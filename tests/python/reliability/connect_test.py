"""A remote client's first connection."""

import contextlib
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import tensorferry as ferry
from harness import PATIENCE


def drop_one_and_relay_the_next(listener, address):
    listener.accept()[0].close()
    host, port = address.rsplit(":", 1)
    with listener.accept()[0] as near, socket.create_connection((host, int(port))) as far:
        with contextlib.suppress(ConnectionError):
            while ready := select.select([near, far], [], [], PATIENCE)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                (far if ready[0] is near else near).sendall(data)


def test_a_connection_that_fails_at_once_is_tried_again(cluster):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        listener.settimeout(PATIENCE)
        relay = threads.submit(drop_one_and_relay_the_next, listener, cluster.tcp_addresses[0])
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with ferry.connect(address, token=cluster.token) as client:
            assert client.zeros(3, "uint8").numpy().tolist() == [0, 0, 0]
        del client
        relay.result(PATIENCE)
