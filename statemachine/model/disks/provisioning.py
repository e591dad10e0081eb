"""Creating and removing disks, and handling what nodes report about their volumes and mounts."""

from itertools import islice
from typing import Annotated

import msgspec
from msgspec.structs import replace

from statemachine.kernel import App, Record, Steps, Transaction, View
from statemachine.kernel.commands import StoredAs
from statemachine.kernel.errors import Conflict, Denied, Invalid
from statemachine.model import events
from statemachine.model.cluster import nodes, upgrades
from statemachine.model.disks import leases, migration, records as disks
from statemachine.model.disks.records import Disk, DiskSpec, Volume, VolumeState
from statemachine.model.jobs import change_record, records as jobs, schedules, spec as specs, tasks
from statemachine.model.names import check_name
from statemachine.model.scheduling import confinement
from statemachine.model.scheduling.eligibility import is_eligible
from statemachine.model.texts import quoted

app = App("raftctl.provisioning")

MAX_DISKS = 4096
MIN_BLOCK = 8 * 2**20
_MAX_LACKING = 64


class VolumeReport(Record):
    """A node's report on its progress in creating, filling or deleting a volume."""

    volume: str
    state: VolumeState
    """The volume's state when the node acted. The report is ignored if the state has changed since."""
    is_done: bool = False
    error: str | None = msgspec.field(name="trouble", default=None)
    copied: int = 0
    total: int = 0


def check(name: str, spec: DiskSpec) -> None:
    """Raise `Invalid` unless this name and spec are valid for a disk."""
    check_name("disk", name)
    if spec.kind == "block" and not MIN_BLOCK <= spec.size < 2**60:
        raise Invalid("a block disk needs a size, of at least 8 MiB")
    if spec.kind != "block" and spec.size:
        raise Invalid(f"a {spec.kind} disk has no size of its own. Only a block disk has")
    if (spec.kind == "shared") != (spec.path is not None):
        raise Invalid("a shared disk needs a path, and no other kind takes one")
    if spec.path is not None and not specs.is_absolute(spec.path):
        raise Invalid(f"{quoted(spec.path, 200)} must be an absolute path below /, with no . or .. in it")


@app.command(name="create", role="operator")
def create(
    tx: Transaction, name: str, spec: Annotated[DiskSpec, StoredAs("shape")], node: str | None, nearest: str
) -> bool:
    """Create a disk, and return True. Return False if the same disk exists already.

    Its volume goes on the node called `node`. If that is None, the node with the ID `nearest` is preferred.
    """
    check(name, spec)
    if node is not None and spec.kind == "shared":
        raise Invalid("a shared disk is on no one node: it goes wherever its job is placed")
    if spec.kind == "shared" and upgrades.is_done(tx) and not confinement.is_operator(tx):
        tx.put(confinement.approved_disks, name, confinement.Marker())
        confinement.replan(tx)
    if old := tx.get(disks.disks, name):
        _require_same(tx, old, spec, node)
        return False
    _check_against_others(tx, spec)
    owner = nodes.resolve(tx, node) if node is not None else _first_fit(tx, spec, nearest)
    if cause := migration.volume_refusal(tx, owner, spec):
        raise Conflict(f"cannot make disk {name}: {cause}")
    volume = Volume(disks.new_volume_id(tx, name, spec), name, owner.id, spec)
    tx.put(disks.volumes, volume.id, volume)
    tx.put(disks.disks, name, Disk(name, spec, volume.id))
    events.record(
        tx, "disk", name, f"was created, as {spec.path or f'a {spec.kind} disk on {owner.name}'}", code="disk_created"
    )
    return True


@app.command(name="remove", role="operator", quota=False)
def remove(tx: Transaction, name: str) -> str | None:
    """Remove a disk that no job uses, and return the ID of the volume that its node must now delete, if it has one."""
    change_record.require_none(tx)
    change_record.bounded(tx, check_unused(tx, name))
    return delete(tx, name)


