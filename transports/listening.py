"""Listening sockets, and a bound on the connections that have yet to say who they are."""

import asyncio
import contextlib
import resource
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from transports.address import ListenAddress
from transports.link import Link

MAX_PENDING = 256
"""Connections to one listener that have not been admitted. A dead gateway's runners all come at once."""
GRACE = 1.0
"""Seconds for which a connection that has begun its handshake is not closed to make room for another."""
_POLL = 0.005


@dataclass
class _Pending:
    safe_until: float
    link: Link | None = None


def descriptor_limit() -> int:
    """How many file descriptors this process may have open."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def bind(address: ListenAddress) -> socket.socket:
    if not address.host and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", address.port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN
        )
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    return socket.create_server((address.host, address.port), family=family, backlog=socket.SOMAXCONN)


async def accept(listener: socket.socket) -> socket.socket:
    """The next connection. A burst of them takes turns with the loop's other work."""
    listener.setblocking(False)
    while True:
        await asyncio.sleep(0)
        try:
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        except OSError:  # Out of descriptors, or the peer gave up: both pass.
            await asyncio.sleep(0.1)


async def serve(
    listener: socket.socket,
    open_link: Callable[[socket.socket], Awaitable[Link]],
    attend: Callable[[Link], Awaitable[None]],
) -> None:
    """Run `attend` for each link, and close the link when it returns.

    A connection is pending until `attend` sets its link's `is_admitted`. When too many are, the oldest is closed. If
    all of them are in the middle of a handshake, new connections wait in the kernel's backlog instead.
    """
    loop = asyncio.get_running_loop()
    pending: dict[socket.socket, _Pending] = {}

    async def visit(connection: socket.socket, state: _Pending) -> None:
        try:
            try:
                state.link = await open_link(connection)
            except OSError as error:
                error.__traceback__ = None  # Or a cycle keeps a TLS session's 256 KiB buffer until a full collection.
                return
            with contextlib.closing(state.link):
                await attend(state.link)
        finally:
            pending.pop(connection, None)

    def make_room() -> bool:
        for connection in [each for each, state in pending.items() if state.link and state.link.is_admitted]:
            del pending[connection]
        if len(pending) < min(MAX_PENDING, descriptor_limit() // 32):
            return True
        oldest = next((each for each, state in pending.items() if state.safe_until <= loop.time()), None)
        if oldest is not None:
            del pending[oldest]
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        return oldest is not None

    async with asyncio.TaskGroup() as visits:
        while True:
            with contextlib.ExitStack() as unattended:
                connection = unattended.enter_context(await accept(listener))
                while not make_room():
                    await asyncio.sleep(_POLL)
                unattended.pop_all()
            pending[connection] = _Pending(loop.time() + GRACE * _has_spoken(connection))
            visits.create_task(visit(connection, pending[connection]))


def _has_spoken(connection: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return bool(connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    return False
