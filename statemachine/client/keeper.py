"""Begins, renews and closes a client's sessions. Renewals run on their own thread, which the caller cannot block."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import TypeVar

from statemachine.client.caller import Caller
from statemachine.client.claims import Claim, suspend_aware_clock
from statemachine.concurrency import off_loop, stop
from statemachine.kernel.errors import Error, Invalid, OutcomeUnknown, Rejected, Unavailable
from statemachine.kernel.transaction import SECOND
from statemachine.model import lapses, sessions
from statemachine.threads import LoopThread

T = TypeVar("T")

_RENEWALS_PER_TTL = 4


class Keeper:
    """With a `clock` of its own, as in a simulation, it starts no thread."""

    def __init__(self, caller: Caller, clock: Callable[[], float] | None = None) -> None:
        self._caller, self._clock = caller, clock or suspend_aware_clock
        self._thread = None if clock else LoopThread()
        self._open: dict[Claim, tuple[int, Callable[[], Awaitable[None]]]] = {}

    @contextlib.asynccontextmanager
    async def keeping(self, ttl: float, begin: Callable[[str, int], Awaitable[T]]) -> AsyncIterator[tuple[Claim, T]]:
        """A session that `begin` starts, given its ID and TTL. It is closed however the block is left."""
        self.check_ttl(ttl)
        claim = Claim(sessions.CLIENT_PREFIX + self._caller.nonce() + self._caller.nonce(), ttl, self._clock)
        sent_at = self._clock()
        beginning = self._caller.spawn(partial(begin, claim.session, round(ttl * SECOND)))
        self._open[claim] = os.getpid(), partial(self._close, claim, beginning)
        try:
            result = await asyncio.shield(beginning)
            claim.extend(sent_at)
            async with self._renewing(claim, sent_at):
                yield claim, result
        finally:
            claim.end()
            if claim in self._open:  # As a task, so that the release goes on if this one is cancelled again.
                await asyncio.shield(self._caller.spawn(self._open[claim][1]))

    @staticmethod
    def check_ttl(ttl: float) -> None:
        if not isinstance(ttl, int | float) or not abs(ttl) < 1e9:
            raise Invalid("a TTL is a number of seconds, from 1 to 300")
        sessions.check_ttl(round(ttl * SECOND))

    async def close(self) -> None:
        await asyncio.gather(*(close() for process, close in list(self._open.values()) if process == os.getpid()))
        if self._thread is not None:
            if self._thread.is_running:
                await asyncio.wrap_future(self._thread.start(self._caller.hang_up))
            await off_loop(self._thread.close)

    @contextlib.asynccontextmanager
    async def _renewing(self, claim: Claim, sent_at: float) -> AsyncIterator[None]:
        renew = partial(self._renew, claim, sent_at)
        renewal = self._thread.start(renew) if self._thread else self._caller.spawn(renew)
        try:
            yield
        finally:
            renewal.cancel()

    async def _renew(self, claim: Claim, sent_at: float) -> None:
        while True:
            await asyncio.sleep(max(0.01, sent_at + claim.ttl / _RENEWALS_PER_TTL - self._clock()))
            if claim.is_lost():
                return
            sent_at = self._clock()
            try:
                await self._caller.call(sessions.renew, claim.session)
                claim.extend(sent_at)
            except (Unavailable, OutcomeUnknown):
                pass
            except Error:
                claim.end()

    async def _close(self, claim: Claim, beginning: "asyncio.Task[object]") -> None:
        """Wait for the beginning, or it could commit afterwards. If the cluster is away, the TTL does the rest."""
        claim.end()
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(min(claim.ttl, self._caller.timeout)):
                await asyncio.wait([beginning])
                if beginning.cancelled() or not isinstance(beginning.exception(), Rejected | Unavailable):
                    await self._caller.call(lapses.close, claim.session)
        self._open.pop(claim, None)
        await stop(beginning)