def check_unused(view: View, name: str) -> Steps[None]:
    """Raise `Conflict` if the disk is leased, or if it is usable and an unfinished or recurring job needs it."""
    disk = disks.resolve(view, name)
    _require_no_lease(view, name)
    volume = disks.volume_of(view, disk)
    is_usable = disk.volume is None or (volume and volume.state is VolumeState.READY)

    def uses_it(job: jobs.JobRecord) -> bool:
        return any(name in spec.disk_names for spec in jobs.specs_to_run(view, job))

    if is_usable and (job := (yield from schedules.find_yet_to_run(view, uses_it))):
        raise Conflict(f"job {job.name} uses disk {name}.\nChange or remove that job first.", code="disk_in_use")


def delete(tx: Transaction, name: str) -> str | None:
    """Delete a disk's record, mark its volumes for deletion, and return the ID of the volume that held its data."""
    disk = disks.resolve(tx, name)
    _require_no_lease(tx, name)
    for each in (disks.volume_of(tx, disk), disks.incoming_of(tx, disk)):
        disks.advance(tx, each, VolumeState.DELETING)
    tx.delete(disks.disks, name)
    tx.delete(confinement.approved_disks, name)
    events.record(tx, "disk", name, "was removed", code="disk_removed")
    return disk.volume


def _require_no_lease(view: View, name: str) -> None:
    if lease := view.get(leases.leases, name):
        holder = leases.describe_holder(view, lease)
        raise Conflict(f"disk {name} is leased to {holder}.\nStop that job first.", code="disk_leased")


@app.command(name="remove_unmade", role="operator", quota=False)
def remove_unmade(tx: Transaction, name: str) -> bool:
    """Remove a disk whose creation failed, unless it has been created since. Return whether it was removed."""
    disk = disks.resolve(tx, name)
    volume = disks.volume_of(tx, disk)
    if is_unmade := disks.is_lost(tx, disk) or (volume is not None and volume.state is VolumeState.NEW):
        remove(tx, name)
    return is_unmade


@app.command(name="report", role="runner", quota=False)
def report(tx: Transaction, node_id: str, seen: VolumeReport) -> None:
    """Apply a node's report on one of its volumes. A repeated or late report is ignored."""
    volume = tx.get(disks.volumes, seen.volume)
    if volume and volume.node != node_id:
        raise Denied("a node may report only on its own volumes")
    if volume is None or volume.state is not seen.state or seen.state in (VolumeState.READY, VolumeState.AWAITED):
        return
    error = seen.error and seen.error[: disks.MAX_ERROR]
    if volume.state is VolumeState.FILLING and error:
        migration.abandon(tx, disks.resolve(tx, volume.disk), error)
    elif not seen.is_done:
        tx.put(disks.volumes, volume.id, replace(volume, error=error, copied=seen.copied, total=seen.total))
        if error and error != volume.error:
            events.record(tx, "warning", volume.disk, error, code="disk_error")
    elif volume.state is VolumeState.FILLING:
        migration.finish(tx, volume)
    elif volume.state is VolumeState.DELETING:
        tx.delete(disks.volumes, volume.id)
    elif volume.spec.kind == "shared":
        tx.delete(disks.volumes, volume.id)
        tx.put(disks.disks, volume.disk, replace(disks.resolve(tx, volume.disk), volume=None))
    else:
        disks.advance(tx, volume, VolumeState.READY)


