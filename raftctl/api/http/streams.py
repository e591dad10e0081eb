"""Responses that are sent piece by piece: server-sent events, and downloads."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Annotated, Any, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec
from litestar import Request, Response
from litestar.params import HeaderParameter, QueryParameter
from litestar.response import Stream

import statemachine as sm
from raftctl.api.http import errors
from statemachine.runtime.concurrency import stop

T = TypeVar("T")

EVENT_STREAM, BYTES = "text/event-stream", "application/octet-stream"
_KEEP_ALIVE_INTERVAL = 15.0
_FIRST_EVENT_TIMEOUT = 0.25


Follow = Annotated[bool, QueryParameter(description="Send server-sent events, as `Accept: text/event-stream` does.")]
LastEventId = Annotated[
    str | None, HeaderParameter(name="Last-Event-ID", description="The ID of the event after which to resume a stream.")
]


def wants_events(request: Request[Any, Any, Any], follow: bool) -> bool:
    return follow or request.headers.get("accept", "").startswith(EVENT_STREAM)


class Message(NamedTuple):
    """A server-sent event. Data that is not a string is sent as JSON. Without data, it only sets the ID."""

    data: object = None
    event: str | None = None
    id: str | None = None

    def encode(self) -> bytes:
        data = self.data.encode(errors="replace") if isinstance(self.data, str) else msgspec.json.encode(self.data)
        lines = [f"{name}: {value}".encode() for name, value in (("event", self.event), ("id", self.id)) if value]
        if self.data is not None:
            lines += [b"data: " + line for line in (data + b"\n").splitlines()]
        return b"\n".join(lines) + b"\n\n"


END = Message({}, "end")
"""The last event of a stream that is complete. Without it, a browser would connect again."""


def download_headers(name: str) -> dict[str, str]:
    """Return the headers that keep a browser from showing a response, or running anything in it."""
    return {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name[-200:], safe='', errors='replace')}",
        "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    }


async def event_stream(messages: AsyncGenerator[Message, None]) -> Response[Any]:
    """Return a response that sends these messages, and a comment whenever there has been none for a while.

    An error that comes at once is raised, and so gets its own status. A later one is sent as the event `error`.
    """

    async def chunks() -> AsyncGenerator[bytes, None]:
        coming = asyncio.ensure_future(anext(messages, None))
        try:
            if (await asyncio.wait([coming], timeout=_FIRST_EVENT_TIMEOUT))[0]:
                coming.result()
            yield b"retry: 1000\n\n"
            while True:
                if not (await asyncio.wait([coming], timeout=_KEEP_ALIVE_INTERVAL))[0]:
                    yield b":\n\n"
                    continue
                try:
                    message = coming.result()
                except sm.Error as error:
                    yield Message(errors.describe(error), "error").encode()
                    return
                if message is None:
                    return
                yield message.encode()
                coming = asyncio.ensure_future(anext(messages, None))
        finally:
            if not coming.done():
                await stop(coming)
            elif not coming.cancelled():
                coming.exception()
            await messages.aclose()

    return Stream(await _started(chunks()), media_type=EVENT_STREAM, headers={"X-Accel-Buffering": "no"})


async def states(source: AsyncGenerator[Any, None]) -> Response[Any]:
    """Return a stream of the successive states of something. Each event is a whole state, so it needs no ID."""

    async def messages() -> AsyncGenerator[Message, None]:
        async with contextlib.aclosing(source):
            async for state in source:
                yield Message(state)
        yield END

    return await event_stream(messages())


async def download(chunks: AsyncGenerator[bytes, None], name: str, media_type: str = BYTES) -> Response[Any]:
    """Return a response that is saved as a file. An error after its first chunk cuts the connection, so it is seen."""
    return Stream(await _started(chunks), media_type=media_type, headers=download_headers(name))


async def _started(source: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    """Wait for a generator's first item, so that an early error is raised here, and return one that yields them all."""
    first = await anext(source, None)

    async def items() -> AsyncGenerator[T, None]:
        async with contextlib.aclosing(source):
            if first is not None:
                yield first
            async for item in source:
                yield item

    return items()
