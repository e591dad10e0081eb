"""A node as a runner: one link to a gateway, a port that shows it can be reached, and a socket that reads."""

import asyncio
import contextlib
import os
from functools import partial
from random import Random

from statemachine.client.rpc.connection import await_error
from statemachine.kernel.errors import Error
from statemachine.model.cluster import nodes
from statemachine.node.certificates import NodeCertificates
from statemachine.node.gateway_link import GatewayLink
from statemachine.node.heartbeat import Heartbeat
from statemachine.node.local import NodeContext, disk_check
from statemachine.protocol import dispatch, handshake
from statemachine.protocol.requests import cluster as requests
from statemachine.protocol.rpc import refuse_requests
from statemachine.protocol.types import HealthCheck, LocalNode, Status
from statemachine.replica.api.connection_limits import ConnectionLimits
from statemachine.replica.api.status import LocalCheck, readiness, run_checks
from statemachine.runtime.concurrency import race, running
from statemachine.version import VERSION
from transports import tls, unix
from transports.address import Address
from transports.channel import Channel
from transports.link import Link

_STATUS_TIMEOUT = 2.0
_LAST_WORDS = 0.1
"""When a local client's manager is lost, it hears why. Then its link is closed too, so that it dials again."""


class RunnerRole:
    """`handler` answers what is for this node's own runner."""

    def __init__(self, site: NodeContext, heartbeater: Heartbeat, handler: dispatch.Handler) -> None:
        self._site, self._heartbeater, self._handler = site, heartbeater, handler
        node = site.node
        self.node_certificates = NodeCertificates(site.directory, node)
        self._limits = ConnectionLimits(node.name, cost=2)  # Each local client gets a link of its own to a manager.
        self.gateway_link = GatewayLink(
            node.id,
            node.incarnation,
            node.managers,
            node.dialled,
            self.node_certificates.dial,
            Random(),
            lambda: site.instance,
        )
        self.local_checks: list[LocalCheck] = [self.node_certificates.check, partial(disk_check, site.directory)]

    async def run(self) -> None:
        node_certificates = self.node_certificates
        with self._site.local_socket() as local:
            await race(
                self._stay_linked(),
                node_certificates.renew_periodically(
                    lambda request: node_certificates.request_from_managers(self.gateway_link.addresses(), request)
                ),
                tls.serve(self._site.endpoint.socket, node_certificates.server_context, self._serve_remote),
                unix.serve(local, self._serve_local),
            )

    async def status(self) -> Status:
        node, node_assignment = self._site.node, self._heartbeater.node_assignment
        cluster, answering = await self._ask_cluster()
        state = node_assignment.state if node_assignment else nodes.NodeState.JOINING
        gateway = self.gateway_link.gateway
        checks = [
            answering,
            *(check for check in (cluster.checks if cluster else ()) if check.name == "quorum"),
            HealthCheck(
                "gateway", bool(gateway), f"linked to {gateway.address}" if gateway else self.gateway_link.error
            ),
            readiness(state, self._heartbeater.error),
            *await run_checks(self.local_checks),
        ]
        local = LocalNode(node.id, node.name, str(node.address), os.getpid(), nodes.RUNNER, state, VERSION)
        raft = (cluster.leader, cluster.term, cluster.applied_index) if cluster else (None, None, None)
        return Status(local, *raft, cluster.failure_tolerance if cluster else 0, all(c.ok for c in checks), checks)

    async def _stay_linked(self) -> None:
        await self.node_certificates.usable.wait()
        await self.gateway_link.run()

    async def _ask_cluster(self) -> tuple[Status | None, HealthCheck]:
        try:
            async with asyncio.timeout(_STATUS_TIMEOUT), contextlib.AsyncExitStack() as stack:
                address, channel = await self._open_reader(stack, handshake.OPERATOR)
                status = await requests.ask(channel, requests.GetStatus())
                return status, HealthCheck("cluster", True, f"{address} answers")
        except (Error, TimeoutError) as error:
            return None, HealthCheck(
                "cluster", False, str(error) or f"{self.gateway_link.addresses()[0]} does not answer"
            )

    async def _open_reader(self, stack: contextlib.AsyncExitStack, purpose: str) -> tuple[Address, Channel]:
        _, address, link = await self.gateway_link.open_reader(purpose)
        stack.callback(link.close)
        channel = Channel(link)
        await stack.enter_async_context(running(channel.run(refuse_requests)))
        return address, channel

    async def _serve_local(self, link: Link) -> None:
        upstream: Channel | None = None
        loop, dialling = asyncio.get_running_loop(), asyncio.Lock()

        async def admit(hello: handshake.Hello) -> handshake.Welcome:
            self._limits.admit(link, hello.purpose)
            return await handshake.accept_anyone(hello)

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
                    await stack.enter_async_context(running(await_error(upstream)))
            return await requests.ask(upstream, request)

        if hello := await handshake.receive(link, admit):
            async with contextlib.AsyncExitStack() as stack:
                await Channel(link).run(partial(dispatch.answer, partial(answer, hello.purpose)))

    async def _serve_remote(self, link: Link) -> None:
        is_manager = link.peer is not None and link.peer.role == nodes.MANAGER

        async def welcome(_: handshake.Hello) -> handshake.Welcome:
            return handshake.Welcome(b"", instance=self._site.instance if is_manager else None)

        hello = await handshake.receive(link, welcome)
        if hello and hello.callback and link.peer and is_manager:
            self.gateway_link.learn(nodes.id_of(link.peer.name), hello.callback)
        if hello:
            with contextlib.suppress(TimeoutError):  # Closing first could discard the welcome.
                async with asyncio.timeout(handshake.TIMEOUT):
                    await link.wait_closed()
