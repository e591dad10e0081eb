"""Answers requests that the gateway has let through, each with the part of the member that knows."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING

from statemachine.kernel.batch import Outcome, failure
from statemachine.kernel.commands import LongQuery
from statemachine.kernel.errors import (
    OK,
    CommandFailed,
    Denied,
    Error,
    Invalid,
    TooLarge,
    Unavailable,
    describe_error,
    from_wire,
    to_wire,
)
from statemachine.kernel.machine import MAX_RESULT
from statemachine.kernel.steps import Steps, in_slices
from statemachine.kernel.views import freeze
from statemachine.model.cluster import nodes, users
from statemachine.model.kv import locks
from statemachine.model.names import check_name
from statemachine.protocol.requests import cluster as r
from statemachine.replica.api import registry_tokens
from statemachine.replica.api.backup import BackupStream
from statemachine.replica.api.cursors import Cursors
from statemachine.replica.api.pacing import Pacer
from statemachine.replica.watch.history import History
from statemachine.replica.watch.rows import RowWatch, Watches
from statemachine.replica.watch.scans import KeyScan
from transports.certificates import certificate_fingerprint
from transports.channel import Channel

if TYPE_CHECKING:
    from statemachine.replica.member import Member

_MAX_ANSWER = 3 * MAX_RESULT
_ARRIVAL_TIMEOUT = 0.01
_LONG_QUERIES = 8
"""How many run at once. Each makes writes a little slower, because it keeps the rows that they replace."""


class Handlers:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._watches, self._history = Watches(member.store), History(member.store)
        self._pacer, self._long_queries = Pacer(), asyncio.Semaphore(_LONG_QUERIES)

    async def answer_manager(self, request: r.AnyRequest) -> object:
        """What another manager passes on is answered here or refused, and never passed on again."""
        if isinstance(request, r.ForLeader):
            return await self._member.leader_handlers.answer(request)
        if isinstance(request, r.GetDigest):
            return await self._member.consistency_checker.digest_at(request.index)
        if isinstance(request, r.Probe):
            return await self._member.reach.error_from_here(request)
        if isinstance(request, r.FromNodesFiles):
            return await self._ask_runner(request, self._member.dispatcher.channel(request.node))
        raise Denied("a manager does not pass this request on")

    async def answer_client(self, cursors: Cursors, request: r.AnyRequest) -> object:
        member = self._member
        if isinstance(request, r.ForLeader):
            return await member.router.ask_leader(request)
        if isinstance(request, r.ForRunner):
            channel = member.dispatcher.channel(request.node) or member.peers.channel_to(
                member.dispatcher.gateway_of(request.node)
            )
            return await self._ask_runner(request, channel)
        if isinstance(request, r.ForCursor):
            return await self._use_cursor(cursors, request)
        match request:
            case r.Read():
                if not request.stale:
                    await member.router.barrier()
                return await self._read(request)
            case r.Reads():
                return await self._read_many(request.reads)
            case r.AwaitGrant():
                return await self._await_grant(request.session)
            case r.NextChanges():
                return await self._next_changes(request)
            case r.Barrier():
                return await member.router.barrier()
            case r.GetStatus():
                return await member.health.status()
            case r.ListNodes():
                await member.router.barrier()
                return member.health.describe_nodes()
            case r.Check():
                await member.router.barrier()
                return await member.consistency_checker.check()
            case r.GetJoinAddress():
                return member.profile.address, certificate_fingerprint(member.profile.authority)
            case r.Certify():
                await member.router.barrier()
                return self._certify(request)
            case r.OpenRegistry():
                await member.router.barrier()
                return registry_tokens.issue_token(member.store.view, request, member.host.wall_clock())
        raise Denied("this request is not for a client to make")

    async def _use_cursor(self, cursors: Cursors, request: r.ForCursor) -> object:
        member = self._member
        if isinstance(request, r.Watch | r.Scan | r.Backup):
            await member.router.barrier()
        match request:
            case r.Watch():
                return cursors.add(self._watches.open(request))
            case r.NextRows():
                return await cursors.get(request.cursor, RowWatch).next_rows()
            case r.Scan():
                return cursors.add(KeyScan(member.store, request))
            case r.NextEntries():
                return cursors.get(request.cursor, KeyScan).next_entries()
            case r.Backup():
                return cursors.add(BackupStream(member.store))
            case r.NextBytes():
                return await cursors.get(request.cursor, BackupStream).next_bytes()
            case r.CloseCursor():
                cursors.close(request.cursor)
                return None

    async def _read_many(self, reads: list[r.Read]) -> list[Outcome]:
        if not all(read.stale for read in reads):
            await self._member.router.barrier()
        outcomes: list[Outcome] = []
        room = _MAX_ANSWER
        for read in reads:
            try:
                outcome = OK, await self._read(read)
            except Error as error:
                outcome = failure(error)
            if (room := room - len(outcome[1])) < 0:
                break
            outcomes.append(outcome)
        return outcomes

    async def _await_grant(self, session: str) -> int | None:
        """A grant that this replica has applied has committed. Only a missing contender may be old news."""
        store = self._member.store
        if store.view.get(locks.contenders, session) is None:
            with contextlib.suppress(TimeoutError):  # Its entry is most likely on its way here.
                async with asyncio.timeout(_ARRIVAL_TIMEOUT):
                    await store.await_change((locks.contenders,), store.index)
        if store.view.get(locks.contenders, session) is None:
            await self._member.router.barrier()
        with contextlib.closing(self._watches.open(r.Watch(locks.contenders.name, None, session))) as watch:
            while (contender := store.view.get(locks.contenders, session)) and contender.token is None:
                await watch.next_rows()
        return contender.token if contender else None

    async def _read(self, request: r.Read) -> bytes:
        store = self._member.store
        if (query := store.app.queries.get(request.query)) is None:
            raise Invalid(f"this node does not know the query {request.query[:200]}")
        await self._pacer.pause()
        if isinstance(query, LongQuery):
            async with self._long_queries:
                with contextlib.closing(freeze(store.view)) as view:
                    steps = query.run_in_steps(view, query.unpack(request.arguments))
                    answer = await in_slices(_guarded(query.name, steps), self._pacer.pause)
        else:
            try:
                answer = query.run(store.view, query.unpack(request.arguments))
            except BaseException as error:
                raise _query_error(query.name, error) from None
        if len(answer) > _MAX_ANSWER:
            raise TooLarge(f"the result of {query.name} is over the limit of 6 MiB")
        return answer

    async def _next_changes(self, request: r.NextChanges) -> r.Changes:
        store = self._member.store
        if request.after > store.state.counter:  # Another gateway may have been further along.
            await self._member.router.barrier()
            if request.after > store.state.counter:
                raise Invalid(f"this cluster has not reached revision {request.after}")
        return await self._history.next_changes(request)

    def _certify(self, request: r.Certify) -> tuple[bytes, bytes]:
        check_name("user", request.name)
        member = self._member
        certificate = member.host.certify(member.store.view, request.public_key, request.name, users.USER, ())
        return certificate, member.profile.authority

    async def _ask_runner(self, request: r.ForRunner, channel: Channel | None) -> object:
        if channel is None:
            raise Unavailable(f"node {nodes.name_of(self._member.store.view, request.node)} is not reachable")
        return await r.ask(channel, request)


def _guarded(name: str, steps: Steps[bytes]) -> Steps[bytes]:
    try:
        return (yield from steps)
    except GeneratorExit:
        raise
    except BaseException as error:
        raise _query_error(name, error) from None


def _query_error(name: str, error: BaseException) -> BaseException:
    """What a client is told of an exception from a query. A query never awaits, so even a CancelledError is its own."""
    if isinstance(error, Error):
        return from_wire(*to_wire(error))
    return (
        error if isinstance(error, KeyboardInterrupt) else CommandFailed(f"{name} raised {describe_error(error, repr)}")
    )
