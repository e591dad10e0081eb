"""An empty node finds its place among its peers, with nobody there to give it a join code.

If any peer is a member, it joins through that one. Only the first peer in the list ever founds a cluster, and only
when every peer has answered twice running that it is empty, with no start or attempt to join in between. At one
moment between the two rounds, then, no cluster existed; and so two never do.
"""

import asyncio
import contextlib
import os
import secrets
from collections.abc import AsyncIterator
from functools import partial

from statemachine.kernel.errors import Denied, Error, Halted, Invalid, OutcomeUnknown, Unavailable
from statemachine.model.cluster import nodes
from statemachine.model.cluster.join import JoinRequest
from statemachine.node import bootstrap, join
from statemachine.node.directory import DataDirectory
from statemachine.node.endpoint import Endpoint
from statemachine.protocol import dispatch, handshake
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.requests.admission import Admission, Challenge, JoinBySecret, PeerStatus, Prove, Subject
from statemachine.protocol.rpc import refuse_requests
from statemachine.protocol.types import HealthCheck, LocalNode, Status
from statemachine.replica.api.shared_secret import SecretVerifier, StaticCluster, prove
from statemachine.runtime.concurrency import race, running
from statemachine.runtime.logs import logger
from statemachine.version import VERSION
from transports import certificates, tls, unix
from transports.address import Address
from transports.channel import Channel
from transports.link import Link

_ROUND_PAUSE = 0.25
_ASK_TIMEOUT = 3.0
_ENLIST_TIMEOUT = 10.0


class Discovery:
    def __init__(
        self,
        directory: DataDirectory,
        endpoint: Endpoint,
        static_cluster: StaticCluster,
        name: str | None,
        apps: tuple[str, ...],
    ) -> None:
        self._directory, self._endpoint, self._static_cluster, self._name, self._apps = (
            directory,
            endpoint,
            static_cluster,
            name,
            apps,
        )
        self._run = secrets.token_hex(8)
        self._attempts = 0
        self._joining = False
        self._stopped = asyncio.Event()
        self.waiting_for = "the first answers from its peers"

    async def settle(self, *, stoppable: bool) -> Endpoint | None:
        """Join, or else return the endpoint with which this node is to found the cluster."""
        key = certificates.new_key()
        context, attend = (
            tls.unauthenticated_context(key),
            partial(self._attend_peer, certificates.key_fingerprint(key)),
        )
        try:
            with unix.bind(self._directory.socket) as local:
                async with (
                    running(tls.serve(self._endpoint.socket, context, attend)),
                    running(unix.serve(local, partial(self._serve_local, stoppable))),
                ):
                    return await race(self._find_place(), self._await_stop())
        finally:
            self._directory.socket.unlink(missing_ok=True)

    async def _await_stop(self) -> None:
        await self._stopped.wait()
        await asyncio.sleep(0.1)  # So that whoever asked is answered.
        raise Halted("this node was stopped while it waited for its peers")

    async def _find_place(self) -> Endpoint | None:
        peers, previous = self._static_cluster.peers, None
        while True:
            answers = dict(zip(peers, await asyncio.gather(*map(self._ask, peers)), strict=True))
            standings = {peer: answer for peer, answer in answers.items() if not isinstance(answer, str)}
            empty = {peer: standing.empty_as for peer, standing in standings.items() if standing.empty_as}
            own = [peer for peer, mark in empty.items() if mark.startswith(self._run)]
            members = [peer for peer, standing in standings.items() if standing.is_member]
            errors = [f"{peer}: {answer}" for peer, answer in answers.items() if isinstance(answer, str)]
            if len(own) > 1 or (not own and not errors):
                raise Invalid(
                    f"exactly one of the peers must lead to this node, which listens on {self._endpoint.listen}"
                )
            endpoint = self._endpoint._replace(advertise=self._endpoint.advertise or (str(own[0]) if own else None))
            if own and members:
                if (error := await self._join(endpoint, members[self._attempts % len(members)])) is None:
                    return None
                errors.append(error)
            elif own == [peers[0]] and len(empty) == len(peers):
                errors += self._disagreements(standings)
                if empty == previous and not errors:
                    return endpoint
            self._note("; ".join(errors) or f"{peers[0]} to found the cluster")
            previous = empty
            await asyncio.sleep(_ROUND_PAUSE)

    def _disagreements(self, standings: dict[Address, PeerStatus]) -> list[str]:
        """With another list, a peer could take another node to be the founder."""
        mine = [str(peer) for peer in self._static_cluster.peers]
        return [f"{peer}: it has another list of peers" for peer, said in standings.items() if said.peers != mine]

    async def _ask(self, peer: Address) -> PeerStatus | str:
        """The peer's standing, or why there is none."""
        try:
            async with asyncio.timeout(_ASK_TIMEOUT), self._proved(peer) as (_, standing):
                return standing
        except (Error, OSError) as error:
            return tls.why_unreachable(error)

    async def _join(self, endpoint: Endpoint, member: Address) -> str | None:
        """Returns why it did not work. A refusal that waiting cannot mend is raised."""

        async def enlist(_key: bytes, join_request: JoinRequest, subject: Subject) -> Admission:
            try:
                async with asyncio.timeout(_ENLIST_TIMEOUT), self._proved(member) as (channel, _):
                    return await requests.ask(channel, JoinBySecret(join_request, subject, self._apps, VERSION))
            except OSError as error:
                raise OutcomeUnknown(tls.why_unreachable(error)) from None

        self._joining, self._attempts = True, self._attempts + 1
        try:
            await join.apply(self._directory, endpoint, endpoint.address([member]), self._name, member, enlist)
        except (Unavailable, OutcomeUnknown, Denied) as error:
            self._joining = False
            return f"{member}: {error}"
        return None

    @contextlib.asynccontextmanager
    async def _proved(self, peer: Address) -> AsyncIterator[tuple[Channel, PeerStatus]]:
        with contextlib.closing(await tls.dial(peer, tls.client_context(None))) as link:
            await handshake.greet(link, handshake.Hello())
            channel = Channel(link)
            async with running(channel.run(refuse_requests)):
                yield channel, await prove(channel, self._static_cluster)

    def _note(self, waiting_for: str) -> None:
        if waiting_for != self.waiting_for:
            self.waiting_for = waiting_for
            logger.info("waiting for the peers", cause=waiting_for)

    async def _attend_peer(self, binding: str, link: Link) -> None:
        verifier = SecretVerifier(
            self._static_cluster, binding, lambda: (None if self._joining else f"{self._run}.{self._attempts}", False)
        )

        async def answer(request: requests.AnyRequest) -> object:
            if isinstance(request, Challenge | Prove):
                return verifier.answer(request)
            raise Unavailable("it has no cluster yet")

        if await handshake.receive(link, handshake.accept_anyone):
            await Channel(link, max_open=1).run(partial(dispatch.answer, answer))

    async def _serve_local(self, stoppable: bool, link: Link) -> None:
        async def answer(request: requests.AnyRequest) -> object:
            detail = f"this node is waiting for {self.waiting_for}"
            if isinstance(request, requests.GetStatus):
                name = self._name or bootstrap.default_name()
                node = LocalNode("", name, None, os.getpid(), nodes.MANAGER, nodes.NodeState.JOINING, VERSION)
                return Status(node, None, None, None, 0, False, [HealthCheck("peers", False, detail)])
            if isinstance(request, requests.StopNode) and stoppable:
                self._stopped.set()
                return os.getpid()
            raise Unavailable(detail)

        if await handshake.receive(link, handshake.accept_anyone):
            await Channel(link).run(partial(dispatch.answer, answer))
