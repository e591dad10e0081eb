"""Takes links, and decides what the peer on each is: the node's owner, a user, another manager or a stranger."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from statemachine.kernel.errors import Denied
from statemachine.model import nodes
from statemachine.protocol import greeting
from statemachine.protocol import requests as r
from statemachine.replica import access
from statemachine.replica.admission import Admissions
from statemachine.replica.cursors import Cursors
from statemachine.replica.desk import Desk
from statemachine.replica.shared_secret import Examiner
from transports.channel import Channel
from transports.link import Identity, Link

if TYPE_CHECKING:
    from statemachine.replica.member import Member


class Gateway:
    def __init__(self, member: Member, desk: Desk) -> None:
        self._member, self._desk = member, desk
        self._admissions = Admissions(member.profile, member.store, member.router)

    async def attend_local(self, link: Link) -> None:
        """Serve a link that only the owner of the data directory can have made."""
        if hello := await greeting.receive(link, lambda _: self._welcome(link)):
            channel = Channel(link)
            with Cursors() as cursors, self._desk.attaching(hello.runner, channel):
                await channel.run(partial(r.answer, partial(self._desk.answer_client, cursors)))

    async def attend_remote(self, link: Link) -> None:
        peers = self._member.peers

        def admit(hello: greeting.Hello) -> greeting.Welcome:
            if hello.incarnation is not None:
                peers.vet(link.peer, hello.incarnation)
            return self._welcome(link)

        if (hello := await greeting.receive(link, admit)) is None:
            return
        if link.peer is None:
            profile = self._member.profile
            examiner = Examiner(profile.pact, profile.binding, lambda: (None, True))
            await Channel(link, max_open=1).run(partial(r.answer, partial(self._answer_stranger, examiner)))
        elif hello.incarnation is not None:
            await peers.serve(link.peer.name, link)
        else:
            with Cursors() as cursors:
                await Channel(link).run(partial(r.answer, partial(self._answer_user, link.peer, cursors)))

    async def _answer_stranger(self, examiner: Examiner, request: r.AnyRequest) -> object:
        match request:
            case r.Enrol():
                return await self._admissions.by_code(request.secret, request.applicant)
            case r.Challenge() | r.Prove():
                return examiner.answer(request)
            case r.Enlist() if examiner.passed:
                return await self._admissions.by_pact(request.applicant)
        raise Denied("without credentials, a peer may only join")

    async def _answer_user(self, user: Identity, cursors: Cursors, request: r.AnyRequest) -> object:
        store = self._member.store
        if access.role_of(store.view, user) is None:  # It may have been added a moment ago.
            await self._member.router.barrier()
        access.check(store.view, user, request)
        if isinstance(request, r.Submit):
            return await self._desk.answer_client(cursors, r.Submit(request.proposal, user))
        if isinstance(request, r.ForLeader | r.ForRunner):
            await self._member.router.barrier()
            access.check(store.view, user, request)
            return await self._desk.answer_client(cursors, request)
        answer = await self._desk.answer_client(cursors, request)
        access.check(store.view, user, request)  # Against a state that is as new as the answer.
        return answer

    def _welcome(self, link: Link) -> greeting.Welcome:
        profile = self._member.profile
        managers = nodes.managers(self._member.store.view) if link.peer else []
        addresses = tuple(manager.address for manager in managers if manager.address)
        return greeting.Welcome(profile.authority.certificate, profile.incarnation, addresses)
