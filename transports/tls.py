"""Links over mutual TLS 1.3. A peer is known by its certificate, never by its address."""

import asyncio
import contextlib
import os
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from transports import frames, listening
from transports.address import Address
from transports.link import Identity, Link
from transports.stream import StreamLink

HANDSHAKE_TIMEOUT = 5.0
MAX_STRANGER_FRAME = 64 * 2**10
MAX_STRANGER_FRAMES = 32
"""Joining takes a few. A stream of tiny ones would keep the loop from its other work."""

# A peer that has vanished is noticed in about five seconds, where the platform has these options.
_LIVENESS = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 5000}


# X509_V_ERR_CERT_NOT_YET_VALID and X509_V_ERR_CERT_HAS_EXPIRED. OpenSSL's own words differ between its versions.
_OUT_OF_TIME = {9: "is not yet valid", 10: "has expired"}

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


def unauthenticated_context(key: bytes) -> ssl.SSLContext:
    """For a node that nobody has certified yet. It shows only that it holds `key`."""
    from transports import certificates

    certificate = certificates.placeholder(key)
    return server_context(certificate, (certificate, key))


def present(context: ssl.SSLContext, own: Credential) -> None:
    """Show this certificate on new links. Those that are open go on as they are."""
    with _as_file(b"\n".join(own)) as path:
        context.load_cert_chain(path)


def why_unreachable(error: BaseException) -> str:
    """A dial's failure, in words."""
    if isinstance(error, ssl.SSLCertVerificationError):
        if state := _OUT_OF_TIME.get(error.verify_code):
            today = time.strftime("%Y-%m-%d")
            return f"its certificate {state} by this machine's clock, which says {today}. Check both clocks"
        return f"it is not of this cluster, or has yet to finish joining it: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return "what answers there is not a raftctl node"
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens there"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return str(getattr(error, "strerror", None) or error) or "it does not answer"


async def dial(address: Address, context: ssl.SSLContext, *, with_key: bool = True) -> Link:
    """Without `with_key`, the peer's key is not looked at. That spares a short-lived client a slow import."""
    link = _TlsLink(with_key)
    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT):
            await asyncio.get_running_loop().create_connection(lambda: link, address.host, address.port, ssl=context)
    except BaseException:
        link.close()  # Or uvloop goes on to send the end of the handshake, on the socket that it has just closed.
        raise
    return link


async def serve(listener: socket.socket, context: ssl.SSLContext, attend: Callable[[Link], Awaitable[None]]) -> None:
    """Run `attend` for each link, and close the link when it returns."""

    async def open_link(connection: socket.socket) -> Link:
        link = _TlsLink()  # uvloop would not return it, but its own protocol around it.
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: link, connection, ssl=context, ssl_handshake_timeout=HANDSHAKE_TIMEOUT
        )
        return link

    await listening.serve(listener, open_link, attend)


class _TlsLink(StreamLink):
    def __init__(self, with_key: bool = True) -> None:
        super().__init__(compress=True)
        self._with_key = with_key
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
        shown = _identify(session) if self._with_key else _identify_by_name(session)
        self.key = shown.key if shown else ""
        if shown and session.context.verify_mode != ssl.CERT_NONE:
            self.peer = shown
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


def _identify(session: ssl.SSLObject) -> Identity | None:
    from transports import certificates

    with contextlib.suppress(ValueError):
        return certificates.identify(certificate) if (certificate := session.getpeercert(binary_form=True)) else None
    return None


def _identify_by_name(session: ssl.SSLObject) -> Identity | None:
    """`ssl` describes only a certificate that it has verified."""
    described: dict[str, Any] = session.getpeercert() or {}
    subject = dict(pair for group in described.get("subject", ()) for pair in group)
    return Identity(subject.get("commonName", ""), subject.get("organizationalUnitName", ""), "") if subject else None


def _configure(context: ssl.SSLContext, authority: bytes | None, own: Credential | None) -> ssl.SSLContext:
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    if authority:
        context.load_verify_locations(cadata=authority.decode("ascii"))
    if own:
        present(context, own)
    return context


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` loads a key only from a path. Where the system allows, that path leads to memory."""
    in_memory = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")
    if not in_memory:
        import tempfile
    with open(os.memfd_create("key"), "wb") if in_memory else tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}" if in_memory else file.name
