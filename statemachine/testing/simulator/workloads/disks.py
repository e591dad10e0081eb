"""Jobs that contend for a local and a shared disk in a simulation, and what must hold for their tasks."""

import asyncio
import contextlib
from collections.abc import Awaitable
from random import Random
from typing import NamedTuple

from statemachine.kernel.errors import Conflict, NotFound, OutcomeUnknown, Unavailable
from statemachine.kernel.transaction import SECOND
from statemachine.model.disks import leases, migration, provisioning, records as disks
from statemachine.model.disks.leases import Lease, LeaseGrant
from statemachine.model.disks.records import DiskSpec
from statemachine.model.jobs import commands as job_commands
from statemachine.model.jobs.spec import JobSpec, Mount, Service, UpdateSpec
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.invariants import Invariants, Violated
from statemachine.testing.simulator.node import SimulatedNode

LOCAL, SHARED = "local", "shared"
_SERVICE = JobSpec("store", ("serve",), service=Service(update=UpdateSpec(order="stop-first")), disks=(Mount(SHARED),))
_BATCH = (
    JobSpec("one", ("write",), 2, disks=(Mount(LOCAL),)),
    JobSpec("both", ("write",), disks=(Mount(LOCAL), Mount(SHARED))),
    JobSpec("other", ("write",), disks=(Mount(SHARED),)),
)
_LONGEST_PAUSE = 2.0


class _Writer(NamedTuple):
    node: SimulatedNode
    power: object
    """Which start of its node it belongs to."""
    lease: Lease

    @property
    def is_running(self) -> bool:
        return self.node.is_up and self.node.loop is self.power and not self.node.ledger[self.lease.task].is_final


class Writers:
    """It judges by what really runs on the nodes, and not by the cluster's books."""

    def __init__(self, cluster: SimulatedCluster, invariants: Invariants) -> None:
        self._cluster, self._invariants, self._caller = cluster, invariants, cluster.caller(timeout=3)
        self._random = Random(cluster.random.random())
        self._last: dict[str, _Writer] = {}
        self._stopping = False
        cluster.mount_observers.append(self._observe)

    def start(self) -> None:
        self._cluster.complete(self._set_up())
        self._lose_the_holder()
        self._task = self._cluster.clients.create_task(self._run())

    async def stop(self) -> None:
        """The service too, so that every job can have its turn."""
        self._stopping = True
        await self._task
        await self._caller.options(timeout=30).call(job_commands.stop, _SERVICE.name)

    def are_at_rest(self) -> bool:
        """No lease is left, and the nodes have one copy of the local disk between them."""
        if (leader := self._cluster.leader()) is None or leader.member is None:
            return False
        view = leader.member.store.view
        volumes = [volume.state for volume in view.values(disks.volumes)]
        return not any(view.values(leases.leases)) and volumes == [disks.VolumeState.READY]

    async def _set_up(self) -> None:
        for name, shape in (LOCAL, DiskSpec("dir")), (SHARED, DiskSpec("shared", path="/shared")):
            await self._caller.call(provisioning.create, name, shape, None, self._any_node())
        await self._caller.call(job_commands.apply, (_SERVICE,))

    def _lose_the_holder(self) -> None:
        """For longer than its term, which the other faults seldom do."""
        cluster = self._cluster
        cluster.await_(lambda: SHARED in self._last)
        holder = self._last[SHARED]
        cluster.world.run(self._random.random())
        if is_frozen := self._random.random() < 0.5:
            holder.node.loop.paused = True
        else:
            cluster.network.cut([holder.node.name], list(cluster.nodes))
        if not cluster.world.run(30, lambda: self._last[SHARED].node is not holder.node):
            raise Violated("the shared disk was not taken over")
        cluster.counts[f"disk taken from a {'frozen' if is_frozen else 'cut-off'} node"] += 1
        cluster.network.heal()
        holder.node.loop.resume()

    async def _run(self) -> None:
        work: Awaitable[object] = self._caller.call(job_commands.apply, _BATCH)
        while True:
            with contextlib.suppress(Conflict, NotFound, OutcomeUnknown, Unavailable):
                await work
            await asyncio.sleep(_LONGEST_PAUSE * self._random.random())
            if self._stopping:
                return
            work = self._act()

    def _act(self) -> Awaitable[object]:
        match self._random.choice(["stop", "move", "rerun"]):
            case "stop":
                return self._caller.call(job_commands.stop, _SERVICE.name)
            case "move":
                return self._caller.call(migration.begin, LOCAL, self._any_node())
        return self._caller.call(job_commands.rerun, self._random.choice([_SERVICE, *_BATCH]).name, None)

    def _any_node(self) -> str:
        return self._random.choice(list(self._cluster.nodes))

    def _observe(self, node: SimulatedNode, holding: LeaseGrant) -> None:
        for lease in holding.leases if node.is_up else ():
            last, self._last[lease.disk] = self._last.get(lease.disk), _Writer(node, node.loop, lease)
            self._cluster.counts[f"{lease.disk} disk mounted"] += 1
            if lease.volume and lease.volume not in node.volumes:
                self._invariants.fail(f"a task started on {node.name}, which does not have disk {lease.disk}")
            if last and lease.volume != last.lease.volume:
                self._cluster.counts["disk moved"] += 1
            if last is None or self._may_have_lapsed_early(lease, holding):
                continue
            if last.is_running:
                self._invariants.fail(f"two tasks run on disk {lease.disk}: {last.lease} and {lease}")
            if lease.token <= last.lease.token:
                self._invariants.fail(f"the token of disk {lease.disk} did not grow: {last.lease}, then {lease}")

    def _may_have_lapsed_early(self, lease: Lease, holding: LeaseGrant) -> bool:
        """A leader's monotonic clock that jumps is outside the promise. A local disk's lease depends on no clock."""
        since_jump = self._cluster.world.now - self._invariants.last_jump
        return lease.spec.kind == "shared" and since_jump < (holding.ttl or 0) / SECOND
