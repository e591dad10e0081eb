"""Runs the front ends, for etcd's API and for HTTP, as child processes, for as long as this node is a manager.

The daemon holds the listening socket, so clients wait in its backlog while a front end that has died is started again.
"""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from functools import partial

import msgspec
from loguru import logger
from msgspec.structs import replace

from raftctl.api import extras
from raftctl.daemon import own_certificate
from raftctl.daemon.config import FrontEndConfig, Options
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


def check_options(given: Options, remembered: Options) -> Options:
    """Check that the front ends can be served, and return the options with their ports, which 0 picks or recalls."""
    with contextlib.ExitStack() as bound:  # Both ports stay bound, so that they are seen to differ.
        for name, extra in ("etcd", "etcd"), ("http", "web"):
            if url := getattr(given, name):
                extras.require(extra, f"--{name}", f"start the node with `--{name} ''` to do without it")
                earlier = getattr(remembered, name)
                address = replace(url.address, port=url.address.port or (earlier.address.port if earlier else 0))
                endpoint = Endpoint.bind(address, None, option=f"--{name}")
                bound.enter_context(endpoint.socket)
                given = replace(given, **{name: replace(url, address=endpoint.listen)})
    if bool(given.http_cert) != bool(given.http_key):
        raise Invalid("--http-cert and --http-key are given together, or both cleared with ''")
    if files := _own_certificate(given):
        own_certificate.read(*files)
    elif given.http_cert and given.http_cert != remembered.http_cert:
        raise Invalid("--http-cert is only for `--http https://HOST:PORT`")
    return given


def create(options: Options, context: NodeContext, roles: RoleManager, caller: Caller) -> list["FrontEnd"]:
    """Return the front ends to run. Without `--etcd`, that one still withdraws any URL that it has announced."""
    etcd = _EtcdFrontEnd(options.etcd or None, context, roles, caller)
    if not options.http:
        return [etcd]
    return [etcd, FrontEnd("http", "the HTTP API", options.http, context, roles, _own_certificate(options))]


def _own_certificate(options: Options) -> tuple[str, str] | None:
    has_tls = options.http and options.http.has_tls
    return (options.http_cert, options.http_key) if has_tls and options.http_cert and options.http_key else None


class FrontEnd:
    """Keeps a front end running at `url`, or with None nowhere. `name` is that of its option, package and check."""

    def __init__(
        self,
        name: str,
        title: str,
        url: ListenUrl | None,
        context: NodeContext,
        roles: RoleManager,
        certificate: tuple[str, str] | None = None,
    ) -> None:
        self.url, self._name, self._title = url, name, title
        self._context, self._roles, self._certificate = context, roles, certificate
        if url and is_wildcard(url.address.host):
            url = replace(url, address=replace(url.address, host=context.address.host))
        self._advertised = url and str(url)
        self._error: str | None = "it is starting"
        self._changed = Signal()

    async def run(self) -> None:
        while True:
            await self._roles.changed.until(lambda: self._roles.member)
            await race(self._serve(), self._roles.changed.until(lambda: not self._roles.member))

    async def await_serving(self) -> None:
        """Wait until the front end serves, if this node should have one, and has had time to."""
        if self.url and self._roles.member:
            await self._changed.until(lambda: not self._error, _START_TIMEOUT)

    def check(self) -> HealthCheck:
        if not self._roles.member:
            return HealthCheck(self._name, True, "it is served only while this node is a manager")
        return HealthCheck(self._name, not self._error, self._error or self._advertised or "")

    async def _serve(self) -> None:
        if self.url is None:
            return await asyncio.Future()
        backoff = Backoff(0.1, 5.0)
        while True:
            try:
                with Endpoint.bind(self.url.address, None, option=f"--{self._name}").socket as listener:
                    await self._keep_running(listener)
            except (Error, OSError) as error:
                self._error = str(error).partition("\n")[0]
                logger.warning(f"cannot serve {self._title}", cause=self._error)
            await asyncio.sleep(next(backoff))

    async def _keep_running(self, listener: socket.socket) -> None:
        now, backoff = asyncio.get_running_loop().time, Backoff(0.1, 5.0)
        while True:
            started_at = now()
            exit_code = await self._run_once(listener)
            self._error = f"its process ended with {exit_code}, and is started again. See `daemon.log`"
            logger.warning(f"the front end for {self._title} has ended, and is started again", exit_code=exit_code)
            if now() - started_at > _STEADY_AFTER:
                backoff.reset()
            await asyncio.sleep(next(backoff))

    async def _run_once(self, listener: socket.socket) -> int:
        """Run the front end until it ends, and return its exit code. It ends by itself if the daemon dies."""
        (control, their_control), (log, their_log) = socket.socketpair(), socket.socketpair()
        with control, log:
            with their_control, their_log:
                control.sendall(msgspec.json.encode(self._config(listener)) + b"\n")
                process = self._spawn(listener, their_control, their_log)
            try:
                oom.raise_score(process.pid)
                await asyncio.gather(self._follow_control(control), _copy_to_log(self._title, log))
            finally:
                process.kill()
                exit_code = await off_loop(process.wait)
        return exit_code

    def _config(self, listener: socket.socket) -> FrontEndConfig:
        directory = self._context.directory
        manager_socket, logins = str(directory.socket), str(directory.logins)
        return FrontEndConfig(listener.fileno(), manager_socket, self._advertised or "", self._certificate, logins)

    def _spawn(self, listener: socket.socket, control: socket.socket, log: socket.socket) -> subprocess.Popen[bytes]:
        """Start the process. As it faces the network, it gets only the variables that tasks do, and Python's own."""
        python_variables = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}
        return subprocess.Popen(
            [sys.executable, "-P", "-m", f"raftctl.api.{self._name}"],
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
                logger.info(f"serving {self._title}", url=self._advertised)
                self._error = None
                self._changed.fire()


class _EtcdFrontEnd(FrontEnd):
    """The front end for etcd's API. It also tells the cluster where it serves, for etcd's list of members."""

    def __init__(self, url: ListenUrl | None, context: NodeContext, roles: RoleManager, caller: Caller) -> None:
        super().__init__("etcd", "etcd's API", url, context, roles)
        self._caller, self._awaits_upgrade = caller, False

    def check(self) -> HealthCheck:
        # It passes, so that it does not hold up a rolling upgrade.
        if self._roles.member and self._awaits_upgrade and not self._error:
            return HealthCheck("etcd", True, f"{self._advertised} refuses calls until every manager has been upgraded")
        return super().check()

    async def _serve(self) -> None:
        async with running(self._announce()):
            await super()._serve()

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


async def _copy_to_log(title: str, log: socket.socket) -> None:
    """Log what the front end writes to stderr, which is only ever about a fault in it, at most once a second."""
    log.setblocking(False)
    while text := await asyncio.get_running_loop().sock_recv(log, 2**20):
        logger.error("the front end for {} reports a fault\n{}", title, text[:_MAX_LOGGED].decode(errors="replace"))
        await asyncio.sleep(1)
