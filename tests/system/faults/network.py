"""Hosts as network namespaces, on a bridge that is in a namespace too. Nothing has a route to the outside."""

import contextlib
import secrets

from tests.system.faults.host import require_root_and, system

_DROP_ALL = """
table inet partition {
    chain arriving { type filter hook input priority 0; iifname "eth0" drop; }
    chain crossing { type filter hook output priority 0; oifname "eth0" drop; }
}
"""


class Network:
    def __init__(self, cluster):
        require_root_and("ip", "nft", "nsenter")
        self._cluster = cluster
        self._label = f"raftctl-test-{secrets.token_hex(4)}"
        self._made = contextlib.ExitStack()
        self._switch = None

    def close(self):
        with self._made:
            self._cluster.close()

    def add_manager(self):
        """Add a manager to the cluster, on a host of its own."""
        switch = self._switch = self._switch or self._make_switch()
        number = len(self._cluster.nodes) + 1
        host, port, address = self._namespace(number), f"port{number}", f"192.0.2.{number}"
        peer = "peer", "name", "eth0", "netns", f"{self._label}-{number}"
        system(*switch, "ip", "link", "add", port, "type", "veth", *peer)
        system(*switch, "ip", "link", "set", port, "master", "switch", "up")
        system(*host, "ip", "address", "add", f"{address}/24", "dev", "eth0")
        for interface in ("lo", "eth0"):
            system(*host, "ip", "link", "set", interface, "up")
        return self._cluster.add(listen=f"{address}:7444", prefix=host)

    def cut_off(self, node):
        self._nft(node, _DROP_ALL)

    def heal(self, node):
        self._nft(node, "delete table inet partition")

    def _nft(self, node, rules):
        system(*self._enter(self._cluster.nodes.index(node) + 1), "nft", rules)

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
