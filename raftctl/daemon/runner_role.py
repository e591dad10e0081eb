"""A node as a runner: one link to a gateway, a port that shows it can be reached, and a socket that reads."""

import asyncio
import contextlib
import os
from functools import partial
from random import Random

from statemachine.client.rpc.connection import await_trouble
from statemachine.kernel.errors import Error
from statemachine.model.cluster import nodes
from statemachine.node.certificates import Keyring
from statemachine.node.gateway_link import Uplink
from statemachine.node.heartbeat import Presence
from statemachine.node.local import Site, disk_check
from statemachine.protocol import dispatch, handshake
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.rpc import refuse_unread
from statemachine.protocol.types import HealthCheck, LocalNode, Status
from statemachine.replica.api.connection_limits import ConnectionLimits
from statemachine.replica.api.status import LocalCheck, readiness, run_checks
from statemachine.runtime.concurrency import race, running
from statemachine.version import VERSION
from transports import tls, unix
from transports.address import Address
from transports.channel import Channel
from transports.link import Link

_STATUS_PATIENCE = 2.0
_LAST_WORDS = 0.1
"""When a local client's manager is lost, it hears why. Then its link is closed too, so that it dials again."""


class Outpost:
    """`handler` answers what is for this node's own runner."""

    def __init__(self, site: Site, presence: Presence, handler: dispatch.Handler) -> None:
        self._site, self._presence, self._handler = site, presence, handler
        node = site.node
        self.keyring = Keyring(site.directory, node)
        self._limits = ConnectionLimits(node.name, cost=2)  # Each local client gets a link of its own to a manager.
        self.uplink = Uplink(
            node.id, node.incarnation, node.managers, node.dialled, self.keyring.dial, Random(), lambda: site.instance
        )
        self.local_checks: list[LocalCheck] = [self.keyring.check, partial(disk_check, site.directory)]

    async def run(self) -> None:
        keyring = self.keyring
        with self._site.local_socket() as local:
            await race(
                self._stay_linked(),
                keyring.keep_fresh(lambda request: keyring.petition(self.uplink.addresses(), request)),
                tls.serve(self._site.endpoint.socket, keyring.server_context, self._attend_remote),
                unix.serve(local, self._attend_local),
            )

    async def status(self) -> Status:
        node, posting = self._site.node, self._presence.posting
        cluster, answering = await self._ask_cluster()
        state = posting.state if posting else nodes.NodeState.JOINING
        gateway = self.uplink.gateway
        checks = [
            answering,
            *(check for check in (cluster.checks if cluster else ()) if check.name == "quorum"),
            HealthCheck("gateway", bool(gateway), f"linked to {gateway.address}" if gateway else self.uplink.trouble),
            readiness(state, self._presence.trouble),
            *await run_checks(self.local_checks),
        ]
        local = LocalNode(node.id, node.name, str(node.address), os.getpid(), nodes.RUNNER, state, VERSION)
        raft = (cluster.leader, cluster.term, cluster.applied_index) if cluster else (None, None, None)
        return Status(local, *raft, cluster.failure_tolerance if cluster else 0, all(c.ok for c in checks), checks)

    async def _stay_linked(self) -> None:
        await self.keyring.usable.wait()
        await self.uplink.run()

    async def _ask_cluster(self) -> tuple[Status | None, HealthCheck]:
        try:
            async with asyncio.timeout(_STATUS_PATIENCE), contextlib.AsyncExitStack() as stack:
                address, channel = await self._open_reader(stack, handshake.OPERATOR)
                status = await requests.ask(channel, requests.GetStatus())
                return status, HealthCheck("cluster", True, f"{address} answers")
        except (Error, TimeoutError) as error:
            return None, HealthCheck("cluster", False, str(error) or f"{self.uplink.addresses()[0]} does not answer")

    async def _open_reader(self, stack: contextlib.AsyncExitStack, purpose: str) -> tuple[Address, Channel]:
        _, address, link = await self.uplink.open_reader(purpose)
        stack.callback(link.close)
        channel = Channel(link)
        await stack.enter_async_context(running(channel.run(refuse_unread)))
        return address, channel

    async def _attend_local(self, link: Link) -> None:
        upstream: Channel | None = None
        loop, dialling = asyncio.get_running_loop(), asyncio.Lock()

        async def admit(hello: handshake.Hello) -> handshake.Welcome:
            self._limits.admit(link, hello.purpose)
            return await handshake.welcome_anyone(hello)

        async def answer(purpose: str, request: requests.AnyRequest) -> object:
            nonlocal upstream
            if isinstance(request, requests.GetStatus):
                return await self.status()
            if isinstance(request, requests.StopNode | requests.DrainNode):
                return await self._handler(request)
            async with dialling:
                if upstream is None:
                    _, upstream = await self._open_reader(stack, purpose)
                    upstream.link.closed.add_done_callback(lambda _: loop.call_later(_LAST_WORDS, link.close))
                    await stack.enter_async_context(running(await_trouble(upstream)))
            return await requests.ask(upstream, request)

        if hello := await handshake.receive(link, admit):
            async with contextlib.AsyncExitStack() as stack:
                await Channel(link).run(partial(dispatch.answer, partial(answer, hello.purpose)))

    async def _attend_remote(self, link: Link) -> None:
        is_manager = link.peer is not None and link.peer.role == nodes.MANAGER

        async def welcome(_: handshake.Hello) -> handshake.Welcome:
            return handshake.Welcome(b"", instance=self._site.instance if is_manager else None)

        hello = await handshake.receive(link, welcome)
        if hello and hello.callback and link.peer and is_manager:
            self.uplink.learn(nodes.id_of(link.peer.name), hello.callback)
        if hello:
            with contextlib.suppress(TimeoutError):  # Closing first could discard the welcome.
                async with asyncio.timeout(handshake.TIMEOUT):
                    await link.wait_closed()
