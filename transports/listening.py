"""Listening sockets, and an accept loop that limits how many connections may be waiting to authenticate."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from transports.address import ListenAddress

MAX_PENDING = 256
"""The limit on one listener's connections that are not admitted yet.

It is large because all the runners of a failed gateway reconnect at once.
"""
GRACE = 1.0
"""The seconds for which a connection that has begun its handshake is safe from being closed to make room."""
_POLL_INTERVAL = 0.005


class Admittable(Protocol):
    """A connection that `serve` has opened, such as a link."""

    is_admitted: bool

    def close(self) -> None: ...


C = TypeVar("C", bound=Admittable)


@dataclass
class _PendingConnection:
    protected_until: float
    link: Admittable | None = None


def descriptor_limit() -> int:
    """Return how many file descriptors this process may have open."""
    if sys.platform == "win32":  # It has no such limit, and no module `resource`.
        return 8192
    import resource

    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def bind(address: ListenAddress) -> socket.socket:
    """Return a TCP socket that listens on `address`. With no host, it accepts both IPv4 and IPv6 where possible."""
    if not address.host and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", address.port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN
        )
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    return socket.create_server((address.host, address.port), family=family, backlog=socket.SOMAXCONN)


async def accept(listener: socket.socket) -> socket.socket:
    """Return the next connection. This yields to the event loop first, so a burst cannot starve other tasks."""
    listener.setblocking(False)
    while True:
        await asyncio.sleep(0)
        try:
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        except OSError:  # The process is out of descriptors, or the peer aborted. Both are temporary.
            await asyncio.sleep(0.1)


async def serve(
    listener: socket.socket,
    open_link: Callable[[socket.socket], Awaitable[C]],
    handler: Callable[[C], Awaitable[None]],
) -> None:
    """Accept connections, run `handler` with a link for each, and close the link when the handler returns.

    A connection is pending until `handler` sets its link's `is_admitted`. When too many are pending, the oldest is
    closed. If all of them began a handshake within `GRACE`, new connections wait in the kernel's backlog instead.
    """
    loop = asyncio.get_running_loop()
    pending: dict[socket.socket, _PendingConnection] = {}

    async def handle_connection(connection: socket.socket, state: _PendingConnection) -> None:
        try:
            try:
                state.link = link = await open_link(connection)
            except OSError as error:
                error.__traceback__ = None  # A reference cycle would keep the TLS session's 256 KiB buffer alive.
                return
            with contextlib.closing(link):
                await handler(link)
        finally:
            pending.pop(connection, None)

    def make_room() -> bool:
        """Return whether another pending connection fits, after closing the oldest one if that is necessary."""
        for connection in [each for each, state in pending.items() if state.link and state.link.is_admitted]:
            del pending[connection]
        if len(pending) < min(MAX_PENDING, descriptor_limit() // 32):
            return True
        oldest = next((each for each, state in pending.items() if state.protected_until <= loop.time()), None)
        if oldest is not None:
            del pending[oldest]
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        return oldest is not None

    async with asyncio.TaskGroup() as tasks:
        while True:
            with contextlib.ExitStack() as on_error:
                connection = on_error.enter_context(await accept(listener))
                while not make_room():
                    await asyncio.sleep(_POLL_INTERVAL)
                on_error.pop_all()
            pending[connection] = _PendingConnection(loop.time() + GRACE * _has_sent_data(connection))
            tasks.create_task(handle_connection(connection, pending[connection]))


def _has_sent_data(connection: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return bool(connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    return False
