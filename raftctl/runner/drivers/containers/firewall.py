"""The nftables rules of the containers' network: address translation, and the filter that keeps other hosts out.

Each function returns a script for `nft -f`, which replaces one table in one transaction.
"""

import ipaddress
from collections.abc import Iterable

from raftctl.runner.drivers.containers.paths import ContainerPaths
from transports.address import Address

VXLAN_PORT = 4789


def translation(paths: ContainerPaths, subnet: ipaddress.IPv4Network, whole: str, forwards: dict[int, Address]) -> str:
    """Return the rules that forward this node's ports to its containers, and give their packets the node's address."""
    ports = _elements(f"{port} : {to.host} . {to.port}" for port, to in forwards.items())
    forward = "ip daddr != 127.0.0.0/8 fib daddr type local dnat ip addr . port to tcp dport map @ports"
    return _replacing(
        f"ip {paths.table}",
        f"""
            map ports {{ type inet_service : ipv4_addr . inet_service; {ports} }}
            chain arriving {{ type nat hook prerouting priority -100; {forward}; }}
            chain local {{ type nat hook output priority -100; {forward}; }}
            chain leaving {{
                type nat hook postrouting priority 100
                ip saddr {subnet} ip daddr != {whole} masquerade
                ip saddr {subnet} ip daddr {subnet} ct status dnat masquerade
            }}
        """,
    )


def admission(paths: ContainerPaths, nodes: set[str]) -> str:
    """Return the rules that let only the hosts with these addresses send packets into the containers' network.

    They concern only this cluster's VXLAN ID and devices, so other overlays on the machine are left alone. A container
    may send no packet with that ID, because its packets would leave with its node's address. A host that routes to the
    containers' range through this node reaches only the forwarded ports.

    Connection tracking reassembles fragments before these rules see them, so the ID cannot be hidden in a later one.
    """
    overlay = f"udp dport {VXLAN_PORT} @th,96,24 {paths.vxlan_id}"
    devices = f'"{paths.device_prefix}*"'
    return _replacing(
        f"inet {paths.filter_table}",
        f"""
            set nodes4 {{ type ipv4_addr; {_elements(sorted(host for host in nodes if ":" not in host))} }}
            set nodes6 {{ type ipv6_addr; {_elements(sorted(host for host in nodes if ":" in host))} }}
            chain arriving {{
                type filter hook input priority 0
                {overlay} iifname {devices} counter drop
                {overlay} ip saddr != @nodes4 counter drop
                {overlay} ip6 saddr != @nodes6 counter drop
            }}
            chain crossing {{
                type filter hook forward priority 0
                iifname {devices} {overlay} counter drop
                iifname {devices} accept
                ct state established,related accept
                ct status dnat accept
                oifname {devices} counter drop
            }}
        """,
    )


def _replacing(table: str, content: str) -> str:
    """Return a script that replaces a table. It is declared first, because deleting a missing table is an error."""
    return f"table {table}\ndelete table {table}\ntable {table} {{{content}}}\n"


def _elements(items: Iterable[str]) -> str:
    return f"elements = {{ {listed} }}" if (listed := ", ".join(items)) else ""
