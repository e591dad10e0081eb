"""A client's link to its gateway: dialled on first use, and again whenever it is lost."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from statemachine.concurrency import stop
from statemachine.kernel.errors import Error, OutcomeUnknown, Unavailable
from statemachine.protocol import greeting, requests
from statemachine.protocol.requests import Request, T
from transports.channel import Channel
from transports.link import Link

Dial = Callable[[], Awaitable[Link]]
Handler = Callable[[requests.AnyRequest], Awaitable[object]]


def pauses() -> Iterator[float]:
    """How long to wait before each retry."""
    yield from (0.005, 0.01, 0.02, 0.05, 0.1)
    while True:
        yield 0.2


class Connection:
    def __init__(self, dial: Dial, *, runner: str | None = None, handler: Handler = requests.refuse) -> None:
        self._dial, self._hello, self._handler = dial, greeting.Hello(runner=runner), handler
        self._channel: Channel | None = None
        self._dialling = asyncio.Lock()
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._closed = False

    async def close(self) -> None:
        self._closed = True
        if self._channel is not None:
            self._channel.link.close()
        await stop(*self._tasks)

    def spawn(self, work: Callable[[], Awaitable[object]]) -> None:
        """Run `work` in the background, until this connection is closed at the latest."""
        self._check_open()
        task = asyncio.ensure_future(work())
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)

    async def channel(self) -> Channel:
        if self._channel is not None and not self._channel.link.closed.done():
            return self._channel
        async with self._dialling:
            self._check_open()
            if self._channel is None or self._channel.link.closed.done():
                try:
                    link = await self._dial()
                    await greeting.greet(link, self._hello)
                except OSError as error:
                    raise Unavailable(str(error) or "the node does not answer") from None
                self._channel = Channel(link)
                if self._closed:
                    link.close()
                self.spawn(partial(self._channel.run, partial(requests.answer, self._handler)))
            return self._channel

    async def request(self, request: Request[T], timeout: float | None) -> T:
        """Send a request that is safe to repeat, until it is answered."""
        return (await self.request_on(request, timeout))[1]

    async def request_on(self, request: Request[T], timeout: float | None) -> tuple[Channel, T]:
        """As `request`, and also tell on which channel the answer came."""
        cause = "the node does not answer"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                for pause in pauses():
                    try:
                        channel = await self.channel()
                        return channel, await requests.ask(channel, request)
                    except (Unavailable, OutcomeUnknown) as error:
                        cause = str(error)
                    await asyncio.sleep(pause)
        raise Unavailable(f"gave up after {timeout:g}s: {cause}")

    def _check_open(self) -> None:
        if self._closed:
            raise Error("the client is closed")
