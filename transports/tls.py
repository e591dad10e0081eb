"""Links over mutual TLS 1.3. A peer is known by its certificate, never by its address."""

import asyncio
import contextlib
import hashlib
import os
import socket
import ssl
import tempfile
from collections.abc import Awaitable, Callable, Iterator

from transports import certificates, frames
from transports.address import Address, ListenAddress
from transports.link import Link
from transports.stream import StreamLink, accept

HANDSHAKE_TIMEOUT = 5.0
MAX_STRANGERS = 64
"""Connections that have shown no certificate. One more closes the oldest."""
MAX_STRANGER_FRAME = 64 * 2**10
MAX_STRANGER_FRAMES = 32
"""Joining takes a few. A stream of tiny ones would keep the loop from its other work."""

# A peer that has vanished is noticed in about five seconds, where the platform has these options.
_LIVENESS = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 5000}


Credential = tuple[bytes, bytes]
"""A certificate and its key."""


def client_context(authority: bytes | None, own: Credential | None = None) -> ssl.SSLContext:
    """Trust only `authority`, and show `own` certificate and key. With no authority, the peer stays unknown."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED if authority else ssl.CERT_NONE
    return _configure(context, authority, own)


def server_context(authority: bytes, own: Credential) -> ssl.SSLContext:
    """A joiner has no certificate yet, so one is optional. One that is shown must verify."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_OPTIONAL
    context.num_tickets = 0
    return _configure(context, authority, own)


def bind(address: ListenAddress) -> socket.socket:
    if not address.host and socket.has_dualstack_ipv6():
        return socket.create_server(("", address.port), family=socket.AF_INET6, dualstack_ipv6=True)
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    return socket.create_server((address.host, address.port), family=family)


async def dial(address: Address, context: ssl.SSLContext) -> Link:
    loop = asyncio.get_running_loop()
    async with asyncio.timeout(HANDSHAKE_TIMEOUT):
        _, link = await loop.create_connection(_TlsLink, address.host, address.port, ssl=context)
    return link


async def serve(listener: socket.socket, context: ssl.SSLContext, attend: Callable[[Link], Awaitable[None]]) -> None:
    """Run `attend` for each link, and close the link when it returns."""
    loop = asyncio.get_running_loop()
    strangers: dict[socket.socket, None] = {}

    async def visit(connection: socket.socket) -> None:
        try:
            try:
                _, link = await loop.connect_accepted_socket(
                    _TlsLink, connection, ssl=context, ssl_handshake_timeout=HANDSHAKE_TIMEOUT
                )
            except OSError as error:
                error.__traceback__ = None  # Or a cycle keeps the session's 256 KiB buffer until a full collection.
                return
            with contextlib.closing(link):
                if link.peer is not None:
                    strangers.pop(connection, None)
                await attend(link)
        finally:
            strangers.pop(connection, None)

    async with asyncio.TaskGroup() as visits:
        while True:
            connection = await accept(listener)
            if len(strangers) >= MAX_STRANGERS:
                oldest = next(iter(strangers))
                del strangers[oldest]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            strangers[connection] = None
            visits.create_task(visit(connection))


class _TlsLink(StreamLink):
    def __init__(self) -> None:
        super().__init__(compress=True)
        self._frames_left = MAX_STRANGER_FRAMES

    def deliver(self, frame: bytes) -> None:
        if self.peer is None:
            self._frames_left -= 1
            if self._frames_left < 0:
                self.close("too many frames from a peer with no certificate")
        super().deliver(frame)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        session: ssl.SSLObject = transport.get_extra_info("ssl_object")
        certificate = session.getpeercert(binary_form=True)
        if certificate and not session.server_side:
            self.binding = hashlib.sha256(certificate).digest()
        if certificate and session.context.verify_mode != ssl.CERT_NONE:
            self.peer = certificates.identify(certificate)
        else:
            self.unpacker = frames.Unpacker(MAX_STRANGER_FRAME)
            self._max_early_bytes = 2 * MAX_STRANGER_FRAME
        connection = transport.get_extra_info("socket")
        with contextlib.suppress(OSError):  # The peer may have gone already.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _LIVENESS.items():
                if hasattr(socket, option):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def _configure(context: ssl.SSLContext, authority: bytes | None, own: Credential | None) -> ssl.SSLContext:
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    if authority:
        context.load_verify_locations(cadata=authority.decode("ascii"))
    if own:
        with _as_file(b"\n".join(own)) as path:
            context.load_cert_chain(path)
    return context


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` loads a key only from a path. Where the system allows, that path leads to memory."""
    in_memory = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")
    with open(os.memfd_create("key"), "wb") if in_memory else tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}" if in_memory else file.name
