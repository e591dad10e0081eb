"""Sessions, locks and elections."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from statemachine.client.api.sessions import (
    AsyncHeld,
    AsyncLost,
    AsyncSession,
    Claim,
    Held,
    SessionRenewer,
    blocking_held,
)
from statemachine.client.rpc.client import Caller
from statemachine.kernel.errors import Conflict, Error, Invalid, LockLost, OutcomeUnknown, Timeout, Unavailable
from statemachine.model.kv import locks, sessions
from statemachine.protocol.requests.store import AwaitGrant
from statemachine.runtime import hook_runner
from statemachine.runtime.concurrency import owning, running

_Async = Awaitable[object] | AsyncIterator[None]
_Blocking = Iterator[None] | None
ElectedHook = Callable[[AsyncHeld], _Async] | Callable[[Held], _Blocking] | Callable[[], _Async | _Blocking]

_PAUSE = 0.05
_EXPLANATION_TIMEOUT = 1.0


@contextlib.asynccontextmanager
async def session(caller: Caller, keeper: SessionRenewer, ttl: float) -> AsyncIterator[AsyncSession]:
    async with keeper.keeping(ttl, lambda session, span: caller.call(sessions.begin, session, span)) as (claim, _):
        await _await_fresh(claim)
        yield AsyncSession(claim, AsyncLost(claim))


@contextlib.asynccontextmanager
async def lock(
    caller: Caller, keeper: SessionRenewer, name: str, ttl: float, timeout: float | None
) -> AsyncIterator[AsyncHeld]:
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise Invalid("a lock's timeout is a number of seconds, 0 to try once, or None to wait for ever")
    deadline = asyncio.get_running_loop().time() + timeout if timeout else None

    async def stand_in_line(session: str, ttl: int) -> int | None:
        try:
            return await caller.call(locks.acquire, name, session, ttl, timeout != 0)
        except Conflict as refusal:
            raise Timeout(f"the lock {name!r} is not free: {refusal}") from None

    while True:
        async with contextlib.AsyncExitStack() as place:
            time_limit, is_in_line = asyncio.timeout_at(deadline), False
            try:
                async with time_limit:
                    claim, token = await place.enter_async_context(keeper.keeping(ttl, stand_in_line))
                    is_in_line = True
                    token = token or await caller.request_patiently(AwaitGrant(claim.session))
                    await _await_fresh(claim)
            except TimeoutError:
                if not time_limit.expired():
                    raise
                why = "was not granted" if is_in_line else "could not be asked for, as no leader answered"
                hold = f": {locks.ON_HOLD_MESSAGE}" if is_in_line and await _is_held_back(caller) else ""
                raise Timeout(f"the lock {name!r} {why} within {timeout:g}s{hold}") from None
            if token is None or claim.is_lost():
                continue  # The session lapsed while it waited, so it starts again at the back.
            yield AsyncHeld(claim, AsyncLost(claim), name, token)
            check_kept(claim, name)
            return


async def _is_held_back(caller: Caller) -> bool:
    with contextlib.suppress(Error):
        return await caller.options(timeout=_EXPLANATION_TIMEOUT).read_stale(locks.is_on_hold)
    return False


def check_kept(claim: Claim, name: str) -> None:
    if claim.is_lost():
        raise LockLost(f"the lock {name!r} was lost before it was released, so another may have held it")


@contextlib.asynccontextmanager
async def elect(
    caller: Caller, keeper: SessionRenewer, name: str, hook: ElectedHook, ttl: float
) -> AsyncIterator[None]:
    hook_runner.check(hook)
    keeper.check_ttl(ttl)
    locks.check_name(name)
    async with keeper.outliving(_campaign(caller, keeper, name, hook, ttl)) as campaign:
        yield
        if campaign.done() and not campaign.cancelled():  # What no retry mends, such as a revoked user.
            campaign.result()


async def _campaign(caller: Caller, keeper: SessionRenewer, name: str, hook: ElectedHook, ttl: float) -> None:
    from statemachine.runtime.logs import logger

    restart_delays = hook_runner.restart_delays()
    while True:
        pause = _PAUSE
        with contextlib.suppress(LockLost, Unavailable, OutcomeUnknown):
            async with lock(caller, keeper, name, ttl, None) as held:
                logger.info("elected", name=name, token=held.token)
                if crash := await _serve(hook, held):
                    logger.opt(exception=crash).error("an elected hook crashed", hook=hook_runner.name_of(hook))
                    pause = next(restart_delays)
        await asyncio.sleep(pause)


async def _serve(hook: ElectedHook, held: AsyncHeld) -> BaseException | None:
    """Run the hook until the lock is lost, or it crashes. The lock is kept, and renewed, through its teardown."""
    given_up = held._claim.given_up

    async def run_and_stay() -> None:
        await hook_runner.run_hook(hook, held if hook_runner.is_async(hook) else blocking_held(held), given_up)
        await held.lost.wait()  # Not for ever: the hook may have caught its cancellation, and returned.

    async with owning(run_and_stay()) as serving, running(held.lost.wait()) as losing:
        try:
            await asyncio.wait([serving, losing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            given_up.set()
    return None if serving.cancelled() else serving.exception()


async def _await_fresh(claim: Claim) -> None:
    """After an outage, what the cluster still keeps may have run out by this clock. The next renewal mends that."""
    while not claim.rely_on() and not claim.is_lost():
        await asyncio.sleep(_PAUSE)
