"""Whether this node can run containers. Nothing is started, or changed on the machine, until one is wanted."""

import os
from collections.abc import Callable
from functools import partial

from raftctl.runner.drivers.containers.cni import PLUGINS, Cni
from raftctl.runner.drivers.containers.containerd import Containerd
from raftctl.runner.drivers.containers.hosts import RegistryHosts
from raftctl.runner.drivers.containers.overlay import Overlay
from raftctl.runner.drivers.containers.paths import ContainerPaths
from raftctl.runner.drivers.fingerprint import DriverStatuses
from raftctl.runner.drivers.programs import Programs
from statemachine.client.rpc.client import Caller
from statemachine.kernel.errors import Conflict
from statemachine.model.cluster.nodes import DriverStatus
from statemachine.runtime.concurrency import race
from transports.address import Address

_TOOLS = "ctr", "runc", "ip", "bridge", "nft", "unshare", "nsenter", "setpriv"
_TIMEOUT = 30.0
"""How long a task that was placed here waits for a runtime that has just failed, or is starting."""


class ContainerRuntime:
    def __init__(
        self,
        caller: Caller,
        programs: Programs,
        paths: ContainerPaths,
        driver_statuses: DriverStatuses,
        socket: str | None,
        hosts: tuple[str, str],
    ) -> None:
        self.paths, self.programs, self._driver_statuses, self._is_asked_for = (
            paths,
            programs,
            driver_statuses,
            bool(socket),
        )
        self.containerd, self.cni = Containerd(programs, paths, socket), Cni(programs, paths)
        self.overlay, self.hosts = Overlay(caller, programs, paths, *hosts), RegistryHosts(caller, paths)
        self._errors: dict[str, str | None] = {}
        self.is_in_use = False
        lack = self._lack()
        driver_statuses.set(
            DriverStatus("container", "lacking", lack) if lack else DriverStatus("container", "starting")
        )

    @property
    def driver_status(self) -> DriverStatus:
        return self._driver_statuses["container"]

    async def run(self, forwards: Callable[[], dict[int, Address]]) -> None:
        """A containerd that it was told of is watched from the start, so that a wrong socket shows at once."""

        async def run_containerd() -> None:
            await self._driver_statuses.changed.until(lambda: self._is_asked_for or self.is_in_use)
            await self.containerd.run(partial(self._note, "containerd"))

        async def run_network() -> None:
            await self.overlay.await_use()
            self.is_in_use = True
            self._driver_statuses.changed.fire()
            await race(self.overlay.run(forwards, partial(self._note, "network")), self.hosts.run())

        await race(run_containerd(), run_network())

    async def require(self) -> None:
        await self._driver_statuses.changed.until(lambda: self.driver_status.state in ("ready", "lacking"), _TIMEOUT)
        if self.driver_status.state != "ready":
            raise Conflict(
                f"its node cannot run a container, because {self.driver_status.why or 'it is still starting'}"
            )

    def _note(self, part: str, error: str | None) -> None:
        self._errors[part] = error
        if why := "; and ".join(filter(None, self._errors.values())):
            self._driver_statuses.set(DriverStatus("container", "failing", why))
        else:
            self._driver_statuses.set(DriverStatus("container", "ready" if len(self._errors) == 2 else "starting"))

    def _lack(self) -> str | None:
        if os.geteuid():
            return "the daemon does not run as root"
        missing = [
            name for name in (*["containerd"] * (not self._is_asked_for), *_TOOLS) if not self.programs.find(name)
        ]
        missing += [f"the CNI plugins {' and '.join(PLUGINS)}"] * (self.cni.folder is None)
        return f"it lacks {', '.join(missing)}" if missing else None
