"""Finding this machine's own address, without sending anything."""

import socket

import psutil

from transports.address import Address, as_ip

_VIRTUAL = ("docker", "br-", "cni", "veth", "virbr")


def machine_host() -> str | None:
    """The address at which other machines can most likely reach this one: physical before virtual, IPv4 first."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    candidates = [
        (name.startswith(_VIRTUAL), ip.version, position, str(ip))
        for position, (name, addresses) in enumerate(psutil.net_if_addrs().items())
        for address in addresses
        if name in up and (ip := as_ip(address.address)) and not (ip.is_loopback or ip.is_link_local)
    ]
    return min(candidates)[-1] if candidates else None


def host_facing(peer: Address) -> str:
    """This machine's address on its route to `peer`."""
    family, kind, _, _, target = socket.getaddrinfo(peer.host, peer.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # For a datagram socket, this only picks the route.
        return str(probe.getsockname()[0])
