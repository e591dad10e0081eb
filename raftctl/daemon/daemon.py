"""Wires a member to a runner, runs both, and stops them in order."""

import asyncio
import contextlib
import os
import resource
import signal
from collections.abc import Callable

from loguru import logger

from raftctl.daemon import apps, logs, setup
from raftctl.daemon.orders import Offer, Orders, Progress, Ready, Serving
from raftctl.runner.ledger import Ledger
from raftctl.runner.runner import Runner
from raftctl.runner.spawner import Spawner
from statemachine import files
from statemachine.client.caller import Caller
from statemachine.client.connection import Connection
from statemachine.client.presence import GOODBYE, Presence
from statemachine.concurrency import race, running
from statemachine.directory import DataDirectory
from statemachine.kernel.errors import Denied, Error, Removed
from statemachine.protocol import requests
from statemachine.replica.opening import open_node
from statemachine.replica.server import Server
from statemachine.version import VERSION
from transports.link import Link
from transports.memory import MemoryLink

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

    with directory.locked(), contextlib.ExitStack() as resources:
        try:
            with directory.noting_errors():
                async with open_node(directory, setup.plan(orders, directory, on_forming)) as server:
                    start_log()
                    directory.set_last_error("")
                    apps.remember(directory, orders.app)
                    offer = setup.remember_offer(directory, orders.offer)
                    ledger = resources.enter_context(contextlib.closing(Ledger(directory.path / "tasks.db")))
                    spawner = resources.enter_context(contextlib.closing(Spawner()))
                    _allow_many_descriptors()
                    await Daemon(directory, server, offer, ledger, spawner).run(tell)
        except Error as error:
            if not foreground and directory.log.exists():
                start_log()
                logger.error("stopped", cause=str(error))
            raise


class Daemon:
    def __init__(
        self, directory: DataDirectory, server: Server, offer: Offer, ledger: Ledger, spawner: Spawner
    ) -> None:
        self._server, self._member = server, server.member
        profile = server.member.profile
        self._connection = Connection(self._dial_own_gateway, runner=profile.id, handler=self._answer)
        self._caller = Caller(lambda: self._connection)
        self._presence = Presence(self._caller, profile.id, profile.address, setup.capacity(offer), offer.labels or {})
        directory.tasks.mkdir(mode=0o700, exist_ok=True)
        files.sync_directory(directory.path)
        self._runner = Runner(self._caller, profile.id, profile.name, directory.tasks, ledger, spawner)
        self._stopping = asyncio.Event()
        self._kill_tasks = False

    async def run(self, tell: Tell) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        profile = self._member.profile
        logger.info("starting", node=profile.name, id=profile.id, address=str(profile.address), version=VERSION)
        try:
            await race(self._runner.run(), self._serve(), self._stay_until_stopped(tell))
        finally:
            await self._caller.close()
        logger.info("stopped")

    async def _serve(self) -> None:
        try:
            await self._server.run()
        except Removed:
            await self._runner.stop_tasks()  # The cluster has given them up.
            raise

    async def _stay_until_stopped(self, tell: Tell) -> None:
        await race(self._presence.run(), self._announce(tell))
        logger.info("stopping")
        await self._presence.announce_stop()
        if self._kill_tasks:
            await self._runner.stop_tasks()
            await self._runner.await_reports(GOODBYE)
        await self._member.step_aside(GOODBYE)

    async def _announce(self, tell: Tell) -> None:
        """Tell how the start goes, and return when it is time to stop."""

        async def await_readiness() -> None:
            await self._presence.registered.wait()
            await self._member.await_place()
            tell(Ready())

        await self._connection.channel()
        tell(Serving())
        async with running(await_readiness()):
            await self._stopping.wait()

    async def _dial_own_gateway(self) -> Link:
        near, far = MemoryLink.pair()
        self._connection.spawn(lambda: self._member.gateway.attend_local(far))
        return near

    async def _answer(self, request: requests.AnyRequest) -> object:
        match request:
            case requests.ReadOutput():
                return await self._runner.read_output(request)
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
