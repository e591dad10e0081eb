"""The front end's side of its manager: what it knows of the manager's state, and its links on each caller's behalf.

Each caller gets links of its own to the manager's socket, whose handshake names that caller. The gateway then checks
every request as it would the same user's over TLS. The front end's own links, which have the owner's rights, only
follow the manager's state and health, look up tokens, and get a certificate.
"""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar, cast

from raftctl.api.etcd import errors
from raftctl.api.etcd.errors import Failure
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import Connection
from statemachine.kernel.errors import Conflict, Error, Unavailable
from statemachine.model.cluster import front_ends, tokens, users
from statemachine.model.kv import locks, ranges
from statemachine.protocol import handshake
from statemachine.protocol.etcd import Message
from statemachine.protocol.requests.front_ends import STATE_INTERVAL, DescribeManagers, ManagerState, NextManagerState
from statemachine.protocol.requests.store import Barrier
from statemachine.protocol.rpc import Request
from statemachine.runtime.concurrency import Signal, settle
from statemachine.runtime.pacing import Pacer
from transports import unix
from transports.link import Identity, Link

T = TypeVar("T")

REQUEST_TIMEOUT = 7.0
"""The seconds for which a request waits for a leader and for its answer, as in etcd."""
LEADERLESS_TIMEOUT = 3.0
"""The seconds without a leader after which clients that require one are refused, and their streams are ended."""
ANONYMOUS = Identity("", users.ANONYMOUS, "")
_IDLE_TIMEOUT = 120.0


def numeric_id(text: str) -> int:
    """Return the number by which etcd's clients know a node or a cluster. It is never 0, and fits a signed integer."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1 or 1


class Session:
    """The links to the manager on one caller's behalf."""

    def __init__(self, socket: Path, identity: Identity, token: str | None) -> None:
        self.identity, self.open_calls, self.used_at = identity, 0, 0.0
        self._socket, self._token = socket, token
        self._callers: list[Caller] = []
        self._shared: dict[Callable[[Session], object], object] = {}
        self.caller = self.new_caller()

    def new_caller(self, purpose: str = handshake.CLIENT) -> Caller:
        """Return a caller with a link of its own, which is dialled on first use and closed with the session."""
        hello = handshake.Hello(purpose=purpose, on_behalf_of=self.identity, token=self._token)
        self._callers.append(_caller(self._socket, hello))
        return self._callers[-1]

    def shared(self, kind: Callable[["Session"], T]) -> T:
        """Return the one object of a class that all of this caller's calls share, making it on first use."""
        if kind not in self._shared:
            self._shared[kind] = kind(self)
        return cast(T, self._shared[kind])

    async def close(self) -> None:
        for caller in self._callers:
            await caller.close()


class _SharedRequest(Generic[T]):
    """A request that callers who have not logged in can cause. However many of them ask, one is sent at a time."""

    def __init__(self, caller: Caller, request: Request[T]) -> None:
        self._caller, self._request = caller, request
        self._answer: asyncio.Future[T] | None = None

    async def __call__(self) -> T:
        if self._answer is None or self._answer.done():
            self._answer = asyncio.get_running_loop().create_future()
            self._caller.spawn(partial(self._ask, self._answer))
        return await asyncio.shield(self._answer)

    async def _ask(self, answer: "asyncio.Future[T]") -> None:
        try:
            settle(answer, await self._caller.request(self._request))
        except Error as error:
            settle(answer, error)


