"""Limits the file data in flight on a link, so that heartbeats and other requests do not wait long behind it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from statemachine.model.files.manifest import MAX_BLOCK

IN_FLIGHT = 3
_SMALLEST_PIECE = 16 * 2**10
_FAST, _SLOW = 0.15, 0.4
"""The seconds for a piece's round trip below which pieces double in size, and above which they halve."""


class Throttle:
    """Lets a few pieces be in flight at once, and sizes them so that each takes well under a second."""

    def __init__(self, _owner: object = None) -> None:
        """`Caller.shared` passes the caller whose link this throttles."""
        self._turns, self._size = asyncio.Semaphore(IN_FLIGHT), _SMALLEST_PIECE

    @contextlib.asynccontextmanager
    async def turn(self, wanted: int) -> AsyncIterator[int]:
        """Wait for a turn to transfer up to `wanted` bytes, and yield how many may be transferred in it."""
        async with self._turns:
            now, size = asyncio.get_running_loop().time, self._size
            started = now()
            try:
                yield min(size, wanted)
            finally:
                if now() - started > _SLOW:
                    self._size = max(_SMALLEST_PIECE, size // 2)
            if now() - started < _FAST and wanted >= size:
                self._size = min(MAX_BLOCK, 2 * size)

    async def read(self, ask: Callable[[int, int], Awaitable[bytes]], offset: int, size: int) -> bytes:
        """Return a range of a block, up to the block's end. `ask` fetches a piece, given its offset and size."""
        pieces, end = [], offset + size
        while offset < end:
            async with self.turn(end - offset) as allowed:
                pieces.append(await ask(offset, allowed))
            if len(pieces[-1]) < allowed:
                break
            offset += allowed
        return b"".join(pieces)
