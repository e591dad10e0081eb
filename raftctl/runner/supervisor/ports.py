"""Picks free ports for a task, from below the range that the kernel uses for outgoing connections.

A port is reserved by binding a Unix socket to a name in the abstract namespace, which all nodes on a machine share.
"""

import contextlib
import os
import socket

FIRST, LAST = 20_000, 31_999


def reserve() -> tuple[int, socket.socket]:
    """Return a free port, and a socket that keeps the port reserved for as long as it is open."""
    span, start = LAST - FIRST + 1, int.from_bytes(os.urandom(4))
    for step in range(span):
        port = FIRST + (start + step) % span
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
            reservation = on_error.enter_context(socket.socket(socket.AF_UNIX))
            reservation.bind(f"\0raftctl-port-{port}")
            _try_binding(port)
            on_error.pop_all()
            return port, reservation
    raise OSError(f"no port from {FIRST} to {LAST} is free")


def _try_binding(port: int) -> None:
    is_dual = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET) as probe:
        if is_dual:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        probe.bind(("", port))
