"""Requests, replies and one-way notifications over a link, in both directions at once.

Each frame is a MessagePack array of a kind, a request number and a body. A reply or a cancellation carries the number
of its request, so many requests can be open at once and be answered in any order. Each incoming request is handled in
an asyncio task of its own. When the link closes, those tasks are cancelled and every outgoing request fails with
`LinkClosed`.

A handler may send parts of its answer ahead of the reply. A part costs the receiver one call, and no task or future.
Release 0.1 cannot read parts, so only the requests that it never makes may be answered with them.
"""

import asyncio
import enum
import itertools
import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar

import msgspec

from transports.link import Link, LinkClosed

MAX_OPEN_REQUESTS = 4096
"""How many unanswered requests one end may have. Further requests wait at the sender."""


class Kind(enum.IntEnum):
    """What a frame on a channel is. The numbers are part of the wire format."""

    NOTICE = 0
    REQUEST = 1
    REPLY = 2
    CANCEL = 3
    PART = 4


MALFORMED = msgspec.DecodeError, UnicodeDecodeError, RecursionError
"""The exceptions that msgspec can raise when it decodes malformed bytes."""

_encode = msgspec.msgpack.Encoder().encode
decode_frame = msgspec.msgpack.Decoder(tuple[Kind, int, msgspec.Raw]).decode
_being_answered: ContextVar[tuple[Link, int]] = ContextVar("being_answered")


def part_sender() -> Callable[[object], None]:
    """Return a function that sends a part of the answer to the request that the calling task is handling."""
    link, number = _being_answered.get()
    return lambda body: link.send(_encode((Kind.PART, number, body)))


class Channel:
    """A two-way RPC channel over one link.

    An outgoing body is any object that msgspec can encode. An incoming body is handed over undecoded. Nothing is read
    from the link, not even replies, until `run` is called.
    """

    def __init__(self, link: Link, max_open: int = MAX_OPEN_REQUESTS) -> None:
        self.link = link
        self.last_part_at = -math.inf
        """The event loop's time at which a part of an answer last arrived."""
        self._max_open = max_open
        self._numbers = itertools.count()
        self._request_slots = asyncio.Semaphore(MAX_OPEN_REQUESTS)
        self._awaited_replies: dict[int, asyncio.Future[msgspec.Raw]] = {}
        self._part_readers: dict[int, Callable[[msgspec.Raw], None]] = {}
        self._handler_tasks: dict[int, asyncio.Task[None]] = {}

    def notify(self, body: object) -> None:
        """Send a one-way message, which gets no reply."""
        self.link.send(_encode((Kind.NOTICE, 0, body)))

    async def request(self, body: object, on_part: Callable[[msgspec.Raw], None] | None = None) -> msgspec.Raw:
        """Send a request and return the undecoded reply. Cancelling this call cancels the handler at the other end.

        `on_part` is called with each part that arrives before the reply, in order.
        """
        async with self._request_slots:
            await self.link.drain()
            if self.link.closed.done():
                raise LinkClosed(self.link.closed.result())
            number = next(self._numbers)
            self.link.send(_encode((Kind.REQUEST, number, body)))
            reply: asyncio.Future[msgspec.Raw] = asyncio.get_running_loop().create_future()
            self._awaited_replies[number] = reply
            if on_part:
                self._part_readers[number] = on_part
            try:
                return await reply
            finally:
                self._part_readers.pop(number, None)
                if self._awaited_replies.pop(number, None):
                    self.link.send(_encode((Kind.CANCEL, number, None)))

    def abandon_requests(self, reason: str) -> None:
        """Fail every request that is waiting for a reply with `LinkClosed(reason)`. The link stays open."""
        for reply in self._awaited_replies.values():
            if not reply.done():
                reply.set_exception(LinkClosed(reason))

    async def run(
        self,
        on_request: Callable[[msgspec.Raw], Awaitable[object]],
        on_notification: Callable[[msgspec.Raw], None] | None = None,
    ) -> str:
        """Read frames and call the handlers until the link closes, and return the reason why it closed."""

        async def reply_to(number: int, body: msgspec.Raw) -> None:
            _being_answered.set((self.link, number))
            result = await on_request(body)
            await self.link.drain()
            self._handler_tasks.pop(number, None)
            self.link.send(_encode((Kind.REPLY, number, result)))

        def on_frame(frame: bytes) -> None:
            try:
                kind, number, body = decode_frame(frame)
                if kind is Kind.NOTICE:
                    if on_notification is not None:
                        on_notification(body)
                elif kind is Kind.REPLY:
                    if (reply := self._awaited_replies.pop(number, None)) and not reply.done():
                        reply.set_result(body)
                elif kind is Kind.PART:
                    if number in self._awaited_replies and (on_part := self._part_readers.get(number)):
                        self.last_part_at = now()
                        on_part(body)
                elif kind is Kind.CANCEL:
                    if task := self._handler_tasks.pop(number, None):
                        task.cancel()
                elif number in self._handler_tasks or len(self._handler_tasks) >= self._max_open:
                    self.link.close("too many open requests")
                else:
                    task = asyncio.create_task(reply_to(number, body))
                    if not task.done():  # On a loop with eager tasks, it may have answered already.
                        self._handler_tasks[number] = task
                    tasks[task] = None
                    task.add_done_callback(on_handler_done)
            except MALFORMED as error:
                self.link.close(f"a malformed frame: {error}")

        def on_handler_done(task: asyncio.Task[None]) -> None:
            if task.cancelled() or task.exception() is None:
                del tasks[task]
            else:
                self.link.close(f"a request could not be answered: {task.exception()!r}")

        tasks: dict[asyncio.Task[None], None] = {}
        now = asyncio.get_running_loop().time
        try:
            self.link.attach(on_frame)
            return await self.link.wait_closed()
        finally:
            self.link.close()
            self.abandon_requests(self.link.closed.result())
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
