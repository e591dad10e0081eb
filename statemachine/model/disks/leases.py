"""Disk leases. A lease is one task's exclusive right to mount a disk.

The READY gate grants all of a task's leases in the command that places it. The node confirms them through the log with
`claim` before it mounts anything. When the task ends, its leases become RELEASING. A lease is deleted when the node
reports that the disk is unmounted, and only then can the next job have the disk.

A node may fall silent instead. Its lease on a local disk then stays until the node returns or is removed, since no
other node has the data. A shared disk can be used elsewhere, so its lease also has a deadline, which the node renews.
The task's supervisor kills the task before that deadline, and `kv/expiry.py` deletes the lease after it.

These stay true:

- A disk has at most one lease, because the table is keyed by disk. A task gets all of its disks, or none.
- Each lease has a larger fencing token than the one before it. A report with any other token is ignored.
- A lease is not released while its task is live, and only its own node can renew or release it.
- A deadline never moves earlier, because a supervisor may be relying on it.
"""

import enum

import msgspec
from msgspec.structs import replace

from statemachine.kernel import SECOND, App, Record, Transaction, View, costs
from statemachine.kernel.errors import Conflict, Denied
from statemachine.kernel.tables import watchable
from statemachine.model import events
from statemachine.model.cluster import nodes, record as cluster, upgrades
from statemachine.model.disks import records as disks
from statemachine.model.disks.records import DiskSpec, VolumeState
from statemachine.model.jobs import records as jobs
from statemachine.model.jobs.tasks import Task
from statemachine.model.kv import sessions

app = App("raftctl.leases")


class LeaseState(enum.StrEnum):
    """The state of a disk's lease, which is HELD from its task's placement until that task counts as ended."""

    HELD = "held"
    RELEASING = "releasing"
    """The task counts as ended, but its node has not yet confirmed that and unmounted the disk."""


class Lease(Record):
    """One task's exclusive right to mount one disk. `token` is its fencing token."""

    disk: str
    spec: DiskSpec = msgspec.field(name="shape")
    volume: str | None
    job: str
    task: str
    node: str
    token: int
    state: LeaseState = LeaseState.HELD
    error: str | None = msgspec.field(name="trouble", default=None)
    """The error that the node reported when it could not unmount the disk."""
    had_error: bool = msgspec.field(name="had_trouble", default=False)
    """Whether the last attempt to mount the disk failed, so the node must also report a success."""


class LeaseDeadline(Record):
    """The time, on the cluster clock, at which a task's leases on shared disks expire."""

    at: int


class LeaseGrant(Record):
    """The answer to a claim or a renewal: the task's leases, and how long they last."""

    leases: tuple[Lease, ...]
    ttl: int | None
    """The time for which the leases were renewed, in cluster clock units, or None if none of them can expire."""


leases = app.table("leases", Lease)
"""The current leases, keyed by the disk's name."""
by_node = watchable(leases.index("node", lambda lease: lease.node), "runner", own_rows=True)
by_task = leases.index("task", lambda lease: lease.task)
deadlines = app.table("deadlines", LeaseDeadline)
"""The lease deadlines, keyed by task ID. They have their own table so that a renewal wakes no watcher of leases."""
by_deadline = deadlines.index("deadline", lambda deadline: deadline.at)


def lease_ttl(view: View, job_name: str) -> int:
    """Return the normal TTL of a job's lease on a shared disk.

    It is twice the node TTL, so a task survives a daemon that returns within the node TTL. A batch job's lease lasts
    for its `lost_after`, if that is longer. No lease outlasts the longest session TTL, because that is how long a
    restored cluster waits for the leases that it does not know of.
    """
    ttl, job = 2 * cluster.get(view).node_ttl, view.get(jobs.jobs, job_name)
    if job and job.rollout is None and upgrades.is_done(view):
        ttl = max(ttl, int(jobs.current_spec(view, job).lost_after * SECOND))
    return min(ttl, sessions.MAX_TTL)


def of_task(view: View, task_id: str) -> list[Lease]:
    return [lease for _, lease in view.find(by_task, task_id)]


def describe_holder(view: View, lease: Lease) -> str:
    """Name a lease's task, job and node. Events store this text, so it must not change."""
    return f"task {lease.task[:8]} of job {lease.job}, on {nodes.name_of(view, lease.node)}"


