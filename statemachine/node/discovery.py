"""Forms or joins a cluster from a static list of peers and a shared secret, without a join code.

An empty node polls its peers. If any of them is a member of a cluster, the node joins through that peer. Only the first
peer in the list ever bootstraps a cluster, and only when every peer has answered in two rounds in a row that it is
empty, with no restart or attempt to join in between. So there was a moment between the two rounds at which no cluster
existed, and two clusters can never form.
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
from statemachine.node.endpoint import Endpoint, local_socket
from statemachine.protocol import dispatch, handshake
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.requests.admission import Admission, Challenge, JoinBySecret, PeerStatus, Prove, Subject
from statemachine.protocol.rpc import client_channel
from statemachine.protocol.types import HealthCheck, LocalNode, Status
from statemachine.replica.shared_secret import SecretVerifier, StaticCluster, prove
from statemachine.runtime.concurrency import race, running
from statemachine.runtime.logs import logger
from statemachine.version import VERSION
from transports import certificates, tls, unix
from transports.address import Address
from transports.channel import Channel
from transports.link import Link

_ROUND_PAUSE = 0.25
_ASK_TIMEOUT = 3.0
_ENROL_TIMEOUT = 10.0


class Discovery:
    """An empty node's search for its cluster. Meanwhile it answers its peers' polls and local status requests."""

    def __init__(
        self,
        directory: DataDirectory,
        endpoint: Endpoint,
        static_cluster: StaticCluster,
        name: str | None,
        apps: tuple[str, ...],
    ) -> None:
        self._directory, self._endpoint, self._static_cluster = directory, endpoint, static_cluster
        self._name, self._apps = name, apps
        self._run_id = secrets.token_hex(8)
        self._attempts = 0
        self._joining = False
        self._stopped = asyncio.Event()
        self.waiting_for = "the first answers from its peers"

    async def join_or_bootstrap(self, *, stoppable: bool) -> Endpoint | None:
        """Join the peers' cluster and return None, or return the endpoint with which to bootstrap it.

        With `stoppable`, a local stop request ends the wait with `Halted`.
        """
        key = certificates.new_key()
        serve_peer = partial(self._serve_peer, certificates.key_fingerprint(key))
        with local_socket(self._directory) as local:
            async with (
                running(tls.serve(self._endpoint.socket, tls.unauthenticated_context(key), serve_peer)),
                running(unix.serve(local, partial(self._serve_local, stoppable))),
            ):
                return await race(self._poll_peers(), self._await_stop())

    async def _await_stop(self) -> None:
        await self._stopped.wait()
        await asyncio.sleep(0.1)  # Let the answer to the stop request be sent first.
        raise Halted("this node was stopped while it waited for its peers")

    async def _poll_peers(self) -> Endpoint | None:
        peers, previous = self._static_cluster.peers, None
        while True:
            answers = dict(zip(peers, await asyncio.gather(*map(self._request_status, peers)), strict=True))
            statuses = {peer: answer for peer, answer in answers.items() if not isinstance(answer, str)}
            empty = {peer: status.empty_as for peer, status in statuses.items() if status.empty_as}
            own = [peer for peer, mark in empty.items() if mark.startswith(self._run_id)]
            members = [peer for peer, status in statuses.items() if status.is_member]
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
                errors += self._disagreements(statuses)
                if empty == previous and not errors:
                    return endpoint
            self._set_waiting_for("; ".join(errors) or f"{peers[0]} to bootstrap the cluster")
            previous = empty
            await asyncio.sleep(_ROUND_PAUSE)

    def _disagreements(self, statuses: dict[Address, PeerStatus]) -> list[str]:
        """Name the peers that were given a different list. They might expect another node to bootstrap."""
        mine = [str(peer) for peer in self._static_cluster.peers]
        return [f"{peer}: it has another list of peers" for peer, status in statuses.items() if status.peers != mine]

    async def _request_status(self, peer: Address) -> PeerStatus | str:
        """Return a peer's status, or the reason why it could not be had."""
        try:
            async with asyncio.timeout(_ASK_TIMEOUT), self._authenticated_channel(peer) as (_, status):
                return status
        except (Error, OSError) as error:
            return tls.why_unreachable(error)

    async def _join(self, endpoint: Endpoint, member: Address) -> str | None:
        """Try to join through `member`. Return None on success, or the reason for a failure that is worth retrying."""

        async def enrol(_key: bytes, join_request: JoinRequest, subject: Subject) -> Admission:
            try:
                async with asyncio.timeout(_ENROL_TIMEOUT), self._authenticated_channel(member) as (channel, _):
                    return await requests.ask(channel, JoinBySecret(join_request, subject, self._apps, VERSION))
            except OSError as error:
                raise OutcomeUnknown(tls.why_unreachable(error)) from None

        self._joining, self._attempts = True, self._attempts + 1
        try:
            await join.enrol_and_set_up(
                self._directory, endpoint, endpoint.address([member]), self._name, member, enrol
            )
        except (Unavailable, OutcomeUnknown, Denied) as error:
            self._joining = False
            return f"{member}: {error}"
        return None

    @contextlib.asynccontextmanager
    async def _authenticated_channel(self, peer: Address) -> AsyncIterator[tuple[Channel, PeerStatus]]:
        """Open a channel to a peer, on which both sides have proved that they know the secret."""
        with contextlib.closing(await tls.dial(peer, tls.client_context(None))) as link:
            await handshake.greet(link, handshake.Hello())
            async with client_channel(link) as channel:
                yield channel, await prove(channel, self._static_cluster)

    def _set_waiting_for(self, waiting_for: str) -> None:
        if waiting_for != self.waiting_for:
            self.waiting_for = waiting_for
            logger.info("waiting for the peers", cause=waiting_for)

    async def _serve_peer(self, binding: str, link: Link) -> None:
        verifier = SecretVerifier(
            self._static_cluster,
            binding,
            lambda: (None if self._joining else f"{self._run_id}.{self._attempts}", False),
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
