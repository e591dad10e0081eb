"""Starts containerd and the container network, and tracks whether this node can run containers.

Nothing is started, or changed on the machine, until a job in the cluster first needs a container.
"""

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
"""How long a task that was placed here waits for a runtime that is starting or has just failed."""


class ContainerRuntime:
    """The services that containers need on this node, and the driver status that results from their health."""

    def __init__(
        self,
        caller: Caller,
        programs: Programs,
        paths: ContainerPaths,
        statuses: DriverStatuses,
        socket: str | None,
        hosts: tuple[str, str],
    ) -> None:
        self.paths, self.programs = paths, programs
        self._statuses, self._is_external = statuses, bool(socket)
        self.containerd, self.cni = Containerd(programs, paths, socket), Cni(programs, paths)
        self.overlay, self.hosts = Overlay(caller, programs, paths, *hosts), RegistryHosts(caller, paths)
        self._errors: dict[str, str | None] = {}
        self.is_in_use = False
        why = self._missing_requirement()
        statuses.set(DriverStatus("container", "lacking", why) if why else DriverStatus("container", "starting"))

    @property
    def driver_status(self) -> DriverStatus:
        return self._statuses["container"]

    async def run(self, forwards: Callable[[], dict[int, Address]]) -> None:
        """Run containerd and the network once they are needed.

        An external containerd is probed from the start, so that a wrong socket path shows at once.
        """

        async def run_containerd() -> None:
            await self._statuses.changed.until(lambda: self._is_external or self.is_in_use)
            await self.containerd.run(partial(self._set_error, "containerd"))

        async def run_network() -> None:
            await self.overlay.await_use()
            self.is_in_use = True
            self._statuses.changed.fire()
            await race(self.overlay.run(forwards, partial(self._set_error, "network")), self.hosts.run())

        await race(run_containerd(), run_network())

    async def require(self) -> None:
        """Wait for the runtime to become ready, and raise `Conflict` if it does not."""
        await self._statuses.changed.until(lambda: self.driver_status.state in ("ready", "lacking"), _TIMEOUT)
        if self.driver_status.state != "ready":
            why = self.driver_status.why or "it is still starting"
            raise Conflict(f"its node cannot run a container, because {why}")

    def _set_error(self, part: str, error: str | None) -> None:
        self._errors[part] = error
        if why := "; and ".join(filter(None, self._errors.values())):
            self._statuses.set(DriverStatus("container", "failing", why))
        else:
            self._statuses.set(DriverStatus("container", "ready" if len(self._errors) == 2 else "starting"))

    def _missing_requirement(self) -> str | None:
        """Return why this machine can never run containers as it is set up, or None if it has all that they need."""
        if os.geteuid():
            return "the daemon does not run as root"
        needed = _TOOLS if self._is_external else ("containerd", *_TOOLS)
        missing = [name for name in needed if not self.programs.find(name)]
        missing += [f"the CNI plugins {' and '.join(PLUGINS)}"] * (self.cni.folder is None)
        return f"it lacks {', '.join(missing)}" if missing else None
