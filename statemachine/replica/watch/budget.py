"""Bounds the bytes of events that a whole manager has waiting to be sent.

A page counts against the budget until its link has taken it. While the budget is spent, only small
pages are built, at most one for each link that is not being read. Larger ones wait their turn, and hold no memory
meanwhile. A client that has stopped reading is disconnected if others wait for its share, and resumes when it returns.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from statemachine.runtime.concurrency import Signal
from transports.link import Link

LIMIT = 32 * 2**20
SMALL_PAGE = 16 * 2**10
"""The size up to which a page does not count against the budget."""
STALL_TIMEOUT = 5.0


class SendBudget:
    """The large pages that have been built, and that their links have not taken yet."""

    def __init__(self) -> None:
        self.used = 0
        self._unsent: dict[asyncio.Task[None], tuple[Link, float]] = {}
        """The link of each such page, and the time at which it counts as stalled."""
        self._queue, self._released = asyncio.Lock(), Signal()

    @property
    def has_room(self) -> bool:
        return self.used < LIMIT and not self._queue.locked()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait behind earlier callers until there is room. The block may then build one page."""
        async with self._queue:
            while not await self._released.until(lambda: self.used < LIMIT, STALL_TIMEOUT / 10):
                now = asyncio.get_running_loop().time()
                for link, deadline in list(self._unsent.values()):
                    if deadline <= now:
                        link.close("the client has stopped reading its watches")
            yield

    def charge(self, link: Link, size: int) -> None:
        """Count the pages of one request, the last of which the calling task is about to return as its reply."""
        if size > SMALL_PAGE:
            self.used += size
            task = asyncio.create_task(self._release_when_sent(link, size))  # It ends with the link at the latest.
            self._unsent[task] = link, task.get_loop().time() + STALL_TIMEOUT
            task.add_done_callback(self._unsent.pop)

    async def _release_when_sent(self, link: Link, size: int) -> None:
        await asyncio.sleep(0)  # On a loop with eager tasks, the answer has not been handed to the link yet.
        await link.drain()
        self.used -= size
        self._released.fire()
