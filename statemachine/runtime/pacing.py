"""Shares the event loop between long reads of the state and everything else, such as heartbeats and writes."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from statemachine.runtime.concurrency import exact_clock

SLICE = 0.003
"""The seconds, in each turn of the event loop, that all the computations of one `Pacer` may take together."""


class Pacer:
    """Limits how long a group of long computations holds the event loop. Each calls `pause` between its steps."""

    def __init__(self) -> None:
        self._loop, self._now = asyncio.get_running_loop(), exact_clock()
        self._slice_ends: float | None = None
        self._waiting = asyncio.Lock()

    async def pause(self) -> None:
        """Return at once while this turn's time slice lasts. After that, callers resume in order, in later turns."""
        if self._slice_ends is not None and self._now() > self._slice_ends:
            async with self._waiting:
                while self._slice_ends is not None and self._now() > self._slice_ends:
                    await asyncio.sleep(0)
        if self._slice_ends is None:
            self._slice_ends = self._now() + SLICE
            self._loop.call_soon(self._end_slice)

    def _end_slice(self) -> None:
        self._slice_ends = None


class PacedCalls:
    """Calls short functions soon and in order, for at most one time slice in each turn of the event loop."""

    def __init__(self) -> None:
        self._loop, self._now = asyncio.get_running_loop(), exact_clock()
        self._due: OrderedDict[Callable[[], None], None] = OrderedDict()
        self._is_scheduled = False

    def add(self, function: Callable[[], None]) -> None:
        """Have a function called once, however often it is added before that."""
        self._due[function] = None
        if not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._run)

    def _run(self) -> None:
        slice_ends = self._now() + SLICE
        try:
            while self._due and self._now() <= slice_ends:
                self._due.popitem(last=False)[0]()
        finally:
            self._is_scheduled = bool(self._due)
            if self._due:
                self._loop.call_soon(self._run)
