"""A cluster on one machine, for tests and for trying things out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from tensorferry import _arguments, _native, _programs


class LocalCluster:
    """Real daemons on loopback that act as the nodes of one cluster, node 0 coordinating.

    They stop on `close`, at the end of a `with` block, or when this process dies.

    Attributes:
        addresses: By node: "unix:PATH", for clients that share the daemon's memory.
        tcp_addresses: By node: "HOST:PORT", for remote clients.
        token: What remote clients need.
        pids: By node: the daemon's process id.
    """

    def __init__(
        self,
        nodes: int = 1,
        flags: Iterable[str] = (),
        environment: Callable[[int], Mapping[str, str]] = lambda node: {},
    ) -> None:
        """Returns once all serve.

        Args:
            flags: Added to each daemon's command line.
            environment: Gives one node's own variables, such as {"FERRY_GPUS": "2,3"}.
        """
        if isinstance(flags, str):
            raise _arguments.refusal("flags", flags, "give a list of flags")
        count, common = _arguments.integer("nodes", nodes), _programs.daemon_variables()
        self._cluster = _native.LocalCluster.start(
            count,
            [_arguments.text("a flag", flag) for flag in flags],
            _programs.DAEMON,
            [_programs.as_entries({**common, **environment(node)}) for node in range(count)],
        )
        self.addresses = self._cluster.addresses
        self.tcp_addresses = self._cluster.tcp_addresses
        self.token = self._cluster.token
        self.pids = self._cluster.pids

    def close(self) -> None:
        """Stops the daemons. Repeating this is harmless."""
        self._cluster.stop()

    def __enter__(self) -> LocalCluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
