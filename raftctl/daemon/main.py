"""Wires a node's role to its runner, runs both, and stops them in order."""

import asyncio
import contextlib
import os
import resource
import signal
from collections.abc import Awaitable, Callable
from functools import partial

from loguru import logger

from raftctl.daemon import apps, logs, setup
from raftctl.daemon.agent import Workshop
from raftctl.daemon.config import Options, Orders, Progress, Ready, Serving, Unreachable
from raftctl.daemon.roles import Duty
from raftctl.daemon.runner_role import Outpost
from raftctl.runner import layout, orphans
from raftctl.runner.launcher import own_user
from raftctl.runner.spawner import Spawner
from raftctl.runner.state import Ledger
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import Connection
from statemachine.kernel.app import App
from statemachine.kernel.errors import Denied, Duplicate, Error, Removed
from statemachine.model.cluster.heartbeats import Offer
from statemachine.node.directory import DataDirectory
from statemachine.node.heartbeat import Claimant, Presence
from statemachine.node.local import Site
from statemachine.node.startup import open_site
from statemachine.protocol import dispatch
from statemachine.protocol.requests import cluster as requests
from statemachine.runtime.concurrency import Signal, off_loop, race, running
from statemachine.version import VERSION

Tell = Callable[[Progress], None]


async def serve(orders: Orders, tell: Tell, *, foreground: bool) -> None:
    """Run a node until it is told to stop. Raises why it could not start, or go on."""
    directory = DataDirectory(orders.data_dir)

    def start_log() -> None:
        """Not before the node exists, or is waiting to: a failed join leaves nothing behind."""
        logs.configure(None if foreground else directory.log)

    def on_forming() -> None:
        start_log()
        tell(Serving())

    def remember() -> None:
        directory.set_last_error("")
        apps.remember(directory, orders.app)
        setup.remember_options(directory, options)

    async def on_serving() -> None:
        await off_loop(remember)
        tell(Serving())

    with directory.locked(), contextlib.ExitStack() as resources:
        try:
            with directory.noting_errors():
                loaded = apps.load(directory, orders.app)
                options, scrapes = resources.enter_context(setup.options(directory, orders.options))
                async with open_site(directory, setup.plan(orders, loaded, on_forming)) as site:
                    start_log()
                    layout.require_known(directory)
                    ledger = resources.enter_context(contextlib.closing(Ledger(directory.path / "tasks.db")))
                    spawner = resources.enter_context(contextlib.closing(Spawner()))
                    _allow_many_descriptors()
                    daemon = Daemon(site, loaded, options, ledger, spawner)
                    async with contextlib.AsyncExitStack() as extras:
                        if scrapes:
                            from raftctl.api import metrics

                            await extras.enter_async_context(
                                metrics.serving(scrapes, daemon.duty, daemon.workshop.runner)
                            )
                        await daemon.run(on_serving, tell)
        except Error as error:
            if not foreground and directory.log.exists():
                start_log()
                logger.error("stopped", cause=str(error))
            raise


class Daemon:
    def __init__(self, site: Site, apps: tuple[App, ...], options: Options, ledger: Ledger, spawner: Spawner) -> None:
        self._site = site
        self.duty = Duty(site, apps, lambda: Outpost(site, self._presence, self._answer))
        self._caller = Caller(partial(Connection, self.duty.open_link, answer=partial(dispatch.answer, self._answer)))
        labels = tuple(sorted((options.labels or {}).items()))
        offer = Offer(site.address, VERSION, setup.capacity(options), labels, user=own_user())
        claimant = Claimant(lambda: site.instance, self._accept)
        self._presence: Presence = Presence(self._caller, offer, self.duty.follow, self.duty.give_up_gateway, claimant)
        self.workshop = Workshop(site, options, self._caller, ledger, spawner)
        self.duty.local_checks += self.workshop.checks
        self._stopping, self._accepted = asyncio.Event(), Signal()
        self._kill_tasks = False

    async def run(self, on_serving: Callable[[], Awaitable[None]], tell: Tell) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        node = self._site.node
        logger.info("starting", node=node.name, id=node.id, role=node.role, address=str(node.address), version=VERSION)
        try:
            await race(self.duty.run(), self._work(), self._stay_until_stopped(on_serving, tell))
        except (Removed, Duplicate):
            await orphans.clear_out(self._site.directory)  # The cluster has given them up.
            raise
        finally:
            await self._caller.close()
        if self._kill_tasks:
            await orphans.clear_out(self._site.directory)
        logger.info("stopped")

    async def _work(self) -> None:
        """A directory that may be a second copy touches no task until the cluster has accepted it."""
        await self._accepted.until(lambda: self._site.instance.in_place)
        await self.workshop.run()

    async def _accept(self, generation: int | None) -> None:
        if self._site.has_moved and not self._site.instance.in_place:
            await self.workshop.give_up_inherited_tasks()
        self._site.accept_instance(generation)
        self._accepted.fire()
        recording = self._caller.spawn(self._record_acceptance)
        if self._site.has_moved and not self.workshop.has_inherited_leases:
            await recording  # Or after a crash, the next start would give up the tasks that this one is given.

    async def _record_acceptance(self) -> None:
        """Not while inherited leases are left to lapse: after a crash, the next start must leave them too."""
        with contextlib.suppress(Error):
            await self.workshop.await_inherited_leases()
            await self._site.record_acceptance()

    async def _stay_until_stopped(self, on_serving: Callable[[], Awaitable[None]], tell: Tell) -> None:
        await self.duty.await_serving()
        await on_serving()
        async with running(self._announce(tell)):
            await race(self._presence.run(), self._await_stop())
        logger.info("stopping")
        if not self._kill_tasks:
            await self.workshop.leave_tasks_running()
        await self._presence.announce_stop()
        if self._kill_tasks:
            await self.workshop.end_tasks()
        await self.duty.step_aside()

    async def _await_stop(self) -> None:
        await self._stopping.wait()

    async def _announce(self, tell: Tell) -> None:
        if trouble := await self._presence.await_verdict():
            tell(Unreachable(trouble))
        else:
            await self.duty.await_place()
            await self.workshop.await_ports()
            tell(Ready())

    async def _answer(self, request: requests.AnyRequest) -> object:
        if isinstance(request, requests.FromNodesFiles):
            return await self.workshop.answer(request)
        match request:
            case requests.DrainNode():
                await self._caller.request(requests.DrainMe(request.patience))
                return None
            case requests.StopNode():
                self._kill_tasks |= request.kill_tasks
                self._stopping.set()
                return os.getpid()
        raise Denied("this request is not for a runner")


def _allow_many_descriptors() -> None:
    """Each running task takes one. The spawner has started already, so tasks keep the usual limit."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
