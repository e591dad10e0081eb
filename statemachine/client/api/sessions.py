"""What the holder of a session or lock knows by its own clock."""

import asyncio
import contextlib
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import dialling_for
from statemachine.kernel import hooks
from statemachine.kernel.errors import Error, Invalid, OutcomeUnknown, Rejected, Unavailable
from statemachine.kernel.public import public
from statemachine.kernel.transaction import SECOND
from statemachine.model.kv import closing, sessions
from statemachine.model.kv.locks import Grant
from statemachine.protocol.handshake import RENEWALS
from statemachine.runtime.concurrency import off_loop, running, stop
from statemachine.runtime.threads import LoopThread

L = TypeVar("L")
T = TypeVar("T")

MARGIN = 0.1
"""The share of a TTL that a holder gives up, for clocks that run at different rates and for time to stop."""
_RECHECK = 0.1
"""A sleep does not count the time that a machine is suspended, so waiters look at the clock this often."""
_RENEWALS_PER_TTL = 4
_PICKUP_DELAY = 0.05
_HURRIED = 1.0
"""How long an error, a timeout or a cancellation waits for its session to be closed."""


def suspend_aware_clock() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic()


class Claim:
    """One session. Any thread may ask about it."""

    def __init__(self, session: str, ttl: float, clock: Callable[[], float]) -> None:
        self.session, self.ttl, self.clock = session, ttl, clock
        self.given_up = threading.Event()
        """The holder is to stop. If it has not run out, the session is renewed until the holder has."""
        self._ended = False
        self._good_until = float("-inf")
        self._relied_on = False

    @property
    def time_left(self) -> float:
        return self._good_until - self.clock()

    def extend(self, sent_at: float) -> None:
        """A renewal has committed. The cluster counts from later than it was first sent, and so gives up later."""
        if not self.is_lost():
            self._good_until = sent_at + self.ttl * (1 - MARGIN)

    def rely_on(self) -> bool:
        """If it is good now, then from now on, running out even once is final. Until then, it is only waiting."""
        self._relied_on = self._relied_on or self.time_left > 0
        return self._relied_on

    def end(self) -> None:
        self._ended = True
        self.given_up.set()

    def is_lost(self) -> bool:
        if self._relied_on and self.time_left <= 0:
            self.end()
        return self._ended


class _Lost:
    def __init__(self, claim: Claim) -> None:
        self._claim = claim

    def is_set(self) -> bool:
        """Reads the clock, so it is true before the cluster can grant the same thing to another."""
        return self._claim.is_lost() or self._claim.given_up.is_set()

    def _pause(self) -> float:
        return max(0.0, min(_RECHECK, self._claim.time_left))


