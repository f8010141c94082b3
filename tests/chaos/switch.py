"""Hosts in network namespaces of their own, on a bridge whose ports `tc tbf` can limit."""

import shutil
import subprocess

from network import Namespace


def configure(namespace, program, *lines):
    command = [shutil.which(program, path="/usr/sbin:/sbin:/usr/bin:/bin"), "-batch", "-"]
    namespace.call(subprocess.run, command, input="\n".join(lines), text=True, check=True)


class Host(Namespace):
    def launch(self, command, **options):
        """With this namespace's own /sys, where UCX looks for interfaces."""
        script = 'mount -t sysfs sysfs /sys && exec "$@"'
        return super().launch(["unshare", "--mount", "sh", "-c", script, "sh", *command], **options)


class Switch:
    def __init__(self, host_count):
        self._bridge, self.hosts = Namespace(), [Host() for _ in range(host_count)]
        configure(self._bridge, "ip", "link add name fabric up type bridge")
        for index, host in enumerate(self.hosts):
            host.address = f"10.0.0.{index + 1}"
            configure(
                self._bridge,
                "ip",
                f"link add name port{index} mtu 9000 type veth "
                f"peer name wire mtu 9000 netns {host.thread_id}",
                f"link set port{index} master fabric up",
            )
            own = f"address add {host.address}/24 dev wire"
            configure(host, "ip", own, "link set wire up", "link set lo up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for namespace in *self.hosts, self._bridge:
            namespace.close()

    @property
    def fleet_hosts(self):
        """As Fleet takes them."""
        return [(host.address, host.launch) for host in self.hosts]

    def limit(self, megabits, hosts=None, directions=("up", "down")):
        """Sets the rate of these hosts' links, or of all. None lifts the limit."""
        shape = "pfifo limit 10000"
        if megabits is not None:
            burst = max(20_000, int(megabits * 250))  # 2 ms.
            shape = f"tbf rate {megabits}mbit burst {burst} limit 8mb"
        for index in range(len(self.hosts)) if hosts is None else hosts:
            ends = {"up": (self.hosts[index], "wire"), "down": (self._bridge, f"port{index}")}
            for namespace, device in map(ends.get, directions):
                configure(namespace, "tc", f"qdisc replace dev {device} root {shape}")

    def sent_bytes(self, index):
        """All that has left a host, by its kernel's count."""
        with open(f"/proc/self/task/{self.hosts[index].thread_id}/net/dev") as devices:
            return next(int(line.split()[9]) for line in devices if line.split()[0] == "wire:")
