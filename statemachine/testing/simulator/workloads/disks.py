"""A workload of jobs that contend for a local and a shared disk, with checks that a disk has one writer at a time."""

from collections.abc import Awaitable
from typing import NamedTuple

from statemachine.kernel import SECOND
from statemachine.model.disks import leases, migration, provisioning, records as disks
from statemachine.model.disks.leases import Lease, LeaseGrant
from statemachine.model.disks.records import DiskSpec
from statemachine.model.jobs import commands as job_commands
from statemachine.model.jobs.spec import JobSpec, Mount, Service, UpdateSpec
from statemachine.testing.simulator.cluster import SimulatedCluster
from statemachine.testing.simulator.invariants import Invariants, Violated
from statemachine.testing.simulator.node import SimulatedNode
from statemachine.testing.simulator.workloads.operator import OperatorWorkload

LOCAL, SHARED = "local", "shared"
_SERVICE = JobSpec("store", ("serve",), service=Service(update=UpdateSpec(order="stop-first")), disks=(Mount(SHARED),))
_BATCH = (
    JobSpec("one", ("write",), 2, disks=(Mount(LOCAL),)),
    JobSpec("both", ("write",), disks=(Mount(LOCAL), Mount(SHARED)), lost_after=10.0),
    JobSpec("other", ("write",), disks=(Mount(SHARED),), lost_after=0.0),
)


class _Writer(NamedTuple):
    """A task that has mounted a disk, on a node, under a lease."""

    node: SimulatedNode
    loop: object
    """The node's loop when the task started. A node that has restarted has a different loop."""
    lease: Lease

    @property
    def is_running(self) -> bool:
        return self.node.is_up and self.node.loop is self.loop and not self.node.task_states[self.lease.task].is_final


class DiskWorkload(OperatorWorkload):
    """Runs jobs that contend for disks, and checks that no two tasks use a disk at once and that tokens grow.

    The checks look at what actually runs on the nodes, not at the cluster's records.
    """

    def __init__(self, cluster: SimulatedCluster, invariants: Invariants) -> None:
        super().__init__(cluster, longest_pause=2.0)
        self._invariants = invariants
        self._last: dict[str, _Writer] = {}
        cluster.mount_observers.append(self._observe)

    def start(self) -> None:
        self._cluster.complete(self._set_up())
        self._isolate_lease_holder()
        self._start_acting(lambda: self._caller.call(job_commands.apply, _BATCH))

    async def stop(self) -> None:
        """Stop the random actions, and stop the service so that every waiting job gets the shared disk in turn."""
        await super().stop()
        await self._caller.options(timeout=30).call(job_commands.stop, _SERVICE.name)

    def is_cleaned_up(self) -> bool:
        """Return whether no lease is left, and the local disk has exactly one volume, which is ready."""
        if (view := self._cluster.leader_view()) is None:
            return False
        volumes = [volume.state for volume in view.values(disks.volumes)]
        return not any(view.values(leases.leases)) and volumes == [disks.VolumeState.READY]

    async def _set_up(self) -> None:
        for name, spec in (LOCAL, DiskSpec("dir")), (SHARED, DiskSpec("shared", path="/shared")):
            await self._caller.call(provisioning.create, name, spec, None, self._any_node())
        await self._caller.call(job_commands.apply, (_SERVICE,))

    def _isolate_lease_holder(self) -> None:
        """Pause or cut off the shared disk's holder until its lease expires, which random faults seldom do."""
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

    def _act(self) -> Awaitable[object]:
        match self._random.choice(["stop", "move", "rerun"]):
            case "stop":
                return self._caller.call(job_commands.stop, _SERVICE.name)
            case "move":
                return self._caller.call(migration.begin, LOCAL, self._any_node())
        return self._caller.call(job_commands.rerun, self._random.choice([_SERVICE, *_BATCH]).name, None)

    def _any_node(self) -> str:
        return self._random.choice(list(self._cluster.nodes))

    def _observe(self, node: SimulatedNode, grant: LeaseGrant) -> None:
        for lease in grant.leases if node.is_up else ():
            last, self._last[lease.disk] = self._last.get(lease.disk), _Writer(node, node.loop, lease)
            self._cluster.counts[f"{lease.disk} disk mounted"] += 1
            if lease.volume and lease.volume not in node.volumes:
                self._invariants.fail(f"a task started on {node.name}, which does not have disk {lease.disk}")
            if last and lease.volume != last.lease.volume:
                self._cluster.counts["disk moved"] += 1
            if last is None or self._may_have_expired_early(lease, grant):
                continue
            if last.is_running:
                self._invariants.fail(f"two tasks run on disk {lease.disk}: {last.lease} and {lease}")
            if lease.token <= last.lease.token:
                self._invariants.fail(f"the token of disk {lease.disk} did not grow: {last.lease}, then {lease}")

    def _may_have_expired_early(self, lease: Lease, grant: LeaseGrant) -> bool:
        """Return whether a recent jump of a monotonic clock could have ended the disk's previous lease early.

        The guarantee does not cover such jumps. Only shared disks are affected, as a local disk's lease has no timeout.
        """
        since_jump = self._cluster.world.now - self._invariants.last_jump
        return lease.spec.kind == "shared" and since_jump < (grant.ttl or 0) / SECOND
