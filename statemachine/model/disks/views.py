"""The queries that show disks to users. The fields of their results are the JSON that the command line prints."""

from itertools import islice

import msgspec

from statemachine.kernel import App, View
from statemachine.kernel.public import public
from statemachine.model.cluster import nodes
from statemachine.model.disks import leases, records as disks
from statemachine.model.disks.records import Disk, Volume, VolumeState

app = App("raftctl.disk_listings")

PAGE = 200
_WAITERS_LISTED = 20


@public
class DiskMove(msgspec.Struct, frozen=True):
    """The progress of a disk's move to the node called `node`."""

    node: str
    copied: int
    total: int
    """The number of bytes to copy. It is 0 until the copy has begun."""


@public
class DiskInfo(msgspec.Struct, frozen=True):
    """A summary of one disk and its lease."""

    name: str
    kind: str
    node: str | None
    """The name of the node that has the disk. For a shared disk, it is the node of the task that holds it."""
    state: str
    """One of provisioning, failed, ready, leased, releasing, moving and lost."""
    holder: str | None
    """The ID of the task that has the lease."""
    token: int | None
    job: str | None
    size: int | None
    path: str | None
    volume: str | None
    """The name of a local disk's directory, under `disks` in its node's data directory."""
    waiting: list[str]
    """The names of the first jobs in the disk's queue."""
    move: DiskMove | None
    reason: str | None


@app.query(name="inspect_disk", role="reader")
def inspect_disk(view: View, name: str) -> DiskInfo:
    disk = disks.resolve(view, name)
    volume, lease = disks.volume_of(view, disk), view.get(leases.leases, name)
    incoming, is_local = disks.incoming_of(view, disk), disk.spec.kind != "shared"
    place = volume if is_local else lease
    return DiskInfo(
        name=name,
        kind=disk.spec.kind,
        node=nodes.name_of(view, place.node) if place else None,
        state=_state(view, disk, volume, lease),
        holder=lease.task if lease else None,
        token=lease.token if lease else None,
        job=lease.job if lease else None,
        size=disk.spec.size or None,
        path=disk.spec.path,
        volume=disk.volume if is_local else None,
        waiting=[waiter.job for _, waiter in islice(view.find(disks.waiters_in_order, name), _WAITERS_LISTED)],
        move=DiskMove(nodes.name_of(view, incoming.node), incoming.copied, incoming.total) if incoming else None,
        reason=_reason(view, disk, volume, lease),
    )


@app.query(name="disk_page", role="reader")
def disk_page(view: View, after: str) -> list[DiskInfo]:
    """Return a page of disk summaries in order of name, beginning after the name `after`."""
    return [inspect_disk(view, name) for name, _ in islice(view.items(disks.disks, after + "\0"), PAGE)]


@app.query(name="is_being_deleted", role="reader")
def is_being_deleted(view: View, volume_id: str) -> bool:
    """Return whether a removed disk's volume still exists on a node that is up and has reported no error."""
    volume = view.get(disks.volumes, volume_id)
    return bool(volume and not volume.error and nodes.require(view, volume.node).state is nodes.NodeState.READY)


def _state(view: View, disk: Disk, volume: Volume | None, lease: leases.Lease | None) -> str:
    if disks.is_lost(view, disk):
        return "lost"
    if volume and volume.state is VolumeState.NEW:
        return "failed" if volume.error else "provisioning"
    if disk.incoming:
        return "moving"
    return "ready" if lease is None else "leased" if lease.state is leases.LeaseState.HELD else "releasing"


def _reason(view: View, disk: Disk, volume: Volume | None, lease: leases.Lease | None) -> str | None:
    if disks.is_lost(view, disk):
        return "its node was removed"
    for node_id, error in ((each.node, each.error) for each in (lease, volume) if each):
        node = view.get(nodes.nodes, node_id)
        if node is None or node.state is not nodes.NodeState.READY:
            return f"{nodes.name_of(view, node_id)} is {node.state if node else 'removed'}"
        if error:
            return error
    if disk.move_failure:
        return f"its last move was called off: {disk.move_failure}"
    return "; ".join(why for _, why in disk.lacking[:3]) or None