def grant(tx: Transaction, task: Task, node_id: str, names: tuple[str, ...]) -> None:
    """Grant a task leases on the named disks. The caller must have checked that `queue.obstacle` finds nothing."""
    for disk in (disks.resolve(tx, name) for name in names):
        lease = Lease(disk.name, disk.spec, disk.volume, task.job, task.id, node_id, tx.next_token())
        if node_id in dict(disk.lacking) or ((volume := disks.volume_of(tx, disk)) and volume.error):
            lease = replace(lease, had_error=True)
        tx.put(leases, disk.name, lease)
        events.record(
            tx,
            "disk",
            disk.name,
            f"is leased to {describe_holder(tx, lease)}, with token {lease.token}",
            code="disk_leased",
        )
        if disk.spec.kind == "shared":
            tx.put(deadlines, task.id, LeaseDeadline(tx.clock + lease_ttl(tx, task.job)))
    disks.set_waiting(tx, task.job, ())


def begin_release(tx: Transaction, task_id: str) -> None:
    """Mark the leases of a task that has ended as RELEASING."""
    for lease in of_task(tx, task_id):
        tx.put(leases, lease.disk, replace(lease, state=LeaseState.RELEASING))


@costs.estimate(50)
@app.command(name="claim", role="runner", quota=False)
def claim(tx: Transaction, node_id: str, task_id: str) -> LeaseGrant:
    """Confirm and renew a task's leases, or raise `Conflict` if the task no longer holds them.

    A node calls this before it mounts anything, because its own copy of its leases may be out of date.
    """
    confirmed = renew(tx, node_id, task_id, False)
    if any(lease.state is not LeaseState.HELD for lease in confirmed.leases):
        raise Conflict("the cluster has given the task up", code="lease_releasing")
    return confirmed


@costs.estimate(50)
@app.command(name="renew", role="runner", quota=False)
def renew(tx: Transaction, node_id: str, task_id: str, before_stop: bool) -> LeaseGrant:
    """Extend the deadline of a task's leases on shared disks, and return all of its leases.

    A daemon that is about to stop passes `before_stop`, and gets the longest TTL. A deadline never moves earlier.
    """
    held = of_task(tx, task_id)
    if not held:
        raise Conflict("the task holds no lease any longer", code="lease_not_held")
    _require_own(held[0], node_id)
    if (deadline := tx.get(deadlines, task_id)) is None:
        return LeaseGrant(tuple(held), None)
    ttl = sessions.MAX_TTL if before_stop else lease_ttl(tx, held[0].job)
    tx.put(deadlines, task_id, LeaseDeadline(max(deadline.at, tx.clock + ttl)))
    return LeaseGrant(tuple(held), ttl)


@costs.estimate(200)
@app.command(name="report_unmount", role="runner", quota=False)
def report_unmount(tx: Transaction, node_id: str, disk: str, token: int, error: nodes.ReportedError) -> None:
    """Release a lease whose disk was unmounted, or record the `error` that prevented the unmount.

    A repeated or late report is ignored.
    """
    if (lease := reported_lease(tx, node_id, disk, token)) is None:
        return
    if lease.state is not LeaseState.RELEASING:
        raise Conflict("a lease is released only once its task has ended", code="lease_in_use")
    if error is None:
        drop(tx, lease, "was released")
    elif (error := error[: disks.MAX_ERROR]) != lease.error:
        tx.put(leases, disk, replace(lease, error=error))
        events.record(tx, "warning", disk, f"stays leased: {error}", code="disk_unmount_failed")


def drop(tx: Transaction, lease: Lease, how: str) -> None:
    """Delete a lease, and start any move that was waiting for it. `how` ends the sentence of the event."""
    tx.delete(leases, lease.disk)
    if all(other.spec.kind != "shared" for other in of_task(tx, lease.task)):
        tx.delete(deadlines, lease.task)
    events.record(tx, "disk", lease.disk, f"is free: the lease with token {lease.token} {how}", code="disk_released")
    disks.advance(tx, disks.incoming_of(tx, disks.resolve(tx, lease.disk)), VolumeState.FILLING)


def reported_lease(view: View, node_id: str, disk: str, token: int) -> Lease | None:
    """Return the lease that a node reports on, or None if the disk has no lease with this token any more.

    Raise `Denied` if the lease belongs to another node.
    """
    lease = view.get(leases, disk)
    if lease is None or lease.token != token:
        return None
    _require_own(lease, node_id)
    return lease


def _require_own(lease: Lease, node_id: str) -> None:
    if lease.node != node_id:
        raise Denied("a node may act only on its own leases")
