"""Tells containerd where a registry is, and how to get in, through a hosts directory that lasts for one pull."""

import contextlib
import json
import os
import pty
import tempfile
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from loguru import logger

from raftctl.runner.drivers.containers.containerd import as_toml
from raftctl.runner.drivers.containers.paths import ContainerPaths
from raftctl.runner.errors import cause_of
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Conflict
from statemachine.model.containers import registries
from statemachine.model.containers.image_names import CLUSTER_HOST, Reference
from statemachine.model.jobs import tasks
from statemachine.protocol.requests.cluster import FetchLogin, OpenRegistry
from statemachine.protocol.types import HealthCheck

_PROXY_VARIABLES = "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"


class PullOptions(NamedTuple):
    """What `ctr images pull` is given."""

    options: list[str]
    feed: bytes | int
    env: dict[str, str]


class RegistryHosts:
    def __init__(self, caller: Caller, paths: ContainerPaths) -> None:
        self._caller, self._paths = caller, paths
        self._address: str | None = None
        self._error: str | None = None

    async def run(self) -> None:
        async for serving in self._caller.follow(tasks.serving, registries.JOB):
            offered = (
                address
                for task in serving.values()
                if task.health_status
                for _, address in task.health_status.addresses
            )
            if self._address != (address := next(map(str, offered), None)):
                logger.info(f"{CLUSTER_HOST} has moved" if address else f"{CLUSTER_HOST} is down", address=address)
                self._address = address

    def check(self) -> HealthCheck:
        """A registry that is down is no fault of this node's."""
        if self._error:
            return HealthCheck("registry", False, self._error)
        return HealthCheck(
            "registry", True, f"{CLUSTER_HOST} is {f'at {self._address}' if self._address else 'not running'}"
        )

    @contextlib.asynccontextmanager
    async def route(self, task: str, image: Reference) -> AsyncIterator[PullOptions]:
        with contextlib.ExitStack() as stack:
            if image.host == CLUSTER_HOST:
                found = await retry(partial(self._caller.request, OpenRegistry((image.repository,))))
                yield PullOptions(
                    self._map(stack, image.host, f"https://{found.address}", found.authority, found.token), b"", {}
                )
                return
            login = await retry(partial(self._caller.request, FetchLogin(task))) or registries.Login()
            host = "registry-1.docker.io" if image.host == "docker.io" else image.host
            url = f"{'http' if login.plain_http else 'https'}://{host}"
            options = self._map(stack, image.host, url, login.authority.encode(), None)
            proxies = {name: value for name, value in os.environ.items() if name.upper() in _PROXY_VARIABLES}
            if not login.username:
                yield PullOptions(options, b"", proxies)
                return
            ends = pty.openpty()  # At its prompt, the password is not among its arguments for all to see.
            for end in ends:
                stack.callback(os.close, end)
            os.write(ends[0], login.password.encode() + b"\n")
            yield PullOptions([*options, f"--user={login.username}"], ends[1], proxies)

    def _map(self, stack: contextlib.ExitStack, host: str, url: str, authority: bytes, token: str | None) -> list[str]:
        """With `server`, containerd never falls back on looking the name up."""
        try:
            top = stack.enter_context(tempfile.TemporaryDirectory(prefix="hosts-", dir=self._paths.volatile))
            (folder := Path(top, host)).mkdir()
            (folder / "ca.crt").write_bytes(authority)
            trust = as_toml({"ca": "ca.crt"}) if authority else ""
            header = "[header]\n" + as_toml({"Authorization": f"Bearer {token}"}) if token else ""
            (folder / "hosts.toml").write_text(f"server = {json.dumps(url)}\n{trust}{header}[host]\n")
        except OSError as error:
            self._error = f"cannot map {host}: {cause_of(error)}"
            logger.warning("cannot map a registry's name", host=host, cause=cause_of(error))
            raise Conflict(self._error) from None
        self._error = None
        return ["--hosts-dir", top]
