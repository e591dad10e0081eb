"""Serves an ASGI app with uvicorn's HTTP protocol, on the accept loop that the node's other ports use.

That loop limits the connections that have yet to log in, and lets each new connection use the latest certificate.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable, Iterator

import uvicorn
from litestar.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from statemachine.kernel.errors import Error
from transports import certificates, listening, tls
from transports.link import Identity

IDLE_TIMEOUT = 30
"""The seconds after which a connection is closed if it has not sent the whole head of its next request."""
MAX_CONNECTIONS = 2048
_MAX_HEAD = 64 * 2**10


class Connection(H11Protocol):
    """One client's connection. A request finds it in its scope, as `scope["state"]["connection"]`."""

    def __init__(self, config: uvicorn.Config, admitted: set["Connection"]) -> None:
        super().__init__(config, ServerState(), {"connection": self})
        self._admitted, self._requests = admitted, 0
        self._idle_timer: asyncio.TimerHandle | None = None
        self.lost = asyncio.Event()
        self.is_admitted = False
        self.certified: Identity | None = None
        """Whom the client's certificate names, if it has shown one that the cluster's CA has signed."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with contextlib.suppress(OSError):  # The peer may have gone already.
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if (session := transport.get_extra_info("ssl_object")) and (shown := session.getpeercert(binary_form=True)):
            with contextlib.suppress(ValueError):
                self.certified = certificates.identify(shown)
        self._reset_idle_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._admitted.discard(self)
        self.lost.set()
        self._reset_idle_timer()

    def admit(self) -> bool:
        """Count this connection as one whose client has logged in. Returns false if there are too many of those."""
        if not self.lost.is_set() and len(self._admitted) < min(MAX_CONNECTIONS, listening.descriptor_limit() // 2):
            self._admitted.add(self)
            self.is_admitted = True
        return self.is_admitted

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the connection from being closed as idle during the block."""
        self._requests += 1
        self._reset_idle_timer()
        try:
            yield
        finally:
            self._requests -= 1
            self._reset_idle_timer()

    def close(self) -> None:
        if not self.lost.is_set():
            self.transport.abort()

    def _reset_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        is_idle = not self._requests and not self.lost.is_set()
        self._idle_timer = self.loop.call_later(IDLE_TIMEOUT, self.close) if is_idle else None


def _is_about_a_fault(record: logging.LogRecord) -> bool:
    """Return false for uvicorn's reports of what clients do wrong, and of downloads that were cut on purpose."""
    error = record.exc_info[1] if record.exc_info else None
    while error and not isinstance(error, Error):
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    return bool(record.exc_info) and error is None


async def serve(listener: socket.socket, app: ASGIApp, context: Callable[[], ssl.SSLContext | None]) -> None:
    """Serve `app` until cancelled. `context` returns the TLS context for the next connection, or None for no TLS."""
    config = uvicorn.Config(
        app,
        http="h11",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=IDLE_TIMEOUT,
        h11_max_incomplete_event_size=_MAX_HEAD,
    )
    logging.getLogger("uvicorn.error").addFilter(_is_about_a_fault)
    admitted: set[Connection] = set()

    async def open_connection(accepted: socket.socket) -> Connection:
        connection, secured = Connection(config, admitted), context()
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: connection, accepted, ssl=secured, ssl_handshake_timeout=tls.HANDSHAKE_TIMEOUT if secured else None
        )
        return connection

    async def await_loss(connection: Connection) -> None:
        await connection.lost.wait()

    await listening.serve(listener, open_connection, await_loss)
