"""Runs the front end for etcd's API as a child process, for as long as this node is a manager.

The daemon holds the listening socket, so clients wait in its backlog while a front end that has died is started again.
"""

import asyncio
import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
from functools import partial

from loguru import logger
from msgspec.structs import replace

from raftctl.daemon.roles import RoleManager
from raftctl.runner.spawner import inherited_environment
from raftctl.runner.supervisor import oom
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Conflict, Error, Invalid, Rejected
from statemachine.model.cluster import front_ends
from statemachine.model.cluster.front_ends import FrontEnds
from statemachine.model.kv import locks
from statemachine.node.endpoint import Endpoint
from statemachine.node.local import NodeContext
from statemachine.protocol.requests.runner_commands import runner_command
from statemachine.protocol.types import HealthCheck
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import Signal, off_loop, race, running
from transports.address import ListenUrl, is_wildcard

_START_TIMEOUT = 30.0
_STEADY_AFTER = 10.0
_UPGRADE_POLL = 5.0
_MAX_LOGGED = 16 * 2**10


def check_url(given: ListenUrl, remembered: ListenUrl | None) -> ListenUrl:
    """Check that etcd's API can be served at a URL, and return it with its port, which port 0 picks or recalls."""
    if not all(map(importlib.util.find_spec, ("hpack", "google"))) or not importlib.util.find_spec("google.protobuf"):
        advice = "Run `pip install 'raftctl[etcd]'`, or start the node with `--etcd ''` to serve no etcd API."
        raise Invalid(f"--etcd needs more packages.\n{advice}", code="extra_missing")
    address = replace(given.address, port=given.address.port or (remembered.address.port if remembered else 0))
    endpoint = Endpoint.bind(address, None, option="--etcd")
    endpoint.socket.close()
    return replace(given, address=endpoint.listen)


class EtcdFrontEnd:
    """Keeps the front end running at `url`, and tells the cluster where it serves. With None, it serves nowhere."""

    def __init__(self, url: ListenUrl | None, context: NodeContext, roles: RoleManager, caller: Caller) -> None:
        self._context, self._roles, self._caller, self._url = context, roles, caller, url
        if url and is_wildcard(url.address.host):
            url = replace(url, address=replace(url.address, host=context.address.host))
        self._advertised = url and str(url)
        self._error: str | None = "it is starting"
        self._awaits_upgrade = False
        self._changed = Signal()

    async def run(self) -> None:
        while True:
            await self._roles.changed.until(lambda: self._roles.member)
            async with running(self._announce()):
                await race(self._serve(), self._roles.changed.until(lambda: not self._roles.member))

    async def await_serving(self) -> None:
        """Wait until the front end serves, if this node should have one, and has had time to."""
        if self._url and self._roles.member:
            await self._changed.until(lambda: not self._error, _START_TIMEOUT)

    def check(self) -> HealthCheck:
        if not self._roles.member:
            return HealthCheck("etcd", True, "it is served only while this node is a manager")
        if self._awaits_upgrade and not self._error:  # It passes, so that it does not hold up a rolling upgrade.
            return HealthCheck("etcd", True, f"{self._advertised} refuses calls until every manager has been upgraded")
        return HealthCheck("etcd", not self._error, self._error or self._advertised or "")

    async def _announce(self) -> None:
        served, node_id = FrontEnds(self._advertised) if self._advertised else None, self._context.node.id
        while await retry(partial(self._caller.read, front_ends.of_node, node_id)) != served:
            try:
                await retry(partial(self._caller.request, runner_command(front_ends.announce, served)))
            except Rejected:  # Some manager lacks the command, as one does that runs release 0.1.
                self._awaits_upgrade = not await self._is_upgraded()
            else:
                self._awaits_upgrade = False
            await asyncio.sleep(_UPGRADE_POLL)

    async def _is_upgraded(self) -> bool:
        try:
            await retry(partial(self._caller.read, locks.check_upgraded))
        except Conflict:
            return False
        return True

    async def _serve(self) -> None:
        if self._url is None:
            return await asyncio.Future()
        backoff = Backoff(0.1, 5.0)
        while True:
            try:
                with Endpoint.bind(self._url.address, None, option="--etcd").socket as listener:
                    await self._keep_running(listener)
            except (Error, OSError) as error:
                self._error = str(error).partition("\n")[0]
                logger.warning("cannot serve etcd's API", cause=self._error)
            await asyncio.sleep(next(backoff))

    async def _keep_running(self, listener: socket.socket) -> None:
        now, backoff = asyncio.get_running_loop().time, Backoff(0.1, 5.0)
        while True:
            started_at = now()
            exit_code = await self._run_once(listener)
            self._error = f"its process ended with {exit_code}, and is started again. See `daemon.log`"
            logger.warning("the front end for etcd's API has ended, and is started again", exit_code=exit_code)
            if now() - started_at > _STEADY_AFTER:
                backoff.reset()
            await asyncio.sleep(next(backoff))

    async def _run_once(self, listener: socket.socket) -> int:
        """Run the front end until it ends, and return its exit code. It ends by itself if the daemon dies."""
        (control, their_control), (log, their_log) = socket.socketpair(), socket.socketpair()
        with control, log:
            with their_control, their_log:
                process = self._spawn(listener, their_control, their_log)
            try:
                oom.raise_score(process.pid)
                await asyncio.gather(self._follow_control(control), _copy_to_log(log))
            finally:
                process.kill()
                exit_code = await off_loop(process.wait)
        return exit_code

    def _spawn(self, listener: socket.socket, control: socket.socket, log: socket.socket) -> subprocess.Popen[bytes]:
        """Start the process. As it faces the network, it gets only the variables that tasks do, and Python's own."""
        arguments = str(listener.fileno()), str(self._context.directory.socket.absolute()), self._advertised or ""
        python_variables = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "raftctl.api.etcd", *arguments],
            stdin=control.fileno(),
            stdout=control.fileno(),
            stderr=log.fileno(),
            pass_fds=[listener.fileno()],
            cwd="/",
            env=inherited_environment() | python_variables,
        )

    async def _follow_control(self, control: socket.socket) -> None:
        control.setblocking(False)
        with contextlib.suppress(ConnectionError):
            while await asyncio.get_running_loop().sock_recv(control, 1):
                logger.info("serving etcd's API", url=self._advertised)
                self._error = None
                self._changed.fire()


async def _copy_to_log(log: socket.socket) -> None:
    """Log what the front end writes to stderr, which is only ever about a fault in it, at most once a second."""
    log.setblocking(False)
    while text := await asyncio.get_running_loop().sock_recv(log, 2**20):
        logger.error("the front end for etcd's API reports a fault\n{}", text[:_MAX_LOGGED].decode(errors="replace"))
        await asyncio.sleep(1)
