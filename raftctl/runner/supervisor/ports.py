"""Picks a task's ports. A name in the kernel's abstract namespace reserves each, among all nodes of this machine.

They are below the range that the kernel hands out to outgoing connections.
"""

import contextlib
import os
import socket

FIRST, LAST = 20_000, 31_999


def reserve() -> tuple[int, socket.socket]:
    """A port that nothing uses, and what keeps it for as long as that is open."""
    span, start = LAST - FIRST + 1, int.from_bytes(os.urandom(4))
    for step in range(span):
        port = FIRST + (start + step) % span
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
            hold = on_error.enter_context(socket.socket(socket.AF_UNIX))
            hold.bind(f"\0raftctl-port-{port}")
            _try_binding(port)
            on_error.pop_all()
            return port, hold
    raise OSError(f"no port from {FIRST} to {LAST} is free")


def _try_binding(port: int) -> None:
    is_dual = socket.has_dualstack_ipv6()
    with socket.socket(socket.AF_INET6 if is_dual else socket.AF_INET) as probe:
        if is_dual:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        probe.bind(("", port))
