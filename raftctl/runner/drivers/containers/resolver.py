"""Chooses the name servers for containers, which can reach neither the host's loopback nor IPv6 addresses."""

import contextlib
from pathlib import Path

from transports.address import as_ip

_FILES = (
    "/etc/resolv.conf",
    "/run/systemd/resolve/resolv.conf",
    "/run/NetworkManager/no-stub-resolv.conf",
    "/run/dnsmasq/resolv.conf",
)
"""The host's settings, and then the files in which the usual local caches list the servers that they ask."""
WARNING = (
    "containers cannot look up names, because this node has no name server that they can reach. "
    "Add one with an IPv4 address that is not on loopback to its /etc/resolv.conf"
)


def settings() -> str | None:
    """Return a resolv.conf for a container, or None if the host names no server that a container can reach."""
    for path in _FILES:
        with contextlib.suppress(OSError):
            rows = [line.split() for line in Path(path).read_text(errors="replace").splitlines()]
            kept = [row for row in rows if len(row) > 1 and (row[0] != "nameserver" or _is_reachable(row[1]))]
            if any(row[0] == "nameserver" for row in kept):
                return "".join(" ".join(row) + "\n" for row in kept)
    return None


def _is_reachable(server: str) -> bool:
    ip = as_ip(server)
    return ip is not None and ip.version == 4 and not (ip.is_loopback or ip.is_unspecified)
