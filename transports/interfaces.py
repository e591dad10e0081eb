"""Finding this machine's own addresses, without sending anything."""

import contextlib
import socket
from pathlib import Path

import psutil

from transports.address import Address, as_ip, is_host_name

_VIRTUAL = ("docker", "br-", "cni", "veth", "virbr")


def machine_hosts(family: int = socket.AF_UNSPEC) -> list[str]:
    """The addresses at which other machines may reach this one, the likeliest first.

    That is the default route's interface, then physical before virtual ones, and IPv4 before IPv6.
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
    """The host name, if it is one that a certificate can hold."""
    name = socket.gethostname().lower()
    return name if is_host_name(name) else None


def host_facing(peer: Address, family: int = socket.AF_UNSPEC) -> str | None:
    """This machine's address on its route to `peer`, if it has one."""
    with contextlib.suppress(OSError):
        for found, kind, _, _, target in socket.getaddrinfo(peer.host, peer.port, family, socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(found, kind) as probe:
                probe.connect(target)  # For a datagram socket, this only picks the route.
                host = str(probe.getsockname()[0])
                return str(as_ip(host) or host)
    return None


def _default_interfaces() -> set[str]:
    """Where the system does not say, there are none."""
    names: set[str] = set()
    with contextlib.suppress(OSError):
        routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
        names |= {route[0] for route in routes if route[1] == route[7] == "00000000"}
        routes = map(str.split, Path("/proc/net/ipv6_route").read_text().splitlines())
        names |= {route[-1] for route in routes if route[1] == "00"}
    return names
