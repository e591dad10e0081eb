"""`/v1/locks` and `/v1/sessions`. The HTTP client renews its own sessions, so a lock outlives any one front end."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated

import msgspec
from litestar import Response, Router, delete, get, post
from litestar.params import FromPath, FromQuery

import statemachine as sm
from raftctl.api.http import streams
from raftctl.api.http.access import Client, CurrentVisitor
from raftctl.api.http.documents import Duration, seconds
from raftctl.api.http.idempotency import UNKEYED
from raftctl.api.http.parameters import DEFAULT_LIMIT, After, AnyRequest, Limit, Number, page, rest_of_path
from raftctl.api.http.streams import Follow
from statemachine.client.cluster import DEFAULT_TTL
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.transaction import SECOND
from statemachine.model.kv import closing, lock_views, locks, sessions
from statemachine.protocol.requests.store import AwaitGrant

_RENEWALS_PER_TTL = 3


class NewSession(msgspec.Struct, forbid_unknown_fields=True):
    """A session, which ends unless it is renewed within every `ttl`."""

    ttl: Duration = DEFAULT_TTL


class Acquisition(NewSession, forbid_unknown_fields=True):
    """A request for a lock. `timeout` is how long to wait for it. With `limit`, it is a semaphore."""

    timeout: Duration = 0
    shared: bool = False
    limit: Annotated[int, msgspec.Meta(ge=1, le=locks.MAX_HOLDERS)] | None = None
    value: str | None = None


class SessionId(msgspec.Struct):
    session: str


class HeldLock(msgspec.Struct):
    """A granted lock: its fencing token, the session to renew and to close, and the value for `if_held`."""

    name: str
    token: int
    session: str
    held: str


class RevokedLock(msgspec.Struct):
    name: str
    token: int


def _new_session_id(caller: Caller) -> str:
    return sessions.CLIENT_PREFIX + caller.nonce() + caller.nonce()


@get("/locks")
async def list_locks(
    request: AnyRequest,
    visitor: CurrentVisitor,
    prefix: FromQuery[str] = "",
    after: After = "",
    limit: Limit = DEFAULT_LIMIT,
) -> Response[list[sm.LockInfo]]:
    """List the locks in use by name, with their holders and waiters."""

    async def found(last: str) -> AsyncIterator[sm.LockInfo]:
        has_more = True
        while has_more:
            some, has_more = await visitor.caller.read(lock_views.page, prefix, last)
            for lock in some:
                last = lock.name
                yield lock

    return await page(request, found(after), limit, lambda lock: lock.name)


@get("/locks/{name:path}")
async def get_lock(request: AnyRequest, cluster: Client, follow: Follow = False) -> Response[sm.LockInfo]:
    """Return a lock's holders and waiters. A stream has them again at each change."""
    name = rest_of_path(request, 2)

    async def states() -> AsyncGenerator[sm.LockInfo, None]:
        async with cluster.locks.watch(name) as watch:
            async for state in watch:
                yield state

    if streams.wants_events(request, follow):
        return await streams.states(states())
    return Response(await cluster.locks.inspect(name))


@post("/locks/{name:path}", status_code=200)
async def acquire_lock(request: AnyRequest, visitor: CurrentVisitor, data: Acquisition | None = None) -> HeldLock:
    """Acquire a lock in a new session. Renew that session to keep the lock, and close it to release the lock."""
    caller, name, data = visitor.caller, rest_of_path(request, 2), data or Acquisition()
    if data.shared and data.limit:
        raise sm.Invalid("a lock is either `shared`, or a semaphore with a `limit`")
    session, ttl, timeout = _new_session_id(caller), seconds(data.ttl), seconds(data.timeout)
    limit = locks.SHARED if data.shared else data.limit
    token = await caller.call(locks.contend, name, session, round(ttl * SECOND), timeout > 0, limit, data.value)
    try:
        token = token or await _await_grant(caller, session, ttl, timeout)
        await caller.call(sessions.renew, session)  # The session may be old, after a wait or in a repeated request.
    except (sm.Timeout, asyncio.CancelledError):
        with contextlib.suppress(sm.Error):  # The session then ends at its TTL.
            await caller.call(closing.close, session)
        raise
    return HeldLock(name, token, session, f"{session}.{token}")


async def _await_grant(caller: Caller, session: str, ttl: float, timeout: float) -> int:
    """Wait for a queued session's token, and renew the session meanwhile."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(ttl / _RENEWALS_PER_TTL):
                        if token := await caller.request_without_timeout(AwaitGrant(session)):
                            return token
                        raise sm.Conflict("the session expired while it waited. Ask again", code="session_expired")
                await retry(lambda: caller.call(sessions.renew, session))
    raise sm.Timeout(f"the lock was not granted within {timeout:g}s", code="lock_not_granted")


@delete("/locks/{name:path}", status_code=200)
async def revoke_lock(request: AnyRequest, cluster: Client, token: Number = None) -> RevokedLock:
    """Stop the renewals of the holder with `token`, or of the only holder, who then loses the lock at its TTL."""
    name = rest_of_path(request, 2)
    return RevokedLock(name, await cluster.locks.revoke(name, token=token))


@post("/sessions", status_code=200)
async def open_session(visitor: CurrentVisitor, data: NewSession | None = None) -> SessionId:
    """Open a session. The keys that are put with it are deleted when it ends."""
    session = _new_session_id(visitor.caller)
    await visitor.caller.call(sessions.begin, session, round(seconds((data or NewSession()).ttl) * SECOND))
    return SessionId(session)


@post("/sessions/{session:str}/renew", status_code=200, opt={UNKEYED: True})
async def renew_session(visitor: CurrentVisitor, session: FromPath[str]) -> SessionId:
    """Extend a session by its TTL, counted from no earlier than when this request was sent."""
    await visitor.caller.call(sessions.renew, session)
    return SessionId(session)


@delete("/sessions/{session:str}", status_code=200)
async def close_session(visitor: CurrentVisitor, session: FromPath[str]) -> SessionId:
    """End a session, which releases its lock and deletes its keys."""
    await visitor.caller.call(closing.close, session)
    return SessionId(session)


router = Router(
    "/",
    route_handlers=[list_locks, get_lock, acquire_lock, revoke_lock, open_session, renew_session, close_session],
    tags=["locks"],
)