class Backend:
    """One manager, as the front end sees it. `needs_login` is false for a loopback port, whose callers are writers."""

    def __init__(self, socket: Path, *, needs_login: bool) -> None:
        self._socket, self.needs_login = socket, needs_login
        self.owner = _caller(socket, handshake.Hello())
        self.barrier = _SharedRequest(self.owner, Barrier())
        self.describe_managers = _SharedRequest(self.owner, DescribeManagers())
        self.pacer, self.changed = Pacer(), Signal()
        self.state = ManagerState("", "", None, 0, 0, 0)
        self.cluster_id = self.member_id = 0
        self.revision = 0
        """The highest revision that any client has been told, or that the manager has reported."""
        self._is_upgraded = False
        self._sessions: dict[Identity | str, Session] = {}
        self._now = asyncio.get_running_loop().time
        self._leader_seen_at = self._now()  # A manager that has just started needs time to find the leader, too.

    @property
    def has_leader(self) -> bool:
        """Whether the manager knows of a leader. A manager that has stopped answering is taken to know of none."""
        return self.state.leader is not None and not self.has_lost_leader()

    def has_lost_leader(self) -> bool:
        """Return whether there has been no leader for `LEADERLESS_TIMEOUT`, which is longer than an election takes.

        Only then are clients that require a leader refused. A manager knows at once that the leader's process has died,
        which is just when that leader's clients reconnect. etcd's Go client gives up a watch for good if it is refused.
        """
        return self._now() - self._leader_seen_at > LEADERLESS_TIMEOUT

    async def run(self) -> None:
        """Follow the manager's state, and close the sessions that have been idle, until cancelled."""
        follower = _caller(self._socket, handshake.Hello(purpose=handshake.RENEWALS)).options(2 * STATE_INTERVAL)
        while True:
            with contextlib.suppress(Unavailable):
                self._adopt(await follower.request(NextManagerState(self.state)))
            self.changed.fire()
            idle_since = self._now() - _IDLE_TIMEOUT
            for key in [
                key for key, each in self._sessions.items() if not each.open_calls and each.used_at < idle_since
            ]:
                if not self._sessions[key].open_calls:
                    await self._sessions.pop(key).close()

    async def fail_without_leader(self) -> None:
        """Wait until there has been no leader for `LEADERLESS_TIMEOUT`, and then raise the failure that says so."""
        await self.changed.until(self.has_lost_leader)
        raise Failure(errors.NO_LEADER)

    async def is_upgraded(self) -> bool:
        """Return whether the cluster's upgrade from release 0.1 is done. Once it is, this needs no quorum."""
        for read in () if self._is_upgraded else (self.owner.read_stale, self.owner.read):
            with contextlib.suppress(Conflict):
                await read(locks.check_upgraded)
                self._is_upgraded = True
                break
        return self._is_upgraded

    async def log_in(self, certified: Identity | None, token: bytes | None) -> Session | None:
        """Return the session of the caller with this certificate or token, or None if it has shown neither."""
        key: Identity | str
        if not self.needs_login:
            key = identity = ANONYMOUS
        elif token:
            key = tokens.digest_of(token.decode(errors="replace").removeprefix("Bearer "))
            if known := self._sessions.get(key):
                return known
            if (holder := await self.holder_of(key, may_be_stale=True)) is None:
                raise Failure(errors.INVALID_TOKEN)
            identity = Identity(holder.name, users.USER, holder.key)
        elif certified and certified.role == users.USER:
            key = identity = certified
        else:
            return None
        if key not in self._sessions:
            self._sessions[key] = Session(self._socket, identity, key if isinstance(key, str) else None)
        return self._sessions[key]

    def leave(self, session: Session) -> None:
        """Note the end of a call that had added itself to the session's `open_calls`."""
        session.open_calls, session.used_at = session.open_calls - 1, self._now()

    async def holder_of(self, digest: str, *, may_be_stale: bool) -> users.User | None:
        """Return the user for whom a token stands. With `may_be_stale`, a known token needs no quorum."""
        known = await self.owner.read_stale(front_ends.token_holder, digest, time.time()) if may_be_stale else None
        return known or await self.owner.read(front_ends.token_holder, digest, time.time())

    async def current_revision(self, session: Session) -> int:
        """Return the manager's revision, or a later one that it has acknowledged and is about to apply."""
        self.revision = max(await session.caller.read_stale(ranges.current_revision), self.revision)
        return self.revision

    def stamp(self, response: Message, revision: int | None = None) -> Message:
        """Fill in a response's header, and return the response. The default revision is the highest known."""
        header = response.header
        header.cluster_id, header.member_id, header.raft_term = self.cluster_id, self.member_id, self.state.term
        header.revision = self.revision if revision is None else revision
        self.revision = max(self.revision, revision or 0)
        return response

    def _adopt(self, state: ManagerState) -> None:
        if state.leader or self.state.leader:
            self._leader_seen_at = self._now()
        self.state, self.revision = state, max(self.revision, state.revision)
        self.cluster_id, self.member_id = numeric_id(state.cluster), numeric_id(state.node)


def _caller(socket: Path, hello: handshake.Hello) -> Caller:
    async def open_link() -> Link:
        link = await unix.dial(socket)
        await handshake.greet(link, hello)
        return link

    return Caller(partial(Connection, open_link), REQUEST_TIMEOUT)
