"""Gives containerd the address and the credentials of a registry, in a hosts directory that lasts for one pull."""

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
    """The arguments, the standard input and the environment variables for `ctr images pull`."""

    options: list[str]
    feed: bytes | int
    env: dict[str, str]


class RegistryHosts:
    """Resolves the registry that an image names, which may be the cluster's own, for each pull."""

    def __init__(self, caller: Caller, paths: ContainerPaths) -> None:
        self._caller, self._paths = caller, paths
        self._address: str | None = None
        self._error: str | None = None

    async def run(self) -> None:
        """Follow the address of the cluster's registry, for the log and for `raftctl status`."""
        async for serving in self._caller.follow(tasks.serving, registries.JOB):
            statuses = (task.health_status for task in serving.values() if task.health_status)
            offered = (address for status in statuses for _, address in status.addresses)
            if self._address != (address := next(map(str, offered), None)):
                logger.info(f"{CLUSTER_HOST} has moved" if address else f"{CLUSTER_HOST} is down", address=address)
                self._address = address

    def check(self) -> HealthCheck:
        """Report where the cluster's registry is. A registry that is down does not make this node unhealthy."""
        if self._error:
            return HealthCheck("registry", False, self._error)
        where = f"at {self._address}" if self._address else "not running"
        return HealthCheck("registry", True, f"{CLUSTER_HOST} is {where}")

    @contextlib.asynccontextmanager
    async def pull_options(self, task: str, image: Reference) -> AsyncIterator[PullOptions]:
        """Yield the options for pulling a task's image. The files that they refer to are deleted after the block."""
        with contextlib.ExitStack() as stack:
            if image.host == CLUSTER_HOST:
                found = await retry(partial(self._caller.request, OpenRegistry((image.repository,))))
                url = f"https://{found.address}"
                options = self._write_hosts(stack, image.host, url, found.authority, found.token)
                yield PullOptions(options, b"", {})
                return
            login = await retry(partial(self._caller.request, FetchLogin(task))) or registries.Login()
            host = "registry-1.docker.io" if image.host == "docker.io" else image.host
            url = f"{'http' if login.plain_http else 'https'}://{host}"
            options = self._write_hosts(stack, image.host, url, login.authority.encode(), None)
            proxies = {name: value for name, value in os.environ.items() if name.upper() in _PROXY_VARIABLES}
            if not login.username:
                yield PullOptions(options, b"", proxies)
                return
            ends = pty.openpty()  # The password is typed at a prompt, as any user could read it in an argument.
            for end in ends:
                stack.callback(os.close, end)
            os.write(ends[0], login.password.encode() + b"\n")
            yield PullOptions([*options, f"--user={login.username}"], ends[1], proxies)

    def _write_hosts(
        self, stack: contextlib.ExitStack, host: str, url: str, authority: bytes, token: str | None
    ) -> list[str]:
        """Write a temporary hosts directory for one registry, and return the `ctr` arguments that select it.

        Because it sets `server`, containerd never falls back on looking the registry's name up in DNS.
        """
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
