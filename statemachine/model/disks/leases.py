"""Leases: one task's exclusive right to mount a disk, from its placement until its node confirms the unmount.

A lease on a shared disk also has a deadline, which the task's supervisor does not let it outlive.
"""

import enum

import msgspec
from msgspec.structs import replace

from statemachine.kernel import costs
from statemachine.kernel.app import App
from statemachine.kernel.errors import Conflict, Denied
from statemachine.kernel.records import Record
from statemachine.kernel.tables import watchable
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model import events
from statemachine.model.cluster import nodes, record as cluster
from statemachine.model.disks import records as disks
from statemachine.model.disks.records import DiskSpec, VolumeState
from statemachine.model.jobs.tasks import Task
from statemachine.model.kv import sessions

app = App("raftctl.leases")


class LeaseState(enum.StrEnum):
    HELD = "held"
    RELEASING = "releasing"
    """The cluster counts its task as ended. Its node has yet to say that it is, and that the disk is unmounted."""


class Lease(Record):
    disk: str
    spec: DiskSpec = msgspec.field(name="shape")
    volume: str | None
    job: str
    task: str
    node: str
    token: int
    state: LeaseState = LeaseState.HELD
    error: str | None = msgspec.field(name="trouble", default=None)
    """Why its node could not unmount the disk."""
    had_error: bool = msgspec.field(name="had_trouble", default=False)
    """The disk was last found not to mount, so the cluster wants to hear if it does."""


class Deadline(Record):
    at: int


class LeaseGrant(Record):
    leases: tuple[Lease, ...]
    ttl: int | None
    """None unless one of them can lapse."""


leases = app.table("leases", Lease)
"""By disk."""
by_node = watchable(leases.index("node", lambda lease: lease.node), "runner", own_rows=True)
by_task = leases.index("task", lambda lease: lease.task)
deadlines = app.table("deadlines", Deadline)
"""By task. They are apart from the leases, so that a renewal wakes nobody."""
by_deadline = deadlines.index("deadline", lambda deadline: deadline.at)


def lease_ttl(view: View) -> int:
    """Twice the node's, so that a task outlasts a daemon that is back within that."""
    return min(2 * cluster.get(view).node_ttl, sessions.MAX_TTL)


def of_task(view: View, task_id: str) -> list[Lease]:
    return [lease for _, lease in view.find(by_task, task_id)]


def describe_holder(view: View, lease: Lease) -> str:
    return f"task {lease.task[:8]} of job {lease.job}, on {nodes.name_of(view, lease.node)}"


def grant(tx: Transaction, task: Task, node_id: str, names: tuple[str, ...]) -> None:
    """The caller has seen that it is this task's turn for all of them."""
    for disk in (disks.resolve(tx, name) for name in names):
        lease = Lease(disk.name, disk.spec, disk.volume, task.job, task.id, node_id, tx.next_token())
        if node_id in dict(disk.lacking) or ((volume := disks.volume_of(tx, disk)) and volume.error):
            lease = replace(lease, had_error=True)
        tx.put(leases, disk.name, lease)
        events.record(tx, "disk", disk.name, f"is leased to {describe_holder(tx, lease)}, with token {lease.token}")
        if disk.spec.kind == "shared":
            tx.put(deadlines, task.id, Deadline(tx.clock + lease_ttl(tx)))
    disks.set_waiting(tx, task.job, ())


def begin_release(tx: Transaction, task_id: str) -> None:
    for lease in of_task(tx, task_id):
        tx.put(leases, lease.disk, replace(lease, state=LeaseState.RELEASING))


@costs.estimate(50)
@app.command(name="claim", role="runner", quota=False)
def claim(tx: Transaction, node_id: str, task_id: str) -> LeaseGrant:
    """What a node asks before it mounts anything. Its own copy of its leases may be out of date."""
    holding = renew(tx, node_id, task_id, False)
    if any(lease.state is not LeaseState.HELD for lease in holding.leases):
        raise Conflict("the cluster has given the task up", code="lease_releasing")
    return holding


@costs.estimate(50)
@app.command(name="renew", role="runner", quota=False)
def renew(tx: Transaction, node_id: str, task_id: str, before_stop: bool) -> LeaseGrant:
    """A daemon that is stopping gets the longest TTL. No deadline is brought forward: a supervisor may rely on it."""
    held = of_task(tx, task_id)
    if not held:
        raise Conflict("the task holds no lease any longer", code="lease_not_held")
    _require_own(held[0], node_id)
    if (deadline := tx.get(deadlines, task_id)) is None:
        return LeaseGrant(tuple(held), None)
    ttl = sessions.MAX_TTL if before_stop else lease_ttl(tx)
    tx.put(deadlines, task_id, Deadline(max(deadline.at, tx.clock + ttl)))
    return LeaseGrant(tuple(held), ttl)


@costs.estimate(200)
@app.command(name="report_unmount", role="runner", quota=False)
def report_unmount(tx: Transaction, node_id: str, disk: str, token: int, error: nodes.ReportedError) -> None:
    """With no `error`, the lease is released. A report that is repeated or late is ignored."""
    if (lease := reported_lease(tx, node_id, disk, token)) is None:
        return
    if lease.state is not LeaseState.RELEASING:
        raise Conflict("a lease is released only once its task has ended", code="lease_in_use")
    if error is None:
        drop(tx, lease, "was released")
    elif (error := error[: disks.MAX_ERROR]) != lease.error:
        tx.put(leases, disk, replace(lease, error=error))
        events.record(tx, "warning", disk, f"stays leased: {error}")


def drop(tx: Transaction, lease: Lease, how: str) -> None:
    tx.delete(leases, lease.disk)
    if all(other.spec.kind != "shared" for other in of_task(tx, lease.task)):
        tx.delete(deadlines, lease.task)
    events.record(tx, "disk", lease.disk, f"is free: the lease with token {lease.token} {how}")
    disks.advance(tx, disks.incoming_of(tx, disks.resolve(tx, lease.disk)), VolumeState.FILLING)


def reported_lease(view: View, node_id: str, disk: str, token: int) -> Lease | None:
    lease = view.get(leases, disk)
    if lease is None or lease.token != token:
        return None
    _require_own(lease, node_id)
    return lease


def _require_own(lease: Lease, node_id: str) -> None:
    if lease.node != node_id:
        raise Denied("a node may act only on its own leases")
