"""The barriers that `cluster.barrier` returns."""

import asyncio
import contextlib

from statemachine.client.api.sessions import SessionRenewer
from statemachine.client.recipes.locks import deadline_after, require_upgrade
from statemachine.client.rpc.client import Caller
from statemachine.client.sync import Blocking
from statemachine.kernel.errors import Conflict, LockLost, OutcomeUnknown, Timeout, Unavailable
from statemachine.kernel.public import public
from statemachine.model.kv import barriers, locks
from statemachine.protocol.requests.store import AwaitGrant

_WITHDRAWAL_TIMEOUT = 1.0


@public
class AsyncBarrier:
    """A barrier of the async client, which lets its waiters pass once `parties` of them wait. It can be used again."""

    def __init__(self, caller: Caller, renewer: SessionRenewer, name: str, parties: int, ttl: float) -> None:
        locks.check_name(name, "barrier")
        barriers.check_parties(parties)
        self._caller, self._renewer, self._ttl = caller, renewer, ttl
        self.name, self.parties = name, parties

    async def wait(self, timeout: float | None = None) -> None:
        """Wait until `parties` callers are waiting. Raises `Timeout` after `timeout` seconds, and 0 tries once.

        Raises `LockLost` if this waiter was cut off for longer than its TTL. The others may then have passed.
        """
        deadline, subject = deadline_after(timeout), f"the barrier {self.name!r}"

        async def arrive(session: str, ttl: int) -> int | None:
            await require_upgrade(self._caller, self._renewer)
            try:
                return await self._caller.call(barriers.arrive, self.name, session, ttl, timeout != 0, self.parties)
            except Conflict as refusal:
                if refusal.code != "lock_not_free":
                    raise
                raise Timeout(f"{subject} is not full: {refusal}", code="lock_not_free") from None

        async with contextlib.AsyncExitStack() as stack:
            time_limit, state = asyncio.timeout_at(deadline), None
            try:
                async with time_limit:
                    state, token = await stack.enter_async_context(self._renewer.open_session(self._ttl, arrive))
                    token = token or await self._caller.request_without_timeout(AwaitGrant(state.session))
            except TimeoutError:
                if not time_limit.expired():
                    raise
                if state is None or (has_passed := await self._withdraw(state.session)) is None:
                    raise Timeout(f"{subject} got no answer from a leader in time", code="no_leader") from None
                if has_passed:
                    return
                message = f"{subject} did not get its {self.parties} parties within {timeout:g}s"
                raise Timeout(message, code="lock_not_granted") from None
            if token is None:
                raise LockLost(barriers.EXPIRED_MESSAGE)

    async def _withdraw(self, session: str) -> bool | None:
        """Leave the barrier, and return whether the last party had come first, or None if no leader answers."""
        with contextlib.suppress(Unavailable, OutcomeUnknown):
            return await self._caller.options(timeout=_WITHDRAWAL_TIMEOUT).call(barriers.withdraw, session)
        return None


@public
class Barrier(Blocking[AsyncBarrier]):
    """A barrier, which lets its waiters pass once `parties` of them wait. It can be used again."""

    # `python -m tests.surface.blocking` writes the rest of this class from `AsyncBarrier`.

    def wait(self, timeout: float | None = None) -> None:
        """Wait until `parties` callers are waiting. Raises `Timeout` after `timeout` seconds, and 0 tries once.

        Raises `LockLost` if this waiter was cut off for longer than its TTL. The others may then have passed.
        """
        return self._runner.run(lambda: self._inner.wait(timeout))
