"""Gets a task what it needs, and takes that back: its files, variables, disks and limits, and what its driver adds."""

import contextlib
import os
import pwd
import secrets
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import NamedTuple

from raftctl.runner.cgroups import Cgroups, remove as remove_groups
from raftctl.runner.disks.tenancy import Tenancy
from raftctl.runner.drivers import Driver, Order
from raftctl.runner.handshake import Supervised
from raftctl.runner.supervisor import contract
from raftctl.runner.task_directory import MAX_DEPTH, Launch, Serving, TaskDirectory, User
from statemachine.client.caller import Caller
from statemachine.client.connection import insist
from statemachine.concurrency import race, running
from statemachine.kernel import blobs
from statemachine.kernel.errors import TooLarge
from statemachine.model import jobs
from statemachine.model.leases import Lease
from statemachine.model.names import in_variable
from statemachine.model.service_specs import Service
from statemachine.model.specs import JobSpec
from statemachine.model.tasks import Report, Task
from statemachine.protocol.requests import FetchSecrets


class Place(NamedTuple):
    node_id: str
    node_name: str
    host: str
    local_host: str
    """Its address as this machine can dial it."""


class Launcher:
    """Specs and chunks never change, and the gateway that assigned a task has its job's. So stale reads will do."""

    def __init__(
        self, caller: Caller, place: Place, cgroups: Cgroups, tenancy: Tenancy, drivers: Mapping[str, Driver]
    ) -> None:
        self._caller, self._place, self._drivers = caller, place, drivers
        self._cgroups, self._tenancy = cgroups, tenancy

    async def run(self) -> None:
        """Only after every task that may be running has been adopted."""
        await race(self._tenancy.run(self._place.node_id), *(driver.run() for driver in self._drivers.values()))

    def adopt(self, directory: TaskDirectory) -> None:
        if launch := directory.launch():
            self._tenancy.adopt(launch)
        for driver in self._drivers.values():
            driver.adopt(directory)

    async def prepare(self, task: Task, directory: TaskDirectory) -> None:
        spec = await insist(lambda: self._caller.read_stale(jobs.spec_of, task.job, task.iteration))
        driver = self._drivers[spec.driver]
        user = driver.user(spec)
        directory.clear_work(shared=user is not None)
        await self._ship(spec, directory.work)
        if user:
            _hand_over(directory.work.resolve(), user)
        disks = await self._tenancy.take(task.id, user) if spec.disks else []
        outline = Launch(
            task=task.id,
            command=spec.arguments(task.item),
            env=self._environment(task, spec) | _disk_variables(disks),
            timeout=spec.timeout,
            stop_signal=spec.stop_signal,
            grace=spec.grace,
            sidecars={sidecar.name: list(sidecar.command) for sidecar in spec.sidecars},
            user=user,
            memory_limit=spec.limits.memory,
            outputs=list(spec.outputs),
            ports=[port.variable for port in spec.service.ports] if spec.service else [],
            serving=self._serving(spec.service) if spec.service else None,
            volumes=[lease.volume for lease, _ in disks if lease.volume],
        )
        launch = await driver.prepare(Order(task, spec, directory, disks), outline)
        if spec.secrets:
            directory.write_secrets(await insist(lambda: self._caller.request(FetchSecrets(task.id))))
        launch.fence = self._tenancy.fence(task.id, spec.grace) if disks else None
        directory.write_launch(launch)  # First, so that whatever comes of the cgroups, they can be found and removed.
        self._cgroups.create(task.id, spec.limits, is_nest=launch.container is not None)

    @contextlib.asynccontextmanager
    async def escorting(self, directory: TaskDirectory, supervised: Supervised) -> AsyncIterator[None]:
        """For as long as the daemon is connected to a task's supervisor."""
        async with running(self._tenancy.pass_on_renewals(directory.path.name, supervised.put_off_fence)):
            for driver in self._drivers.values():
                await driver.expose(directory)
            yield

    def conclude(self, directory: TaskDirectory, ending: Report) -> Report:
        """None of its processes is left. A supervisor that never started, or was killed, has given nothing back."""
        directory.drop_secrets()
        if launch := directory.launch():
            remove_groups(launch.cgroups)
        self._tenancy.vacate(ending.task)
        for driver in self._drivers.values():
            ending = driver.conclude(directory, ending)
        return ending

    def _serving(self, service: Service) -> Serving:
        names = [port.name for port in service.ports]
        patience = max(service.update.timeout, service.health.restart_after)
        return Serving(names, self._place.host, self._place.local_host, service.health, patience)

    async def _ship(self, spec: JobSpec, work: Path) -> None:
        for shipped in spec.files:
            path = work / shipped.path
            if shipped.path.count("/") > MAX_DEPTH:
                raise TooLarge("a shipped path is nested too deeply")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                for address in shipped.chunks:
                    file.write(await self._chunk(address))
            path.chmod(0o755 if shipped.executable else 0o644)

    async def _chunk(self, address: str) -> bytes:
        return await insist(lambda: self._caller.read_stale(blobs.read, address))

    def _environment(self, task: Task, spec: JobSpec) -> dict[str, str]:
        own = {
            "RAFTCTL_JOB": task.job,
            "RAFTCTL_SLOT": str(task.slot),
            "RAFTCTL_ATTEMPT": str(task.attempt),
            "RAFTCTL_TASK": task.id,
            "RAFTCTL_NODE": self._place.node_name,
            contract.LINEAGE: secrets.token_hex(16),
        }
        if task.item is not None:
            own["RAFTCTL_ITEM"] = task.item
        return dict(spec.env) | own


def own_user() -> str:
    """The name of the daemon's user."""
    try:
        return pwd.getpwuid(os.geteuid()).pw_name if os.geteuid() else "root"
    except KeyError:
        return str(os.geteuid())


def _disk_variables(disks: list[tuple[Lease, Path]]) -> dict[str, str]:
    return {
        f"RAFTCTL_{what}_{in_variable(lease.disk)}": str(value)
        for lease, path in disks
        for what, value in (("DISK", path), ("FENCE", lease.token))
    }


def _hand_over(work: Path, user: User) -> None:
    """The top goes last: until then, the user can't get in to swap anything."""
    for folder, _, names in os.walk(work, topdown=False):
        for path in (*(Path(folder, name) for name in names), Path(folder)):
            os.chown(path, user.uid, user.gid, follow_symlinks=False)
