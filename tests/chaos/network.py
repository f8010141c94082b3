"""Hosts in network namespaces of their own, joined by a relay that can delay and drop packets."""

import contextlib
import ctypes
import fcntl
import heapq
import itertools
import os
import select
import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

CLONE_NEWNET, TUNSETIFF, IFF_TUN_NO_PI, IFF_UP = 0x40000000, 0x400454CA, 0x1001, 1
SIOCSIFFLAGS, SIOCSIFADDR, SIOCSIFNETMASK, SIOCSIFMTU = 0x8914, 0x8916, 0x891C, 0x8922
MTU = 60_000


class Namespace:
    """A thread that lives in a new network namespace, so that what it starts does too."""

    def __init__(self):
        self._thread = ThreadPoolExecutor(1)
        self.thread_id = self.call(self._move_in)

    def call(self, function, *arguments, **options):
        return self._thread.submit(function, *arguments, **options).result()

    def launch(self, command, **options):
        return self.call(subprocess.Popen, command, **options)

    def close(self):
        self._thread.shutdown()

    def _move_in(self):
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        return threading.get_native_id()


class Host(Namespace):
    def __init__(self, index):
        super().__init__()
        self.address, self.ipv6_address = f"10.0.0.{index + 1}", f"fd00::{index + 1:x}"
        self.cable = self.call(self._plug_in)

    def close(self):
        os.close(self.cable)
        super().close()

    def _plug_in(self):
        cable = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(cable, TUNSETIFF, struct.pack("16sH22x", b"wire", IFF_TUN_NO_PI))
        with socket.socket() as control:
            for request, address in (SIOCSIFADDR, self.address), (SIOCSIFNETMASK, "255.255.255.0"):
                packed = struct.pack(
                    "16sH2x4s16x", b"wire", socket.AF_INET, socket.inet_aton(address)
                )
                fcntl.ioctl(control, request, packed)
            fcntl.ioctl(control, SIOCSIFMTU, struct.pack("16si20x", b"wire", MTU))
            for device in b"lo", b"wire":
                fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", device, IFF_UP))
        with contextlib.suppress(OSError), socket.socket(socket.AF_INET6) as control:
            address = socket.inet_pton(socket.AF_INET6, self.ipv6_address)
            packed = struct.pack("16sIi", address, 64, socket.if_nametoindex("wire"))
            fcntl.ioctl(control, SIOCSIFADDR, packed)
        return cable


class Network:
    def __init__(self, host_count):
        self.hosts = [Host(index) for index in range(host_count)]
        self.cuts = []  # Of (from, to).
        self.delays = {}  # In seconds, by (from, to).
        self.only_port = None  # As a firewall would.
        self.tap = lambda route, packet: packet  # Sees each packet, and may change it.
        self._closed = False
        self._relay = threading.Thread(target=self._run, daemon=True)
        self._relay.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed = True
        self._relay.join()
        for host in self.hosts:
            host.close()

    @property
    def fleet_hosts(self):
        """As Fleet takes them."""
        return [(host.address, host.launch) for host in self.hosts]

    def _run(self):
        cables, in_flight, order = [host.cable for host in self.hosts], [], itertools.count()
        while not self._closed:
            pause = max(0, in_flight[0][0] - time.monotonic()) if in_flight else 0.05
            for cable in select.select(cables, [], [], min(pause, 0.05))[0]:
                packet = os.read(cable, MTU)
                header_size = 20 if packet[0] >> 4 == 4 else 40
                route = cables.index(cable), packet[header_size - 1] - 1
                ports = struct.unpack_from("!HH", packet, header_size)
                is_open = route not in self.cuts and self.only_port in (None, *ports)
                if is_open and route[1] in range(len(cables)):
                    arrival = time.monotonic() + self.delays.get(route, 0)
                    packet = self.tap(route, packet)
                    heapq.heappush(in_flight, (arrival, next(order), cables[route[1]], packet))
            while in_flight and in_flight[0][0] <= time.monotonic():
                os.write(*heapq.heappop(in_flight)[2:])
