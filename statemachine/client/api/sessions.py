"""What the holder of a session or lock knows by its own clock."""

import asyncio
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from statemachine.kernel import hooks
from statemachine.kernel.errors import Invalid
from statemachine.kernel.public import public
from statemachine.model.kv.locks import Grant

L = TypeVar("L")

MARGIN = 0.1
"""The share of a TTL that a holder gives up, for clocks that run at different rates and for time to stop."""
_RECHECK = 0.1
"""A sleep does not count the time that a machine is suspended, so waiters look at the clock this often."""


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
