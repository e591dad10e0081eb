"""Serves requests: who may ask what, and which part of the member answers."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import msgspec

from statemachine.kernel.errors import Denied, Invalid, Unavailable
from statemachine.model import nodes
from statemachine.protocol import greeting
from statemachine.protocol import requests as r
from statemachine.replica import admission
from statemachine.replica.backup import BackupStream
from statemachine.replica.cursors import Cursors
from statemachine.replica.watches import RowWatch, Watches
from transports.certificates import certificate_fingerprint
from transports.channel import Channel
from transports.link import Link

if TYPE_CHECKING:
    from statemachine.replica.member import Member


class Gateway:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._watches = Watches(member.store)
        self._runners: dict[str, Channel] = {}

    async def attend_local(self, link: Link) -> None:
        """Serve a link that only the owner of the data directory can have made."""
        hello = await greeting.receive(link, lambda _: self._welcome())
        if hello is None:
            return
        channel, cursors = Channel(link), Cursors()
        if hello.runner:
            self._runners[hello.runner] = channel
        try:
            await channel.run(partial(r.answer, partial(self._answer_client, cursors)))
        finally:
            cursors.close_all()
            if hello.runner and self._runners.get(hello.runner) is channel:
                del self._runners[hello.runner]

    async def attend_remote(self, link: Link) -> None:
        """Serve a link from the network: another manager's, or a joiner's."""
        peers = self._member.peers

        def admit(hello: greeting.Hello) -> greeting.Welcome:
            if hello.incarnation is not None:
                peers.vet(link.peer, hello.incarnation)
            return self._welcome()

        hello = await greeting.receive(link, admit)
        if hello and hello.incarnation is not None and link.peer:
            await peers.serve(link.peer.name, link)
        elif hello:
            await Channel(link, max_open=1).run(partial(r.answer, self._answer_stranger))

    async def answer_manager(self, request: r.AnyRequest) -> object:
        """What another manager passes on is answered here or refused, and never passed on again."""
        member = self._member
        if isinstance(request, r.ForLeader):
            return await self.lead(request)
        if isinstance(request, r.Digest):
            return await member.auditor.digest_at(request.index)
        if isinstance(request, r.ReadOutput):
            return await self._ask_runner(request, self._runners.get(request.node))
        raise Denied("a manager does not pass this request on")

    async def lead(self, request: r.ForLeader) -> object:
        member = self._member
        if not member.engine.leading:
            raise Unavailable("the leader is changing")
        match request:
            case r.Submit():
                return await member.proposer.submit(request.proposal, member.engine.term)
            case r.ReadIndex():
                return await member.engine.read_index()
            case r.Census():
                return member.membership.live_voters()
            case r.HandOver(node=None, former=former) if former != member.profile.id:
                return member.profile.id
            case r.HandOver():
                return await member.membership.hand_over(request.node)
            case r.RemoveNode():
                await member.membership.begin_removal(request.node)
                return None

    async def _answer_stranger(self, request: r.AnyRequest) -> object:
        if not isinstance(request, r.Enrol):
            raise Denied("without credentials, a peer may only join")
        return await admission.admit(request, self._member.profile, self._member.store, self._member.router)

    async def _answer_client(self, cursors: Cursors, request: r.AnyRequest) -> object:
        member = self._member
        if isinstance(request, r.ForLeader):
            return await member.router.ask_leader(request)
        if isinstance(request, r.ForRunner):
            return await self._ask_runner(
                request, self._runners.get(request.node) or member.peers.channel(request.node)
            )
        if isinstance(request, r.ForCursor):
            return await self._use_cursor(cursors, request)
        match request:
            case r.Read():
                return await self._read(request)
            case r.Barrier():
                return await member.router.barrier()
            case r.GetStatus():
                return await member.health.status()
            case r.ListNodes():
                await member.router.barrier()
                return member.health.nodes()
            case r.Check():
                await member.router.barrier()
                return await member.auditor.check()
            case r.Introduce():
                return member.profile.address, certificate_fingerprint(member.profile.authority.certificate)
        raise Denied("this request is not for a client to make")

    async def _use_cursor(self, cursors: Cursors, request: r.ForCursor) -> object:
        member = self._member
        match request:
            case r.Watch():
                await member.router.barrier()
                return cursors.add(self._watches.open(request))
            case r.NextRows():
                return await cursors.get(request.cursor, RowWatch).next_rows()
            case r.Backup():
                await member.router.barrier()
                return cursors.add(BackupStream(member.store, member.profile.authority))
            case r.NextBytes():
                return await cursors.get(request.cursor, BackupStream).next_bytes()
            case r.CloseCursor():
                cursors.close(request.cursor)
                return None

    async def _read(self, request: r.Read) -> bytes:
        store = self._member.store
        if (query := store.app.queries.get(request.query)) is None:
            raise Invalid(f"this node does not know the query {request.query[:200]}")
        if not request.stale:
            await self._member.router.barrier()
        try:
            return query.run(store.view, request.arguments)
        except msgspec.DecodeError as error:
            raise Invalid(f"bad arguments for {query.name}: {error}") from None

    async def _ask_runner(self, request: r.ForRunner, channel: Channel | None) -> object:
        if channel is None:
            raise Unavailable(f"node {nodes.name_of(self._member.store.view, request.node)} is not reachable")
        return await r.ask(channel, request)

    def _welcome(self) -> greeting.Welcome:
        return greeting.Welcome(self._member.profile.authority.certificate)
