"""Requests, replies and one-way notices over a link, in both directions at once."""

import asyncio
import enum
import itertools
from collections.abc import Awaitable, Callable

import msgspec

from transports.link import Link, LinkClosed

MAX_OPEN_REQUESTS = 4096
"""Requests that one end may have unanswered. More wait their turn at the sender."""


class Kind(enum.IntEnum):
    NOTICE = 0
    REQUEST = 1
    REPLY = 2
    CANCEL = 3


MALFORMED = msgspec.DecodeError, UnicodeDecodeError, RecursionError
"""What decoding raises for bytes that do not fit."""

_encode = msgspec.msgpack.Encoder().encode
decode_frame = msgspec.msgpack.Decoder(tuple[Kind, int, msgspec.Raw]).decode


class Channel:
    """Bodies go out as anything that msgspec encodes, and come in undecoded. Nothing is read until `run`."""

    def __init__(self, link: Link, max_open: int = MAX_OPEN_REQUESTS) -> None:
        self.link = link
        self._max_open = max_open
        self._numbers = itertools.count()
        self._room = asyncio.Semaphore(MAX_OPEN_REQUESTS)
        self._asked: dict[int, asyncio.Future[msgspec.Raw]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}

    def notify(self, body: object) -> None:
        self.link.send(_encode((Kind.NOTICE, 0, body)))

    async def request(self, body: object) -> msgspec.Raw:
        """The other end's reply. Cancelling this cancels the work there."""
        async with self._room:
            await self.link.drain()
            if self.link.closed.done():
                raise LinkClosed(self.link.closed.result())
            number = next(self._numbers)
            self.link.send(_encode((Kind.REQUEST, number, body)))
            reply: asyncio.Future[msgspec.Raw] = asyncio.get_running_loop().create_future()
            self._asked[number] = reply
            try:
                return await reply
            finally:
                if self._asked.pop(number, None):
                    self.link.send(_encode((Kind.CANCEL, number, None)))

    def abandon_requests(self, reason: str) -> None:
        """Stop waiting for every reply that is due."""
        for reply in self._asked.values():
            if not reply.done():
                reply.set_exception(LinkClosed(reason))

    async def run(
        self,
        answer: Callable[[msgspec.Raw], Awaitable[object]],
        notice: Callable[[msgspec.Raw], None] | None = None,
    ) -> str:
        """Serve the other end until the link closes, and return why it did."""

        async def reply_to(number: int, body: msgspec.Raw) -> None:
            result = await answer(body)
            await self.link.drain()
            self._answering.pop(number, None)
            self.link.send(_encode((Kind.REPLY, number, result)))

        def read(frame: bytes) -> None:
            try:
                kind, number, body = decode_frame(frame)
                if kind is Kind.NOTICE:
                    if notice is not None:
                        notice(body)
                elif kind is Kind.REPLY:
                    if (reply := self._asked.pop(number, None)) and not reply.done():
                        reply.set_result(body)
                elif kind is Kind.CANCEL:
                    if task := self._answering.pop(number, None):
                        task.cancel()
                elif number in self._answering or len(self._answering) >= self._max_open:
                    self.link.close("too many open requests")
                else:
                    task = asyncio.create_task(reply_to(number, body))
                    if not task.done():  # On a loop with eager tasks, it may have answered already.
                        self._answering[number] = task
                    tasks[task] = None
                    task.add_done_callback(finished)
            except MALFORMED as error:
                self.link.close(f"a malformed frame: {error}")

        def finished(task: asyncio.Task[None]) -> None:
            if task.cancelled() or task.exception() is None:
                del tasks[task]
            else:
                self.link.close(f"a request could not be answered: {task.exception()!r}")

        tasks: dict[asyncio.Task[None], None] = {}
        try:
            self.link.attach(read)
            return await self.link.wait_closed()
        finally:
            self.link.close()
            self.abandon_requests(self.link.closed.result())
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
