"""One HTTP request with its response, and the limits on the memory that all of them may take."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Protocol

from statemachine.runtime.concurrency import settle
from transports.link import Identity

Headers = tuple[tuple[str, str], ...]

MAX_HEADER_BYTES = 32 * 2**10
CONNECTION_BUDGET, TOTAL_BUDGET = 64 * 2**20, 256 * 2**20
"""The bytes of open requests that one connection may have, and that all connections may have together."""
UNSENT_BUDGET = 256 * 2**20
"""The bytes of responses that may be waiting for clients to read them, before a further one is aborted."""
_OPEN_COST = 4 * 2**10
"""Roughly the memory that an open request takes, besides its headers and its body."""


class Overloaded(Exception):
    """A request's body was dropped, because the open requests have used up their budget."""


class Budget:
    """Counts bytes against a limit, and against the limit of a `parent` too."""

    def __init__(self, limit: int, parent: "Budget | None" = None) -> None:
        self._limit, self._parent, self.used = limit, parent, 0

    def take(self, size: int) -> bool:
        """Count these bytes if there is room for them, and return whether there is."""
        if self.used + size > self._limit or (self._parent and not self._parent.take(size)):
            return False
        self.used += size
        return True

    def give_back(self, size: int) -> None:
        self.used -= size
        if self._parent:
            self._parent.give_back(size)


class Peer(Protocol):
    """What an exchange knows of its connection."""

    identity: Identity | None
    """The holder of the client's certificate, if it showed one that the cluster's CA issued."""
    is_admitted: bool
    """Whether the client has authenticated. Until then, its connection may be closed to make room for another."""
    budget: Budget
    unsent: Budget


Handler = Callable[["Exchange"], Coroutine[Any, Any, None]]


class Exchange(ABC):
    """A request that is being answered. Its handler runs in a task, which is cancelled if the client gives up.

    The handler reads the body with `read`. It then calls `respond`, or else `start`, `write` and `finish`.
    """

    def __init__(self, peer: Peer, method: bytes, path: bytes, headers: Mapping[bytes, bytes]) -> None:
        self.peer, self.method, self.path, self.headers = peer, method, path, headers
        self.is_started = self.is_body_complete = self.is_closed = False
        self._pieces: list[bytes] = []
        self._charged = self._read = 0
        self._is_overloaded = False
        self._reader: asyncio.Future[None] | None = None
        self._task: asyncio.Task[None] | None = None

    def open(self, handler: Handler, header_bytes: int) -> bool:
        """Start the handler, unless the open requests have used up their budget. Return whether it was started."""
        if not self.peer.budget.take(cost := _OPEN_COST + header_bytes):
            return False
        self._charged, self._task = cost, asyncio.get_running_loop().create_task(handler(self))
        self._task.add_done_callback(self._on_handled)
        return True

    def receive(self, piece: bytes, *, is_last: bool) -> None:
        """Add a piece of the request's body."""
        self.is_body_complete = is_last
        if piece and not (self._is_overloaded or self.is_closed):
            if self.peer.budget.take(len(piece)):
                self._charged += len(piece)
                self._pieces.append(piece)
            else:
                self._is_overloaded = True
        if self._reader:
            settle(self._reader, None)

    def cancel(self) -> None:
        """Stop the handler, because its client has gone."""
        self.is_closed = True
        if self._task:
            self._task.cancel()

    async def read(self) -> bytes:
        """Return the next piece of the body, or no bytes at its end. It counts against the budget until `release`."""
        while not (self._pieces or self.is_body_complete or self._is_overloaded):
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if self._is_overloaded:
            raise Overloaded
        piece = b"".join(self._pieces)
        self._pieces.clear()
        self._read += len(piece)
        self._on_read(len(piece))
        return piece

    def release(self) -> None:
        """Stop counting what has been read so far against the budget. The handler of a long stream must call this."""
        self.peer.budget.give_back(self._read)
        self._charged, self._read = self._charged - self._read, 0

    async def respond(self, status: int, headers: Headers, body: bytes, trailers: Headers = ()) -> None:
        """Send a whole response."""
        self.start(status, headers, len(body))
        await self.write(body)
        self.finish(trailers)

    @abstractmethod
    def start(self, status: int, headers: Headers, length: int | None = None) -> None:
        """Send the response's status and headers. `length` is the size of its body, if that is known."""

    async def write(self, data: bytes) -> None:
        """Send a part of the response's body, and wait until the client has room for all of it."""
        if rest := self._send_some(memoryview(data)):
            unsent, cost = self.peer.unsent, min(len(rest), UNSENT_BUDGET // 2)
            if not unsent.take(cost):
                raise ConnectionAbortedError("too many responses are waiting for their clients")
            try:
                while rest:
                    await self._await_room()
                    rest = self._send_some(rest)
            finally:
                unsent.give_back(cost)

    @abstractmethod
    def finish(self, trailers: Headers = ()) -> None:
        """End the response. Only HTTP/2 carries trailers, and it may send them in place of a `start`."""

    @abstractmethod
    def _send_some(self, data: memoryview) -> memoryview:
        """Send as much as the client has room for, and return the rest."""

    @abstractmethod
    async def _await_room(self) -> None:
        """Wait until the client may have room for more of the response."""

    @abstractmethod
    def _on_read(self, size: int) -> None:
        """Let the client send more, as the handler has taken this many bytes."""

    @abstractmethod
    def _abort(self) -> None:
        """Tell the client that the response will not be completed."""

    def _on_handled(self, task: "asyncio.Task[None]") -> None:
        self.peer.budget.give_back(self._charged)
        self._charged, self._task = 0, None
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, ConnectionError):
            task.get_loop().call_exception_handler({"message": "could not answer a request", "exception": error})
        if not self.is_closed:
            self.is_closed = True
            self._abort()