@app.command(name="report_mount", role="runner", quota=False)
def report_mount(tx: Transaction, node_id: str, name: str, token: int, error: nodes.ReportedError) -> None:
    """Record whether a node could mount a leased disk.

    If a node cannot mount a shared disk and another node is left to try, the task is marked as evicted, so that its
    failure does not use up a retry.
    """
    if (lease := leases.reported_lease(tx, node_id, name, token)) is None:
        return
    disk, error = disks.resolve(tx, name), error and error[: disks.MAX_ERROR]
    if volume := disks.volume_of(tx, disk):
        tx.put(disks.volumes, volume.id, replace(volume, error=error))
        return
    others = [pair for pair in disk.lacking if pair[0] != node_id and tx.get(nodes.nodes, pair[0])]
    lacking = dict(others[:_MAX_LACKING]) | ({node_id: error} if error else {})
    tx.put(disks.disks, name, replace(disk, lacking=tuple(lacking.items())))
    task, is_first_failure = (
        tx.get(tasks.tasks, lease.task),
        node_id not in dict(disk.lacking) and len(others) < _MAX_LACKING,
    )
    if error and is_first_failure and task and not task.state.is_final:
        job_spec = confinement.for_placement(tx, jobs.spec_of(tx, task.job, task.iteration))
        if any(node.id not in lacking and is_eligible(node, job_spec) for node in tx.values(nodes.nodes)):
            tx.put(tasks.tasks, task.id, replace(task, evicted=True))


def require_no_disks(view: View, node: nodes.Node) -> None:
    """Raise `Conflict` if the node has the only copy of a disk."""
    if held := disks.held_by(view, node.id):
        first = "First" if node.state is nodes.NodeState.READY else f"It is {node.state}. Bring it back and"
        raise Conflict(
            f"{node.name} has the only copy of {', '.join(f'disk {disk.name}' for disk in held[:8])}.\n"
            f"{first} run `raftctl node drain --move-disks {node.name}`, or give its disks up with --force.",
            code="node_has_disks",
        )


def forget_node(tx: Transaction, node_id: str) -> None:
    """Delete the volumes and the local leases of a node that has been removed.

    The node may still be writing to a shared disk, so a lease on one is left to expire.
    """
    for _, lease in list(tx.find(leases.by_node, node_id)):
        if lease.spec.kind != "shared":
            leases.drop(tx, lease, "ended with its node")
    for _, volume in list(tx.find(disks.by_node, node_id)):
        if volume.state is not VolumeState.DELETING:
            migration.abandon(tx, disks.resolve(tx, volume.disk), f"{nodes.name_of(tx, node_id)} was removed")
        if volume.state is VolumeState.READY:
            events.record(tx, "warning", volume.disk, "was lost with its node", code="disk_lost")
        tx.delete(disks.volumes, volume.id)


def _require_same(view: View, old: Disk, spec: DiskSpec, node: str | None) -> None:
    volume = disks.volume_of(view, old)
    if disks.is_lost(view, old):
        raise Conflict(
            f"disk {old.name} was lost with its node.\nRun `raftctl disk rm {old.name}` first.", code="disk_lost"
        )
    if old.spec != spec:
        raise Conflict(f"disk {old.name} exists already, with another kind, size or path", code="disk_exists")
    if volume and node is not None and nodes.resolve(view, node).id != volume.node:
        raise Conflict(f"disk {old.name} is on {nodes.name_of(view, volume.node)}.\nSee `raftctl disk move`.")


def _check_against_others(view: View, spec: DiskSpec) -> None:
    if next(islice(view.values(disks.disks), MAX_DISKS - 1, None), None):
        raise Conflict(f"the cluster has reached its limit of {MAX_DISKS:,} disks", code="too_many_disks")
    for other in view.values(disks.disks) if spec.path else ():
        if other.spec.path and specs.overlap(other.spec.path, spec.path or ""):
            raise Conflict(f"disk {other.name} has the path {other.spec.path}, and two leases would cover one file")


def _first_fit(view: View, spec: DiskSpec, nearest: str) -> nodes.Node:
    """Choose a node for a new volume. If none is suitable, return the preferred one, whose refusal is reported."""
    by_preference = sorted(view.values(nodes.nodes), key=lambda node: (node.cordoned, node.id != nearest, node.name))
    return next((node for node in by_preference if not migration.volume_refusal(view, node, spec)), by_preference[0])
