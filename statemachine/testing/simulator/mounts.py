"""A stand-in for what a runner and its supervisors do about disks. It keeps its terms with the real `LeaseRenewer`."""

import asyncio
from collections.abc import Callable
from functools import partial

from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.model.disks import leases, records as disks
from statemachine.model.disks.leases import Lease, LeaseGrant, LeaseState
from statemachine.model.disks.provisioning import VolumeReport
from statemachine.model.disks.records import VolumeState
from statemachine.node.lease_renewer import LeaseRenewer
from statemachine.protocol.requests.cluster import ReportUnmount, ReportVolume
from statemachine.runtime.concurrency import Signal, race
from statemachine.testing.simulator.world import Loop

_COPY_SECONDS = 0.5


class SimulatedMounts:
    """For one start of a node. `kernel` is a loop that goes on while the node's own is frozen."""

    def __init__(
        self, caller: Caller, node_id: str, volumes: set[str], kernel: Loop, mounted: Callable[[LeaseGrant], None]
    ) -> None:
        self._caller, self._node_id, self._volumes, self._kernel = caller, node_id, volumes, kernel
        self._mounted = mounted
        self._tenants: dict[str, asyncio.Task[None] | None] = {}
        """Each with what renews its term."""
        self._leases: dict[str, Lease] = {}
        self._changed = Signal()

    async def run(self) -> None:
        await race(self._see_to_volumes(), self._follow_leases(), self._release())

    async def take(self, task: str, kill: Callable[[], None]) -> None:
        """Raises `Rejected` unless the task may start. It is killed when its term is over, which may be at once."""
        self._tenants[task] = None
        keeper = LeaseRenewer(self._caller, task, self._kernel.time)
        holding = await keeper.claim()
        if task in self._tenants and holding.ttl:
            self._tenants[task] = self._caller.spawn(keeper.keep)
            self._fence(task, keeper, kill)
        if task in self._tenants:
            self._mounted(holding)

    def vacate(self, task: str) -> None:
        if renewing := self._tenants.pop(task, None):
            renewing.cancel()
        self._changed.fire()

    def _fence(self, task: str, keeper: LeaseRenewer, kill: Callable[[], None]) -> None:
        assert keeper.valid_until is not None
        if keeper.valid_until <= self._kernel.time() + 1e-6:  # A timer may be a rounding error early.
            kill()
        elif task in self._tenants:
            self._kernel.call_at(keeper.valid_until, self._fence, task, keeper, kill)

    async def _see_to_volumes(self) -> None:
        async for rows in self._caller.follow(disks.by_node, self._node_id):
            for volume in list(rows.values()):
                if volume.state in (VolumeState.READY, VolumeState.AWAITED):
                    continue
                if volume.state is VolumeState.FILLING:
                    await asyncio.sleep(_COPY_SECONDS)
                (self._volumes.discard if volume.state is VolumeState.DELETING else self._volumes.add)(volume.id)
                await retry(partial(self._caller.request, ReportVolume(VolumeReport(volume.id, volume.state, True))))

    async def _follow_leases(self) -> None:
        async for rows in self._caller.follow(leases.by_node, self._node_id):
            self._leases = dict(rows)
            self._changed.fire()

    async def _release(self) -> None:
        released: set[int] = set()

        def due() -> list[Lease]:
            ended = (lease for lease in self._leases.values() if lease.state is LeaseState.RELEASING)
            return [lease for lease in ended if lease.task not in self._tenants and lease.token not in released]

        while await self._changed.until(due):
            for lease in due():
                released.add(lease.token)
                await retry(partial(self._caller.request, ReportUnmount(lease.disk, lease.token, None)))
