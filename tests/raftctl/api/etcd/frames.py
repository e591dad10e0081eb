"""A connection of the front end's without a socket, and HTTP/2 frames to feed it."""

import asyncio
import struct

from raftctl.api.etcd.transport.connection import Connection
from raftctl.api.etcd.transport.exchange import TOTAL_BUDGET, UNSENT_BUDGET, Budget


def frame(kind, flags, stream, payload):
    return struct.pack("!IBI", len(payload) << 8 | kind, flags, stream) + payload


async def echo(exchange):
    """Answer with the request's body."""
    body = b""
    while piece := await exchange.read():
        body += piece
    await exchange.respond(200, (("content-type", "text/plain"),), body)


class Wire(asyncio.Transport):
    """The transport of one connection to `handler`. It collects what is written, and any exception that gets away."""

    def __init__(self, handler=echo):
        super().__init__()
        self.written, self.is_closed, self.is_reading, self.faults = bytearray(), False, True, []
        self.total, self.unsent = Budget(TOTAL_BUDGET), Budget(UNSENT_BUDGET)
        self.connection = Connection(handler, self.total, self.unsent)
        self.connection.connection_made(self)
        asyncio.get_running_loop().set_exception_handler(lambda _, context: self.faults.append(context))

    async def feed(self, *pieces):
        """Deliver bytes, let the handlers run, and return what has been written since the last call."""
        for piece in pieces or [b""]:
            if piece and not self.is_closed:
                self.connection.data_received(piece)
            for _ in range(12):
                await asyncio.sleep(0)
        written, self.written = bytes(self.written), bytearray()
        return written

    async def hang_up(self):
        """Close the client's end, and check that nothing has gone wrong or is left over."""
        self.connection.connection_lost(None)
        await self.feed()
        assert (self.faults, self.total.used, self.unsent.used) == ([], 0, 0)

    def write(self, data):
        self.written += data

    def close(self):
        self.is_closed = True

    def is_closing(self):
        return self.is_closed

    def pause_reading(self):
        self.is_reading = False

    def resume_reading(self):
        self.is_reading = True
