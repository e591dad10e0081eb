"""Links over a Unix socket. There is no authentication: the permissions of the socket's directory control access."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from transports import listening
from transports.link import Link
from transports.stream import StreamLink

_MAX_PATH = 100


@contextlib.contextmanager
def _short_path(path: Path) -> Iterator[str]:
    """Yield a name for `path` that is short enough for a socket address, however deep its directory is."""
    if len(os.fsencode(path)) <= _MAX_PATH or not os.path.isdir("/proc/self/fd"):
        yield str(path)
        return
    directory = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


def bind(path: Path) -> socket.socket:
    """Listen at `path`, replacing any socket file that is there. The caller must hold the directory's lock."""
    path.unlink(missing_ok=True)
    with contextlib.ExitStack() as on_error, _short_path(path) as name:
        listener = on_error.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(name)
        listener.listen(socket.SOMAXCONN)
        on_error.pop_all()
    return listener


def connect(path: Path) -> socket.socket:
    """Return a non-blocking socket that is connected to the Unix socket at `path`."""
    with contextlib.ExitStack() as on_error, _short_path(path) as name:
        connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        connection.connect(name)  # A Unix socket connects or fails at once.
        on_error.pop_all()
    return connection


async def dial(path: Path) -> Link:
    return await _open_link(connect(path))


async def serve(listener: socket.socket, handler: Callable[[Link], Awaitable[None]]) -> None:
    """Accept connections, run `handler` with each link, and close the link when the handler returns."""
    await listening.serve(listener, _open_link, handler)


async def _open_link(connection: socket.socket) -> Link:
    loop = asyncio.get_running_loop()
    return (await loop.create_unix_connection(lambda: StreamLink(compress=False), sock=connection))[1]
