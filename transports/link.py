"""The `Link` interface: a connection that carries frames both ways, in order, until either end closes it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from transports.address import Address
from transports.frames import MAX_FRAME

_MAX_BUFFERED_FRAMES = 1024


class Identity(NamedTuple):
    """The name, role and key of a certificate's holder, as the certificate states them."""

    name: str
    role: str
    key: str
    """The fingerprint of the holder's public key."""


class LinkClosed(ConnectionError):
    """The link has closed. Frames that were sent on it may or may not have arrived."""


class Link(ABC):
    """One end of a link. Read the handshake's frames with `receive`, then `attach` a callback for the rest."""

    def __init__(self) -> None:
        self.peer: Identity | None = None
        """The other end's identity, or None unless it showed a certificate that the cluster's CA issued."""
        self.key = ""
        """The fingerprint of the key that the other end has proved it holds, even if its certificate is unverified."""
        self.certificate = b""
        """The certificate that the other end showed, in DER, if the link has a `key`."""
        self.descriptor: int | None = None
        """The file descriptor of the link's socket, or None if it has no socket."""
        self.is_admitted = False
        """Whether the server has accepted the peer. Until then, the link may be closed to make room for another."""
        self.conserves_memory = False
        """Whether large frames are sent in slices. That costs some speed, and suits links of which there are many."""
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """A future that resolves to the reason once the link has closed."""
        self._buffered: list[bytes] = []
        self._max_buffered_bytes = 8 * MAX_FRAME
        self._arrived = asyncio.Event()
        self._reader: Callable[[bytes], None] | None = None

    @abstractmethod
    def send(self, frame: bytes) -> None:
        """Queue a frame for sending. If the link is closed, the frame is dropped."""

    @abstractmethod
    async def drain(self) -> None:
        """Wait until the send buffer has room for more frames, or the link has closed."""

    @abstractmethod
    def _disconnect(self) -> None:
        """Release the underlying connection. `close` calls this once."""

    async def receive(self) -> bytes:
        """Wait for the next frame and return it. Use this only before `attach`."""
        while not self._buffered:
            if self.closed.done():
                raise LinkClosed(self.closed.result())
            self._arrived.clear()
            await self._arrived.wait()
        return self._buffered.pop(0)

    def attach(self, reader: Callable[[bytes], None]) -> None:
        """Call `reader` with each frame from now on, starting with any frames that are buffered."""
        self._reader = reader
        while self._buffered:
            reader(self._buffered.pop(0))

    def close(self, reason: str = "closed at this end") -> None:
        if not self.closed.done():
            self.closed.set_result(reason)
            self._arrived.set()
            self._disconnect()

    async def wait_closed(self) -> str:
        """Wait until the link has closed, and return the reason."""
        return await asyncio.shield(self.closed)

    def deliver(self, frame: bytes) -> None:
        """Pass a received frame to the attached reader, or buffer it, up to a limit, if there is no reader yet."""
        if self.closed.done():
            return
        if self._reader is not None:
            self._reader(frame)
        elif len(self._buffered) < _MAX_BUFFERED_FRAMES and sum(map(len, self._buffered)) < self._max_buffered_bytes:
            self._buffered.append(frame)
            self._arrived.set()
        else:
            self.close("too many frames before the handshake ended")


DialAddress = Callable[[Address], Awaitable[Link]]
"""A function that opens a link to an address."""
