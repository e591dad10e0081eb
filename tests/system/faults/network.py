"""Hosts as network namespaces, on a bridge that is in a namespace too. Nothing has a route to the outside."""

import contextlib
import itertools
import secrets

from tests.system.faults.host import require_root_and, system
from transports.address import Address

_DROP_ALL = """
table inet partition {
    chain arriving { type filter hook input priority 0; iifname "eth0" drop; }
    chain crossing { type filter hook output priority 0; oifname "eth0" drop; }
}
"""


class Host:
    """A network namespace. Put `prefix` before a command to run it there."""

    def __init__(self, prefix):
        self.prefix, self.ip = prefix, None

    def at(self, port):
        return str(Address(self.ip, port))

    def move_to(self, ip):
        """Make this the host's only address, apart from loopback and link-local ones."""
        system(*self.prefix, "ip", "address", "flush", "dev", "eth0", "scope", "global")
        details = (f"{ip}/64", "nodad") if ":" in ip else (f"{ip}/24",)
        system(*self.prefix, "ip", "address", "add", *details, "dev", "eth0")
        self.ip = ip

    def nft(self, rules):
        system(*self.prefix, "nft", rules)


class Network:
    def __init__(self, cluster):
        require_root_and("ip", "nft", "nsenter")
        self._cluster = cluster
        self._label = f"raftctl-test-{secrets.token_hex(4)}"
        self._made = contextlib.ExitStack()
        self._numbers = itertools.count(1)
        self._switch = None

    def close(self):
        with self._made:
            self._cluster.close()

    def add_host(self, version=4):
        """Add a host with an address of this IP version, or with no address if the version is None."""
        switch = self._switch = self._switch or self._make_switch()
        number = next(self._numbers)
        host, port = Host(self._namespace(number)), f"port{number}"
        peer = "peer", "name", "eth0", "netns", f"{self._label}-{number}"
        system(*switch, "ip", "link", "add", port, "type", "veth", *peer)
        system(*switch, "ip", "link", "set", port, "master", "switch", "up")
        for interface in ("lo", "eth0"):
            system(*host.prefix, "ip", "link", "set", interface, "up")
        if version:
            host.move_to(f"192.0.2.{number}" if version == 4 else f"2001:db8::{number}")
        return host

    def add_isolated_host(self):
        """Add a host that has only loopback."""
        host = Host(self._namespace(next(self._numbers)))
        system(*host.prefix, "ip", "link", "set", "lo", "up")
        return host

    def add_manager(self):
        """Add a manager to the cluster, on a host of its own."""
        host = self.add_host()
        return self._cluster.add(listen=host.at(7444), prefix=host.prefix)

    def cut_off(self, node):
        Host(node.prefix).nft(_DROP_ALL)

    def heal(self, node):
        Host(node.prefix).nft("delete table inet partition")

    def _make_switch(self):
        switch = self._namespace("switch")
        system(*switch, "ip", "link", "add", "switch", "up", "type", "bridge")
        return switch

    def _namespace(self, name):
        system("ip", "netns", "add", f"{self._label}-{name}")
        self._made.callback(system, "ip", "netns", "delete", f"{self._label}-{name}")
        return self._enter(name)

    def _enter(self, name):
        """`ip netns exec` would copy the mount table as well, and so keep other tests' disks from being unmounted."""
        return "nsenter", f"--net=/run/netns/{self._label}-{name}"
