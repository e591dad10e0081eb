"""The context managers behind `cluster.session`, `lock`, `semaphore` and `elect`.

Each attempt at a lock has a session of its own, and closing that session releases the lock or leaves its queue.
`sessions.py` renews the session, and decides when the holder must consider it lost.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from statemachine.client.api.base import check_writable
from statemachine.client.api.sessions import (
    AsyncHeld,
    AsyncLost,
    AsyncSession,
    Held,
    SessionRenewer,
    SessionState,
    blocking_held,
)
from statemachine.client.rpc.client import Caller
from statemachine.kernel.errors import Conflict, Denied, Error, Invalid, LockLost, OutcomeUnknown, Timeout, Unavailable
from statemachine.model.kv import locks, sessions
from statemachine.protocol.requests.store import AwaitGrant, Barrier, Read
from statemachine.runtime import hook_runner
from statemachine.runtime.concurrency import owning, running

_Async = Awaitable[object] | AsyncIterator[None]
_Blocking = Iterator[None] | None
ElectedHook = Callable[[AsyncHeld], _Async] | Callable[[Held], _Blocking] | Callable[[], _Async | _Blocking]

_OUTDATED = "managers_outdated", "upgrade_required"
_PAUSE = 0.05
_EXPLANATION_TIMEOUT = 1.0


@contextlib.asynccontextmanager
async def session(caller: Caller, renewer: SessionRenewer, ttl: float) -> AsyncIterator[AsyncSession]:
    """Open a session, renew it while the `with` block runs, and close it afterwards."""

    async def begin(session: str, span: int) -> None:
        await caller.call(sessions.begin, session, span)

    async with renewer.open_session(ttl, begin, holds_lock=False) as (state, _):
        await _await_valid(state)
        yield AsyncSession(state, AsyncLost(state))


@contextlib.asynccontextmanager
async def lock(
    caller: Caller,
    renewer: SessionRenewer,
    name: str,
    ttl: float,
    timeout: float | None,
    limit: int | None = None,
    value: str | None = None,
) -> AsyncIterator[AsyncHeld]:
    """Queue for the lock `name`, hold it for the block, and raise `LockLost` at the end if it was lost meanwhile.

    `limit` is a semaphore's limit, `locks.SHARED`, or None for an exclusive lock.
    """

    async def enqueue(session: str, ttl: int, wait: bool) -> int | None:
        is_plain = limit is None and value is None
        if not is_plain:
            await require_upgrade(caller, renewer)
        if await _is_upgraded(caller, renewer):
            try:
                return await caller.call(locks.contend, name, session, ttl, wait, limit, value, *renewer.process())
            except Conflict as refusal:
                if not is_plain or refusal.code not in _OUTDATED:
                    raise
                renewer.is_cluster_upgraded = False  # It has been restored from a backup of release 0.1.
        try:
            return await caller.call(locks.acquire, name, session, ttl, wait)
        except Conflict as refusal:
            raise Conflict(str(refusal), code="lock_not_free") from None

    subject = f"the {'semaphore' if limit else 'lock'} {name!r}"
    async with granted(caller, renewer, subject, ttl, deadline_after(timeout), timeout, enqueue) as (state, token):
        yield AsyncHeld(state, AsyncLost(state), name, token)
        check_not_lost(state, name)


@contextlib.asynccontextmanager
async def semaphore(
    caller: Caller, renewer: SessionRenewer, name: str, limit: int, ttl: float, timeout: float | None
) -> AsyncIterator[AsyncHeld]:
    """Queue for one of a semaphore's `limit` places, and hold it for the block."""
    if type(limit) is not int or not 1 <= limit <= locks.MAX_HOLDERS:
        raise Invalid(f"a semaphore's limit must be a whole number from 1 to {locks.MAX_HOLDERS}")
    async with lock(caller, renewer, name, ttl, timeout, limit) as held:
        yield held


