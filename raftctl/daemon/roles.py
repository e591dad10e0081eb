"""Serves as a manager or as a runner, and changes from one to the other in place."""

from collections.abc import Callable

from loguru import logger

from raftctl.daemon.runner_role import RunnerRole
from statemachine.client.rpc.connection import dial_and_greet
from statemachine.kernel.app import App
from statemachine.kernel.errors import Demoted, Unavailable
from statemachine.model.cluster import nodes
from statemachine.node.heartbeat import SHUTDOWN_TIMEOUT
from statemachine.node.local import NodeContext
from statemachine.node.server import Server, open_server
from statemachine.protocol.requests.cluster import NodeAssignment
from statemachine.protocol.types import HealthCheck, Status
from statemachine.replica.member import Member
from statemachine.runtime.concurrency import Signal, race
from transports.link import Link


class RoleManager:
    def __init__(self, site: NodeContext, apps: tuple[App, ...], make_runner_role: Callable[[], RunnerRole]) -> None:
        self._site, self._apps, self._make_runner_role = site, apps, make_runner_role
        self._promotion: NodeAssignment | None = None
        self._changed = Signal()
        self.post: Server | RunnerRole | None = None
        """None while the role is being taken up."""
        self.local_checks: list[Callable[[], HealthCheck]] = []
        self.on_commit: list[Callable[[float], None]] = []

    @property
    def member(self) -> Member | None:
        return self.post.member if isinstance(self.post, Server) else None

    async def run(self) -> None:
        while True:
            try:
                await (self._manage() if self._site.node.role == nodes.MANAGER else self._run_tasks_only())
            except Demoted:
                self.post = None
                await self._site.demote()
            finally:
                self.post = self._promotion = None
            logger.info("this node changed role", role=self._site.node.role)

    async def await_serving(self) -> None:
        await self._changed.until(lambda: self.post)

    async def open_link(self) -> Link:
        """For this node's runner. It speaks the same protocol to its own gateway as to another's."""
        await self.await_serving()
        if isinstance(self.post, RunnerRole):
            return await self.post.gateway_link.open_link()
        assert self.member is not None
        return await dial_and_greet(self.member.gateway.dial_in_memory, self._site.node.id)

    async def status(self) -> Status:
        if self.post is None:
            raise Unavailable("this node is loading its state")
        return await (
            self.post.member.status_reporter.status() if isinstance(self.post, Server) else self.post.status()
        )

    async def follow(self, node_assignment: NodeAssignment) -> None:
        await self._site.note(node_assignment)
        if isinstance(self.post, RunnerRole):
            self.post.gateway_link.follow(node_assignment)
            if node_assignment.promotes(self._site.node.tenure):
                self._promotion = node_assignment
                self._changed.fire()

    def give_up_gateway(self, silent_since: float) -> None:
        if isinstance(self.post, RunnerRole):
            self.post.gateway_link.give_up(silent_since)

    async def await_voting(self) -> None:
        """Wait until a manager votes. One that finds it was demoted has no more to wait for."""
        if member := self.member:
            await race(member.await_voting(), self._changed.wait(lambda: self.member is not member))

    async def prepare_shutdown(self) -> None:
        if self.member:
            await self.member.prepare_shutdown(SHUTDOWN_TIMEOUT)

    async def _manage(self) -> None:
        async with open_server(self._site, self._apps) as server:
            server.member.status_reporter.local_checks += self.local_checks
            server.member.proposer.on_commit += self.on_commit
            await self._serve(server)

    async def _run_tasks_only(self) -> None:
        runner_role = self._make_runner_role()
        runner_role.local_checks += self.local_checks
        await race(self._serve(runner_role), self._take_promotion())

    async def _take_promotion(self) -> None:
        """The node goes on as a runner while its disk is slow, or too full for a log."""
        await self._changed.until(lambda: self._promotion)
        assert self._promotion is not None
        await self._site.promote(self._promotion.tenure)

    async def _serve(self, post: Server | RunnerRole) -> None:
        self.post = post
        self._changed.fire()
        await post.run()
