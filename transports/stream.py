"""A link over a socket."""

import asyncio
from typing import cast

from transports import frames
from transports.link import Link

FRAME_TIMEOUT = 30.0
"""Seconds in which a frame that has begun must end."""
_MAX_BACKLOG = 8 * frames.MAX_FRAME


class StreamLink(Link, asyncio.Protocol):
    def __init__(self, *, compress: bool) -> None:
        super().__init__()
        self.unpacker = frames.Unpacker()
        self._compress = compress
        self._transport: asyncio.Transport | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._timeout: asyncio.TimerHandle | None = None

    def send(self, frame: bytes) -> None:
        if self._transport is None or self._transport.is_closing():
            return
        if not self._writable.is_set() and self._transport.get_write_buffer_size() > _MAX_BACKLOG:
            self.close("the other end has stopped reading")
        else:
            self._transport.write(frames.pack(frame, compress=self._compress))

    async def drain(self) -> None:
        while not self._writable.is_set() and not self.closed.done():
            await self._writable.wait()

    def _hang_up(self) -> None:
        self._stop_timeout()
        self._writable.set()
        if self._transport is not None:
            # A graceful close would wait on a peer that may never read. What the kernel has taken still goes out.
            self._transport.abort()
        # A closed link may wait long for the garbage collector. Its buffers need not.
        self._transport, self.unpacker = None, frames.Unpacker()

    def _stop_timeout(self) -> None:
        if self._timeout is not None:
            self._timeout.cancel()
            self._timeout = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.descriptor = transport.get_extra_info("socket").fileno()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(str(exc or "") or "closed by the other end")

    def data_received(self, data: bytes) -> None:
        try:
            for frame in self.unpacker.feed(data):
                self._stop_timeout()
                self.deliver(frame)
                if self.closed.done():
                    return
        except frames.FrameError as error:
            self.close(str(error))
        if self.unpacker.mid_frame and self._timeout is None and not self.closed.done():
            self._timeout = asyncio.get_running_loop().call_later(FRAME_TIMEOUT, self.close, "a frame came too slowly")

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