def deadline_after(timeout: float | None) -> float | None:
    """Check a user's `timeout`, and return the event loop's time at which it ends. A single try has no deadline."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise Invalid("a timeout is a number of seconds, 0 to try once, or None to wait for ever")
    return asyncio.get_running_loop().time() + timeout if timeout else None


@contextlib.asynccontextmanager
async def granted(
    caller: Caller,
    renewer: SessionRenewer,
    subject: str,
    ttl: float,
    deadline: float | None,
    timeout: float | None,
    enqueue: Callable[[str, int, bool], Awaitable[int | None]],
    *,
    awaits_item: bool = False,
) -> AsyncIterator[tuple[SessionState, int]]:
    """Begin a session with `enqueue`, wait until it is given a token, and renew it for the block.

    `enqueue` takes the session's ID, its TTL, and whether to wait. `subject` names what is waited for, in errors.
    """

    async def begin(session: str, span: int) -> int | None:
        try:
            return await enqueue(session, span, timeout != 0)
        except Conflict as refusal:
            if refusal.code != "lock_not_free":
                raise
            raise Timeout(f"{subject} is not free: {refusal}", code="lock_not_free") from None

    while True:
        async with contextlib.AsyncExitStack() as stack:
            time_limit, is_queued = asyncio.timeout_at(deadline), False
            try:
                async with time_limit:
                    opening = renewer.open_session(ttl, begin, awaits_item=awaits_item)
                    state, token = await stack.enter_async_context(opening)
                    is_queued = True
                    token = token or await caller.request_without_timeout(AwaitGrant(state.session))
                    await _await_valid(state)
            except TimeoutError:
                if not time_limit.expired():
                    raise
                why = "was not granted" if is_queued else "could not be asked for, as no leader answered"
                code = "lock_not_granted" if is_queued else "no_leader"
                hold = f": {locks.ON_HOLD_MESSAGE}" if is_queued and await _is_on_hold(caller) else ""
                raise Timeout(f"{subject} {why} within {timeout:g}s{hold}", code=code) from None
            if token is None or state.is_lost():
                continue  # The session expired in the queue, so join the queue again.
            yield state, token
            return


async def require_upgrade(caller: Caller, renewer: SessionRenewer) -> None:
    """Raise `Conflict` if the cluster has a manager of release 0.1, whose own refusal would not say why."""
    if not await _is_upgraded(caller, renewer):
        await caller.request(Barrier())  # The gateway may be behind. This also raises if the user has been removed.
        if not await _is_upgraded(caller, renewer):
            raise Conflict(locks.OUTDATED_MESSAGE, code="managers_outdated")


async def _is_upgraded(caller: Caller, renewer: SessionRenewer) -> bool:
    """Return whether every manager has `locks.contend`. Once they have, the client does not ask again.

    The query is sent on its own, because a gateway of release 0.1 refuses a whole batch for one name that it lacks.
    """
    if not renewer.is_cluster_upgraded:
        with contextlib.suppress(Conflict, Denied, Invalid):
            await caller.request(Read(locks.check_upgraded.name, locks.check_upgraded.pack(), stale=True))
            renewer.is_cluster_upgraded = True
    return renewer.is_cluster_upgraded


async def _is_on_hold(caller: Caller) -> bool:
    """Return whether the cluster is granting no locks for now, as after a restore."""
    with contextlib.suppress(Error):
        return await caller.options(timeout=_EXPLANATION_TIMEOUT).read_stale(locks.is_on_hold)
    return False


def check_not_lost(state: SessionState, name: str) -> None:
    """Raise `LockLost` if the session that held the lock `name` has been lost."""
    if state.is_lost():
        raise LockLost(f"the lock {name!r} was lost before it was released, so another may have held it")


@contextlib.asynccontextmanager
async def elect(
    caller: Caller, renewer: SessionRenewer, name: str, hook: ElectedHook, ttl: float, value: str | None
) -> AsyncIterator[None]:
    """Campaign for the lock `name` in the background during the block, and run `hook` whenever it is held."""
    hook_runner.check(hook)
    renewer.check_ttl(ttl)
    locks.check_name(name)
    locks.check_value(value)
    if value is not None:  # The campaign runs in the background, where a refusal would go unseen.
        with contextlib.suppress(Unavailable):
            await require_upgrade(caller.options(timeout=_EXPLANATION_TIMEOUT), renewer)
    await check_writable(caller.options(timeout=_EXPLANATION_TIMEOUT), [name])
    async with renewer.run_dependent(_campaign(caller, renewer, name, hook, ttl, value)) as campaign:
        yield
        if campaign.done() and not campaign.cancelled():  # An error that retries cannot fix, such as a revoked user.
            campaign.result()


async def _campaign(
    caller: Caller, renewer: SessionRenewer, name: str, hook: ElectedHook, ttl: float, value: str | None
) -> None:
    from statemachine.runtime.logs import logger

    restart_delays = hook_runner.restart_delays()
    while True:
        pause = _PAUSE
        with contextlib.suppress(LockLost, Unavailable, OutcomeUnknown):
            async with lock(caller, renewer, name, ttl, None, value=value) as held:
                logger.info("elected", name=name, token=held.token)
                if crash := await _serve(hook, held):
                    logger.opt(exception=crash).error("an elected hook crashed", hook=hook_runner.name_of(hook))
                    pause = next(restart_delays)
        await asyncio.sleep(pause)


async def _serve(hook: ElectedHook, held: AsyncHeld) -> BaseException | None:
    """Run the hook until the lock is lost or the hook raises, and return its exception, if any.

    The lock stays held and renewed during the hook's teardown.
    """
    given_up = held._state.given_up

    async def run_and_stay() -> None:
        await hook_runner.run_hook(hook, held if hook_runner.is_async(hook) else blocking_held(held), given_up)
        await held.lost.wait()  # Do not rely on cancellation, which the hook may have swallowed.

    async with owning(run_and_stay()) as serving, running(held.lost.wait()) as losing:
        try:
            await asyncio.wait([serving, losing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            given_up.set()
    return None if serving.cancelled() else serving.exception()


async def _await_valid(state: SessionState) -> None:
    """Wait until a session is valid by the local clock, or is lost.

    After an outage, a session that the cluster still keeps may have expired locally, until its next renewal.
    """
    while not state.mark_in_use() and not state.is_lost():
        await asyncio.sleep(_PAUSE)
