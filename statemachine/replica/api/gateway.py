"""Takes links, and decides what the peer on each is: the owner, a user, a runner, another manager or a stranger."""

from __future__ import annotations

import asyncio
import contextlib
from functools import partial
from typing import TYPE_CHECKING

from statemachine.kernel.errors import Denied, Unavailable
from statemachine.model.cluster import nodes
from statemachine.protocol import dispatch, handshake
from statemachine.protocol.requests import cluster as r
from statemachine.protocol.requests.admission import Challenge, JoinByCode, JoinBySecret, Prove, Recertify
from statemachine.replica.api import authorization
from statemachine.replica.api.admission import Admissions
from statemachine.replica.api.connection_limits import RUNNER, ConnectionLimits
from statemachine.replica.api.cursors import Cursors
from statemachine.replica.api.handlers import Handlers
from statemachine.replica.api.shared_secret import SecretVerifier
from statemachine.runtime.concurrency import stop
from transports.address import Address
from transports.channel import Channel
from transports.link import Identity, Link
from transports.memory import MemoryLink

if TYPE_CHECKING:
    from statemachine.replica.member import Member


class Gateway:
    def __init__(self, member: Member, desk: Handlers, admissions: Admissions) -> None:
        self._member, self._desk, self._admissions = member, desk, admissions
        self._in_memory: dict[asyncio.Task[None], None] = {}
        self._stopped = False
        self._limits = ConnectionLimits(member.profile.name)

    async def run(self) -> None:
        """The links within this process end when this does."""
        try:
            await asyncio.Event().wait()
        finally:
            self._stopped = True
            await stop(*self._in_memory)

    async def dial_in_memory(self) -> Link:
        if self._stopped:
            raise Unavailable("this manager has stopped")
        near, far = MemoryLink.pair()
        task = asyncio.create_task(self.serve_local(far))
        self._in_memory[task] = None
        task.add_done_callback(self._in_memory.pop)
        task.add_done_callback(lambda _: far.close())
        return near

    async def serve_local(self, link: Link) -> None:
        """Serve a link that only the owner of the data directory can have made."""

        async def admit(hello: handshake.Hello) -> handshake.Welcome:
            if hello.runner not in (None, self._member.profile.id):
                raise Denied("only this node's own runner may use its socket")
            self._limits.admit(link, hello.purpose)
            return self._welcome(link)

        if hello := await handshake.receive(link, admit):
            await self._serve(link, hello)

    async def serve_remote(self, link: Link) -> None:
        member = self._member

        async def admit(hello: handshake.Hello) -> handshake.Welcome:
            if hello.incarnation is not None:
                await member.peers.admit(link, hello)
            elif hello.runner is not None:
                if link.peer is None or (link.peer.name, link.peer.role) != (hello.runner, nodes.RUNNER):
                    raise Denied("only a runner's own certificate may speak for it")
                self._limits.admit(link, RUNNER)
                await self._require_known(link.peer)
                return self._welcome(link, await member.dispatcher.seat(hello.runner, hello.preference, hello.instance))
            elif link.peer is not None and not hello.callback:
                self._limits.admit(link, hello.purpose)
            return self._welcome(link)

        if (hello := await handshake.receive(link, admit)) is None:
            return
        if link.peer is None:
            verifier = SecretVerifier(member.profile.static_cluster, member.profile.key, lambda: (None, True))
            await Channel(link, max_open=1).run(partial(dispatch.answer, partial(self._answer_stranger, verifier)))
        elif hello.incarnation is not None:
            await member.peers.serve(link.peer.name, link, hello.instance)
        elif hello.callback:
            if link.peer.role == nodes.MANAGER:
                await member.peers.call_back(link.peer.name, hello.callback)
        else:
            await self._serve(link, hello, link.peer)

    async def _serve(self, link: Link, hello: handshake.Hello, peer: Identity | None = None) -> None:
        channel, dispatcher, runner = Channel(link), self._member.dispatcher, hello.runner

        async def answer(request: r.AnyRequest) -> object:
            if runner and isinstance(request, r.FromRunner):
                return await dispatcher.answer(runner, request)
            return await self._desk.answer_client(cursors, request)

        async def check_and_answer(peer: Identity, request: r.AnyRequest) -> object:
            await self._require_known(peer)
            authorization.check(self._member.store.view, peer, request)
            if isinstance(request, r.Submit):
                return await answer(r.Submit(request.proposal, peer))
            if isinstance(request, r.ForLeader | r.ForRunner):
                await self._member.router.barrier()
                authorization.check(self._member.store.view, peer, request)
                return await answer(request)
            result = await answer(request)
            authorization.check(self._member.store.view, peer, request)  # Against a state that is as new as the answer.
            return result

        with (
            Cursors() as cursors,
            dispatcher.serving(runner, channel, hello.instance) if runner else contextlib.nullcontext(),
        ):
            await channel.run(partial(dispatch.answer, partial(check_and_answer, peer) if peer else answer))

    async def _answer_stranger(self, verifier: SecretVerifier, request: r.AnyRequest) -> object:
        match request:
            case JoinByCode():
                return await self._admissions.by_code(request)
            case Recertify():
                return await self._admissions.recertify(request)
            case Challenge() | Prove():
                return verifier.answer(request)
            case JoinBySecret() if verifier.passed:
                return await self._admissions.by_shared_secret(request)
        raise Denied("without credentials, a peer may only join")

    async def _require_known(self, peer: Identity) -> None:
        if authorization.role_of(self._member.store.view, peer) is None:  # It may have been added a moment ago.
            await self._member.router.barrier()
            authorization.require_role(self._member.store.view, peer)

    def _welcome(self, link: Link, redirect: tuple[str, Address] | None = None) -> handshake.Welcome:
        profile = self._member.profile
        managers = tuple(nodes.manager_addresses(self._member.store.view).values()) if link.peer else ()
        welcome = handshake.Welcome(profile.authority, profile.incarnation, managers, profile.address, redirect)
        if link.peer and link.peer.role == nodes.MANAGER:
            welcome.instance, welcome.position = profile.instance(), self._member.peers.position()
        return welcome
