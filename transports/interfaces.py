"""Finds this machine's own network addresses, without sending any packet."""

import contextlib
import socket
from pathlib import Path

import psutil

from transports.address import Address, as_ip, is_host_name

_VIRTUAL = ("docker", "br-", "cni", "veth", "virbr")


def machine_hosts(family: int = socket.AF_UNSPEC) -> list[str]:
    """Return the IP addresses at which other machines may reach this one, the most likely first.

    The default route's interface comes first, physical interfaces come before virtual ones, and IPv4 before IPv6.
    """
    up, default = {name for name, stats in psutil.net_if_stats().items() if stats.isup}, _default_interfaces()
    candidates = [
        (name not in default, name.startswith(_VIRTUAL), ip.version, position, str(ip))
        for position, (name, addresses) in enumerate(psutil.net_if_addrs().items())
        for address in addresses
        if name in up and family in (socket.AF_UNSPEC, address.family)
        if (ip := as_ip(address.address)) and not (ip.is_loopback or ip.is_link_local)
    ]
    return list(dict.fromkeys(candidate[-1] for candidate in sorted(candidates)))


def machine_name() -> str | None:
    """Return this machine's host name, or None if it is not a valid DNS name for a certificate."""
    name = socket.gethostname().lower()
    return name if is_host_name(name) else None


def source_host_for(peer: Address, family: int = socket.AF_UNSPEC) -> str | None:
    """Return the source address that this machine would use to reach `peer`, or None if there is no route."""
    with contextlib.suppress(OSError):
        for found, kind, _, _, target in socket.getaddrinfo(peer.host, peer.port, family, socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(found, kind) as probe:
                probe.connect(target)  # For a datagram socket, this only picks the route.
                host = str(probe.getsockname()[0])
                return str(as_ip(host) or host)
    return None


def _default_interfaces() -> set[str]:
    """Return the names of the interfaces with a default route. The set is empty if `/proc/net` cannot be read."""
    names: set[str] = set()
    with contextlib.suppress(OSError):
        routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
        names |= {route[0] for route in routes if route[1] == route[7] == "00000000"}
        routes = map(str.split, Path("/proc/net/ipv6_route").read_text().splitlines())
        names |= {route[-1] for route in routes if route[1] == "00"}
    return names