class Lost(_Lost):
    def wait(self, timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self.is_set() and (left := deadline - time.monotonic()) > 0:
            self._claim.given_up.wait(min(left, self._pause()))
        return self.is_set()


class AsyncLost(_Lost):
    async def wait(self) -> None:
        while not self.is_set():
            await asyncio.sleep(self._pause())


class BaseSession(Generic[L]):
    def __init__(self, claim: Claim, lost: L) -> None:
        self.lost = lost
        self._claim = claim


class BaseHeld(BaseSession[L]):
    def __init__(self, claim: Claim, lost: L, name: str, token: int) -> None:
        super().__init__(claim, lost)
        self.name, self.token = name, token

    def __repr__(self) -> str:
        return f"<lock {self.name!r}, token {self.token}>"


@public
class Session(BaseSession[hooks.Lost]):
    """A claim to be alive, which renews itself. Keys that are put with it end when it does."""


@public
class AsyncSession(BaseSession[AsyncLost]):
    """As `Session`."""


@public
class Held(BaseHeld[hooks.Lost]):
    """A lock that was granted: its `name`, its fencing `token`, and `lost`. It is also a session."""


@public
class AsyncHeld(BaseHeld[AsyncLost]):
    """As `Held`."""


def blocking_session(session: AsyncSession) -> Session:
    return Session(session._claim, Lost(session._claim))


def blocking_held(held: AsyncHeld) -> Held:
    return Held(held._claim, Lost(held._claim), held.name, held.token)


def session_id(session: object) -> str | None:
    if session is not None and not isinstance(session, BaseSession):
        raise Invalid("`session` takes what `session()` or `lock()` gave")
    return None if session is None else session._claim.session


def grant_of(held: object) -> Grant | None:
    if held is not None and not isinstance(held, BaseHeld):
        raise Invalid("`if_held` takes what `lock()` gave")
    return None if held is None else Grant(held._claim.session, held.token)


class SessionRenewer:
    """With a `clock` of its own, as in a simulation, it starts no thread."""

    def __init__(self, caller: Caller, clock: Callable[[], float] | None = None) -> None:
        self._caller, self._clock = caller, clock or suspend_aware_clock
        self._thread = None if clock else LoopThread()
        self._open: dict[Claim, int] = {}
        """With the process that began each."""
        self._dependants: dict[asyncio.Task[Any], None] = {}
        self._young: dict[Claim, float] = {}
        """Those that nothing renews yet, each with when it was asked for."""
        self._next_pickup: int | None = None
        """The process in which one is due."""
        self._closing = False

    @contextlib.asynccontextmanager
    async def keeping(self, ttl: float, begin: Callable[[str, int], Awaitable[T]]) -> AsyncIterator[tuple[Claim, T]]:
        """A session that `begin` starts, given its ID and TTL. It is closed however the block is left."""
        self.check_ttl(ttl)
        if self._closing:
            raise Error("the client is closed")
        claim = Claim(sessions.CLIENT_PREFIX + self._caller.nonce() + self._caller.nonce(), ttl, self._clock)
        self._open[claim] = os.getpid()
        sent_at, timeout = self._clock(), _HURRIED
        try:
            try:
                result = await begin(claim.session, round(ttl * SECOND))
            except (Rejected, Unavailable):
                self._open.pop(claim, None)
                raise
            claim.extend(sent_at)
            with self._renewing(claim, sent_at):
                yield claim, result
            timeout = ttl
        finally:
            claim.end()
            if claim in self._open:  # As a task, so that it goes on if this one can't wait, or is cancelled again.
                await asyncio.wait([self._caller.spawn(partial(self._close, claim))], timeout=timeout)

    @contextlib.asynccontextmanager
    async def outliving(self, work: Coroutine[Any, Any, T]) -> AsyncIterator["asyncio.Task[T]"]:
        """Run `work` beside the block. If the client is closed first, it is stopped before any session is."""
        async with running(work) as task:
            self._dependants[task] = None
            task.add_done_callback(self._dependants.pop)
            yield task

    @staticmethod
    def check_ttl(ttl: float) -> None:
        if not isinstance(ttl, int | float) or not abs(ttl) < 1e9:
            raise Invalid("a TTL is a number of seconds, from 1 to 300")
        sessions.check_ttl(round(ttl * SECOND))

    async def close(self) -> None:
        self._closing = True
        loop = asyncio.get_running_loop()
        await stop(*(task for task in list(self._dependants) if task.get_loop() is loop))
        own = [claim for claim, process in list(self._open.items()) if process == os.getpid()]
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(2 * _HURRIED):
                    await asyncio.gather(*map(self._close, own))
        finally:
            if self._thread is not None:
                if self._thread.is_running:
                    await asyncio.wrap_future(self._thread.start(self._caller.hang_up))
                await off_loop(self._thread.close)

    @contextlib.contextmanager
    def _renewing(self, claim: Claim, sent_at: float) -> Iterator[None]:
        """Most locks are gone before their first renewal. One wake-up of the thread serves all that begin together."""
        self._young[claim] = sent_at
        if self._next_pickup != os.getpid():
            self._next_pickup = os.getpid()
            self._thread.start(self._pick_up) if self._thread else self._caller.spawn(self._pick_up)
        try:
            yield
        finally:
            self._young.pop(claim, None)

    async def _pick_up(self) -> None:
        try:
            await asyncio.sleep(_PICKUP_DELAY)
        finally:
            self._next_pickup = None
        for claim in list(self._young):
            if (sent_at := self._young.pop(claim, None)) is not None and self._open.get(claim) == os.getpid():
                with dialling_for(RENEWALS):
                    self._caller.spawn(partial(self._renew, claim, sent_at))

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

    async def _close(self, claim: Claim) -> None:
        """This follows the beginning down the same link. If the cluster is away, the TTL does the rest."""
        claim.end()
        with contextlib.suppress(Error):
            await self._caller.call(closing.close, claim.session)
        self._open.pop(claim, None)
