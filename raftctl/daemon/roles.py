"""Serves as a manager or as a runner, and changes from one to the other in place."""

from collections.abc import Callable

from loguru import logger

from raftctl.daemon.runner_role import Outpost
from statemachine.client.rpc.connection import welcomed
from statemachine.kernel.app import App
from statemachine.kernel.errors import Demoted, Unavailable
from statemachine.model.cluster import nodes
from statemachine.node.heartbeat import GOODBYE
from statemachine.node.local import Site
from statemachine.node.server import Server, open_server
from statemachine.protocol.requests.cluster import Posting
from statemachine.protocol.types import HealthCheck, Status
from statemachine.replica.member import Member
from statemachine.runtime.concurrency import Signal, race
from transports.link import Link


class Duty:
    def __init__(self, site: Site, apps: tuple[App, ...], make_outpost: Callable[[], Outpost]) -> None:
        self._site, self._apps, self._make_outpost = site, apps, make_outpost
        self._promotion: Posting | None = None
        self._changed = Signal()
        self.post: Server | Outpost | None = None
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
        if isinstance(self.post, Outpost):
            return await self.post.uplink.open_link()
        assert self.member is not None
        return await welcomed(self.member.gateway.dial_in_memory, self._site.node.id)

    async def status(self) -> Status:
        if self.post is None:
            raise Unavailable("this node is loading its state")
        return await (self.post.member.health.status() if isinstance(self.post, Server) else self.post.status())

    async def follow(self, posting: Posting) -> None:
        await self._site.note(posting)
        if isinstance(self.post, Outpost):
            self.post.uplink.follow(posting)
            if posting.promotes(self._site.node.tenure):
                self._promotion = posting
                self._changed.fire()

    def give_up_gateway(self, silent_since: float) -> None:
        if isinstance(self.post, Outpost):
            self.post.uplink.give_up(silent_since)

    async def await_place(self) -> None:
        """Wait until a manager votes. One that finds it was demoted has no more to wait for."""
        if member := self.member:
            await race(member.await_place(), self._changed.wait(lambda: self.member is not member))

    async def step_aside(self) -> None:
        if self.member:
            await self.member.step_aside(GOODBYE)

    async def _manage(self) -> None:
        async with open_server(self._site, self._apps) as server:
            server.member.health.local_checks += self.local_checks
            server.member.proposer.on_commit += self.on_commit
            await self._serve(server)

    async def _run_tasks_only(self) -> None:
        outpost = self._make_outpost()
        outpost.local_checks += self.local_checks
        await race(self._serve(outpost), self._take_promotion())

    async def _take_promotion(self) -> None:
        """The node goes on as a runner while its disk is slow, or too full for a log."""
        await self._changed.until(lambda: self._promotion)
        assert self._promotion is not None
        await self._site.promote(self._promotion.tenure)

    async def _serve(self, post: Server | Outpost) -> None:
        self.post = post
        self._changed.fire()
        await post.run()
