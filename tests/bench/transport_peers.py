"""One end of a read of flat bytes by NIXL or Mooncake, over TCP, in a namespace with no way out.

usage: transport_peers.py LIBRARY ADDRESS BYTES [HOLDER]. Without HOLDER, it holds the bytes, and
prints what to give as HOLDER. With it, it reads them for each line of input, in that many parts,
and prints the seconds.
"""

import json
import mmap
import os
import sys
import time

import numpy as np

os.environ |= {
    "NIXL_TELEMETRY_ENABLE": "n",
    "NIXL_LOG_LEVEL": "ERROR",
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "wire",
    "UCX_TCP_TX_SEG_SIZE": "1M",  # More than twice as fast as its default.
    "UCX_TCP_RX_SEG_SIZE": "1M",
    "MC_FORCE_TCP": "1",
    "MC_TE_METRIC": "0",
    "MC_LOG_LEVEL": "ERROR",
    "GLOG_minloglevel": "2",
}


class Nixl:
    def __init__(self, address, start, size):
        from nixl_cu13._api import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(address, nixl_agent_config(backends=["UCX"]))
        self.agent.register_memory([(start, size, 0, "")], "DRAM")
        self.name = self.agent.get_agent_metadata().hex()

    def connect(self, name):
        self.holder = self.agent.add_remote_agent(bytes.fromhex(name))

    def read(self, own, others, sizes):
        local, remote = (
            self.agent.get_xfer_descs(
                [(*part, 0) for part in zip(starts, sizes, strict=True)], "DRAM"
            )
            for starts in (own, others)
        )
        handle = self.agent.initialize_xfer("READ", local, remote, self.holder)
        state = self.agent.transfer(handle)
        while state == "PROC":
            time.sleep(0.0005)
            state = self.agent.check_xfer_state(handle)
        assert state == "DONE"
        self.agent.release_xfer_handle(handle)


class Mooncake:
    def __init__(self, address, start, size):
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        assert self.engine.initialize(address, "P2PHANDSHAKE", "tcp", "") == 0
        assert self.engine.register_memory(start, size) == 0
        self.name = f"{address}:{self.engine.get_rpc_port()}"

    def connect(self, name):
        self.holder = name

    def read(self, own, others, sizes):
        assert self.engine.batch_transfer_sync_read(self.holder, own, others, sizes) == 0


def main(library, address, size, holder=None):
    results, size = os.fdopen(os.dup(1), "w", buffering=1), int(size)
    os.dup2(2, 1)  # The libraries log to standard output.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    words = np.frombuffer(memory, np.uint32)
    words[:] = expected = np.arange(len(words), dtype=np.uint32)
    end = {"NIXL": Nixl, "Mooncake": Mooncake}[library](address, words.ctypes.data, size)
    if holder is None:
        print(json.dumps([end.name, words.ctypes.data]), file=results)
        sys.stdin.read()
        return
    name, holders_start = json.loads(holder)
    end.connect(name)
    for line in sys.stdin:
        words[:], step = 0, size // int(line)
        starts = [
            list(range(first, first + size, step)) for first in (words.ctypes.data, holders_start)
        ]
        start = time.monotonic()
        end.read(*starts, [step] * int(line))
        seconds = time.monotonic() - start
        assert np.array_equal(words, expected)
        print(seconds, file=results)


if __name__ == "__main__":
    main(*sys.argv[1:])
