"""Which of this node's tasks use which disks: it claims their leases, mounts, renews, unmounts and releases."""

import asyncio
import errno
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from loguru import logger

from raftctl.runner.disks import shared
from raftctl.runner.disks.volumes import Volumes
from raftctl.runner.disks.workers import run_workers
from raftctl.runner.errors import cause_of
from raftctl.runner.task_directory import Launch, LaunchFence, LaunchUser
from statemachine.client.api.sessions import suspend_aware_clock
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.kernel.errors import Conflict
from statemachine.model.disks import leases
from statemachine.model.disks.leases import Lease, LeaseState
from statemachine.node.lease_renewer import LeaseRenewer
from statemachine.protocol.requests.cluster import ReportMount, ReportUnmount
from statemachine.runtime.backoff import Backoff
from statemachine.runtime.concurrency import Signal, off_loop, race

_LONGEST_WARNING, _LAST_MOMENT = 0.15, 0.025
"""The shares of a TTL, before its end, at which a task gets its stop signal and SIGKILL."""


@dataclass
class _Tenant:
    keeper: LeaseRenewer
    renewing: "asyncio.Task[None] | None" = None
    volumes: list[str] = field(default_factory=list)


class MountManager:
    def __init__(self, caller: Caller, node_name: str, volumes: Volumes) -> None:
        self._caller, self._node_name, self._volumes = caller, node_name, volumes
        self._tenants: dict[str, _Tenant] = {}
        self._unmounting: set[str] = set()
        self._vacated: set[str] = set()
        """The volumes that a task has left, and that may still be mounted."""
        self._leases: dict[str, Lease] = {}
        self._changed = Signal()
        self.left_to_expire: set[int] = set()
        """The tokens of leases that another copy of this node may still be using."""

    async def run(self, node_id: str) -> None:
        """Only after every task that may be running has been adopted."""

        async def updates() -> AsyncIterator[dict[str, Lease]]:
            async for rows in self._caller.follow(leases.by_node, node_id):
                self._leases = rows
                self._changed.fire()
                yield rows

        releasing = run_workers(
            updates(), lambda each: each.token if each.state is LeaseState.RELEASING else None, self._release
        )
        await race(releasing, self._unmount_unleased())

    def adopt(self, launch: Launch) -> None:
        """A task that an earlier daemon prepared."""
        if launch.volumes or launch.fence:
            tenant = self._admit(launch.task)
            tenant.volumes, tenant.renewing = launch.volumes, self._caller.spawn(tenant.keeper.keep)

    async def attach(self, task: str, user: LaunchUser | None) -> list[tuple[Lease, Path]]:
        """Mount a task's disks, and say where each is."""
        tenant = self._admit(task)
        holding = await tenant.keeper.claim()
        if holding.ttl and tenant.renewing is None:
            tenant.renewing = self._caller.spawn(tenant.keeper.keep)
        tenant.volumes, wanted = [], [lease.volume for lease in holding.leases if lease.volume]
        # After a restore, the cluster may not know of a task that has them, and is still stopping.
        await self._changed.until(lambda: all(map(self._is_vacant, wanted)))
        tenant.volumes = wanted
        return [(lease, await self._mount(lease, user)) for lease in holding.leases]

    def fence(self, task: str, grace: float) -> LaunchFence | None:
        keeper = self._tenants[task].keeper
        if keeper.valid_until is None:
            return None
        last_moment = min(0.5, keeper.ttl * _LAST_MOMENT)
        return LaunchFence(keeper.valid_until, last_moment + min(grace, keeper.ttl * _LONGEST_WARNING), last_moment)

    async def forward_renewals(self, task: str, extend: Callable[[float], None]) -> None:
        """For as long as it runs."""
        while tenant := self._tenants.get(task):
            if tenant.keeper.valid_until:
                extend(tenant.keeper.valid_until)
            await tenant.keeper.extended.wait()

    def detach(self, task: str) -> None:
        """None of its processes is left."""
        if tenant := self._tenants.pop(task, None):
            if tenant.renewing:
                tenant.renewing.cancel()
            self._vacated.update(tenant.volumes)
            self._changed.fire()

    async def unmount(self, volume: str, timeout: float | None = None) -> None:
        """Once no task has it, and none can take it meanwhile. Raises `OSError`."""
        if not await self._changed.until(partial(self._is_vacant, volume), timeout):
            raise OSError(errno.EBUSY, "a task is still using it")
        self._unmounting.add(volume)
        self._vacated.discard(volume)
        try:
            await off_loop(self._volumes.unmount, volume)
        finally:
            self._unmounting.remove(volume)
            self._changed.fire()

    async def extend_leases(self, timeout: float) -> None:
        await asyncio.gather(
            *(each.keeper.renew_before_stop(timeout) for each in self._tenants.values() if each.keeper.ttl)
        )

    async def await_releases(self, timeout: float) -> None:
        await self._changed.until(lambda: not self._leases, timeout)

    def _admit(self, task: str) -> _Tenant:
        return self._tenants.setdefault(task, _Tenant(LeaseRenewer(self._caller, task, suspend_aware_clock)))

    def _is_vacant(self, volume: str) -> bool:
        return volume not in self._unmounting and all(volume not in each.volumes for each in self._tenants.values())

    async def _mount(self, lease: Lease, user: LaunchUser | None) -> Path:
        reason = None
        try:
            if lease.volume:
                path = await off_loop(self._volumes.mount, lease.volume, lease.spec, user)
            else:
                path = await shared.require(lease.spec.path or "")
        except OSError as error:
            reason = f"{self._node_name} cannot mount disk {lease.disk}: {cause_of(error)}"
        if reason or lease.had_error:
            await retry(partial(self._caller.request, ReportMount(lease.disk, lease.token, reason)))
        if reason:
            raise Conflict(reason)
        return path

    async def _release(self, lease: Lease) -> None:
        if lease.token in self.left_to_expire:
            return
        await self._changed.until(lambda: lease.task not in self._tenants)
        told = lease.error
        for pause in Backoff():
            error = await self._try_unmount(lease.volume) if lease.volume else None
            if error is None or told != (told := error):
                logger.info("releasing a lease", disk=lease.disk, token=lease.token, obstacle=error)
                await retry(partial(self._caller.request, ReportUnmount(lease.disk, lease.token, error)))
            if error is None:
                return
            await asyncio.sleep(pause)

    async def _unmount_unleased(self) -> None:
        """A restored cluster may know nothing of a task's leases, and so never asks for their release."""

        def unleased() -> str | None:
            leased = {lease.volume for lease in self._leases.values()} if self._vacated else set()
            return next(filter(self._is_vacant, self._vacated - leased), None)

        while True:
            await self._changed.until(unleased)
            if (volume := unleased()) and (error := await self._try_unmount(volume)):
                logger.warning("a volume stays mounted", volume=volume, cause=error)

    async def _try_unmount(self, volume: str) -> str | None:
        try:
            await self.unmount(volume)
        except OSError as error:
            return f"{self._node_name} cannot unmount it: {cause_of(error)}"
        return None
