"""A link carries frames both ways, in order, until either end closes it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from transports.address import Address
from transports.frames import MAX_FRAME

_MAX_EARLY_FRAMES = 1024


class Identity(NamedTuple):
    """Who a certificate of the cluster's CA says its holder is."""

    name: str
    role: str
    key: str
    """The fingerprint of the holder's public key."""


class LinkClosed(ConnectionError):
    """The link ended. What was sent on it may or may not have arrived."""


class Link(ABC):
    """One end of a link. Read the opening frames with `receive`, then `attach` a reader for the rest."""

    def __init__(self) -> None:
        self.peer: Identity | None = None
        self.key = ""
        """The fingerprint of the key that the other end has proved it holds, whoever has certified it."""
        self.descriptor: int | None = None
        """The number of its socket, if it has one."""
        self.is_admitted = False
        """Set by the end that listens. Until then, the link may be closed to make room for a newer one."""
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Resolves to the reason, once the link has ended."""
        self._early: list[bytes] = []
        self._max_early_bytes = 8 * MAX_FRAME
        self._arrived = asyncio.Event()
        self._reader: Callable[[bytes], None] | None = None

    @abstractmethod
    def send(self, frame: bytes) -> None:
        """Queue a frame. On a closed link, it is dropped."""

    @abstractmethod
    async def drain(self) -> None:
        """Wait until the other end has taken enough of what was queued."""

    @abstractmethod
    def _hang_up(self) -> None: ...

    async def receive(self) -> bytes:
        while not self._early:
            if self.closed.done():
                raise LinkClosed(self.closed.result())
            self._arrived.clear()
            await self._arrived.wait()
        return self._early.pop(0)

    def attach(self, reader: Callable[[bytes], None]) -> None:
        self._reader = reader
        while self._early:
            reader(self._early.pop(0))

    def close(self, reason: str = "closed at this end") -> None:
        if not self.closed.done():
            self.closed.set_result(reason)
            self._arrived.set()
            self._hang_up()

    async def wait_closed(self) -> str:
        return await asyncio.shield(self.closed)

    def deliver(self, frame: bytes) -> None:
        """Hand over a frame that has arrived."""
        if self.closed.done():
            return
        if self._reader is not None:
            self._reader(frame)
        elif len(self._early) < _MAX_EARLY_FRAMES and sum(map(len, self._early)) < self._max_early_bytes:
            self._early.append(frame)
            self._arrived.set()
        else:
            self.close("too many frames before the greeting")


DialAddress = Callable[[Address], Awaitable[Link]]
