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
from raftctl.daemon.agent import Agent
from raftctl.daemon.config import DaemonConfig, Options, Progress, Ready, Serving, Unreachable
from raftctl.daemon.roles import RoleManager
from raftctl.daemon.runner_role import RunnerRole
from raftctl.runner import layout, orphans
from raftctl.runner.launcher import own_user
from raftctl.runner.spawner import Spawner
from raftctl.runner.state import StateStore
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import Connection
from statemachine.kernel.app import App
from statemachine.kernel.errors import Denied, Duplicate, Error, Removed
from statemachine.model.cluster.heartbeats import NodeDescription
from statemachine.node.directory import DataDirectory
from statemachine.node.heartbeat import Heartbeat, IdentityClaim
from statemachine.node.local import NodeContext
from statemachine.node.startup import open_node
from statemachine.protocol import dispatch
from statemachine.protocol.requests import cluster as requests
from statemachine.runtime.concurrency import Signal, off_loop, race, running
from statemachine.version import VERSION

Tell = Callable[[Progress], None]


async def serve(orders: DaemonConfig, tell: Tell, *, foreground: bool) -> None:
    """Run a node until it is told to stop. Raises why it could not start, or go on."""
    directory = DataDirectory(orders.data_dir)

    def start_log() -> None:
        """Not before the node exists, or is waiting to: a failed join leaves nothing behind."""
        logs.configure(None if foreground else directory.log)

    def on_discovery() -> None:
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
            with directory.recording_errors():
                loaded = apps.load(directory, orders.app)
                options, scrapes = resources.enter_context(setup.options(directory, orders.options))
                async with open_node(directory, setup.plan(orders, loaded, on_discovery)) as site:
                    start_log()
                    layout.require_known(directory)
                    ledger = resources.enter_context(contextlib.closing(StateStore(directory.path / "tasks.db")))
                    spawner = resources.enter_context(contextlib.closing(Spawner()))
                    _allow_many_descriptors()
                    daemon = Daemon(site, loaded, options, ledger, spawner)
                    async with contextlib.AsyncExitStack() as extras:
                        if scrapes:
                            from raftctl.api import metrics

                            await extras.enter_async_context(
                                metrics.serving(scrapes, daemon.role_manager, daemon.agent.runner)
                            )
                        await daemon.run(on_serving, tell)
        except Error as error:
            if not foreground and directory.log.exists():
                start_log()
                logger.error("stopped", cause=str(error))
            raise


class Daemon:
    def __init__(
        self, site: NodeContext, apps: tuple[App, ...], options: Options, ledger: StateStore, spawner: Spawner
    ) -> None:
        self._site = site
        self.role_manager = RoleManager(site, apps, lambda: RunnerRole(site, self._heartbeater, self._answer))
        self._caller = Caller(
            partial(Connection, self.role_manager.open_link, answer=partial(dispatch.answer, self._answer))
        )
        labels = tuple(sorted((options.labels or {}).items()))
        description = NodeDescription(site.address, VERSION, setup.capacity(options), labels, user=own_user())
        claimant = IdentityClaim(lambda: site.instance, self._accept)
        self._heartbeater: Heartbeat = Heartbeat(
            self._caller, description, self.role_manager.follow, self.role_manager.give_up_gateway, claimant
        )
        self.agent = Agent(site, options, self._caller, ledger, spawner)
        self.role_manager.local_checks += self.agent.checks
        self._stopping, self._accepted = asyncio.Event(), Signal()
        self._kill_tasks = False

    async def run(self, on_serving: Callable[[], Awaitable[None]], tell: Tell) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        node = self._site.node
        logger.info("starting", node=node.name, id=node.id, role=node.role, address=str(node.address), version=VERSION)
        try:
            await race(self.role_manager.run(), self._work(), self._stay_until_stopped(on_serving, tell))
        except (Removed, Duplicate):
            await orphans.tear_down_node(self._site.directory)  # The cluster has given them up.
            raise
        finally:
            await self._caller.close()
        if self._kill_tasks:
            await orphans.tear_down_node(self._site.directory)
        logger.info("stopped")

    async def _work(self) -> None:
        """A directory that may be a second copy touches no task until the cluster has accepted it."""
        await self._accepted.until(lambda: self._site.instance.in_place)
        await self.agent.run()

    async def _accept(self, generation: int | None) -> None:
        if self._site.has_moved and not self._site.instance.in_place:
            await self.agent.give_up_inherited_tasks()
        self._site.accept_instance(generation)
        self._accepted.fire()
        recording = self._caller.spawn(self._record_acceptance)
        if self._site.has_moved and not self.agent.has_inherited_leases:
            await recording  # Or after a crash, the next start would give up the tasks that this one is given.

    async def _record_acceptance(self) -> None:
        """Not while inherited leases are left to lapse: after a crash, the next start must leave them too."""
        with contextlib.suppress(Error):
            await self.agent.await_inherited_leases()
            await self._site.record_acceptance()

    async def _stay_until_stopped(self, on_serving: Callable[[], Awaitable[None]], tell: Tell) -> None:
        await self.role_manager.await_serving()
        await on_serving()
        async with running(self._announce(tell)):
            await race(self._heartbeater.run(), self._await_stop())
        logger.info("stopping")
        if not self._kill_tasks:
            await self.agent.leave_tasks_running()
        await self._heartbeater.announce_stop()
        if self._kill_tasks:
            await self.agent.end_tasks()
        await self.role_manager.prepare_shutdown()

    async def _await_stop(self) -> None:
        await self._stopping.wait()

    async def _announce(self, tell: Tell) -> None:
        if error := await self._heartbeater.await_registration():
            tell(Unreachable(error))
        else:
            await self.role_manager.await_voting()
            await self.agent.await_ports()
            tell(Ready())

    async def _answer(self, request: requests.AnyRequest) -> object:
        if isinstance(request, requests.ForNodeFiles):
            return await self.agent.answer(request)
        match request:
            case requests.DrainNode():
                await self._caller.request(requests.DrainSelf(request.timeout))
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
