"""Disks, and the volumes that hold them. A volume names one node, which is shown no other's."""

import enum
from typing import Literal

import msgspec
from msgspec.structs import replace

from statemachine.kernel.app import App
from statemachine.kernel.errors import NotFound
from statemachine.kernel.records import Record
from statemachine.kernel.tables import watchable
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model.names import new_id
from statemachine.model.texts import quoted

app = App("raftctl.disks")
waiters_app = App("raftctl.waiters")

Kind = Literal["dir", "block", "shared"]
MAX_ERROR = 500


class VolumeState(enum.StrEnum):
    NEW = "new"
    """Its node is to make it or, for a shared disk, to see that the path is there."""
    AWAITED = "awaited"
    """A move will fill it, once the disk's lease has been released."""
    FILLING = "filling"
    READY = "ready"
    DELETING = "doomed"


TRANSITIONS = {
    VolumeState.NEW: {VolumeState.READY, VolumeState.DELETING},
    VolumeState.AWAITED: {VolumeState.FILLING, VolumeState.DELETING},
    VolumeState.FILLING: {VolumeState.READY, VolumeState.DELETING},
    VolumeState.READY: {VolumeState.DELETING},
}
"""A node deletes only what is DOOMED, and never makes again what is READY."""


class DiskSpec(Record):
    kind: Kind
    size: int = 0
    """Of a block disk."""
    path: str | None = None
    """Of a shared one."""


class Source(Record):
    node: str
    volume: str


class Volume(Record):
    id: str
    disk: str
    node: str
    spec: DiskSpec = msgspec.field(name="shape")
    state: VolumeState = VolumeState.NEW
    source: Source | None = None
    error: str | None = msgspec.field(name="trouble", default=None)
    """This and the next two are what its node has reported."""
    copied: int = 0
    total: int = 0


class Disk(Record):
    name: str
    spec: DiskSpec = msgspec.field(name="shape")
    volume: str | None
    """A shared disk has none, once its path has been seen."""
    incoming: str | None = None
    """The volume to which it is moving."""
    move_failure: str | None = None
    """Why its last move was called off."""
    lacking: tuple[tuple[str, str], ...] = ()
    """The nodes that could not use a shared disk when they last tried, each with why."""


disks = app.table("disks", Disk)
moving = disks.index("moving", lambda disk: bool(disk.incoming) or None)
volumes = app.table("volumes", Volume)
by_node = watchable(volumes.index("node", lambda volume: volume.node), "runner", own_rows=True)


def resolve(view: View, name: str) -> Disk:
    if (disk := view.get(disks, name)) is None:
        raise NotFound(f"there is no disk called {quoted(name)}.\nRun `raftctl disk ls`, or `raftctl disk create`.")
    return disk


def new_volume_id(tx: Transaction, disk: str, disk_spec: DiskSpec) -> str:
    """It names a directory, and so tells an operator, or a node with no cluster, what is in that."""
    return f"{disk}-{new_id(tx)}.{disk_spec.kind}"


def volume_of(view: View, disk: Disk) -> Volume | None:
    return view.get(volumes, disk.volume or "")


def incoming_of(view: View, disk: Disk) -> Volume | None:
    return view.get(volumes, disk.incoming or "")


def is_lost(view: View, disk: Disk) -> bool:
    """Its node was removed."""
    return disk.volume is not None and volume_of(view, disk) is None


def held_by(view: View, node_id: str) -> list[Disk]:
    """The disks whose only whole copy is on this node."""
    whole = (volume for _, volume in view.find(by_node, node_id) if volume.state is VolumeState.READY)
    return [resolve(view, volume.disk) for volume in whole]


def advance(tx: Transaction, volume: Volume | None, state: VolumeState) -> None:
    if volume and state in TRANSITIONS.get(volume.state, ()):
        tx.put(volumes, volume.id, replace(volume, state=state, error=None))


class Waiter(Record):
    job: str
    disk: str
    ticket: int


waiters = waiters_app.table("waiters", Waiter, key=tuple[str, str])
waiters_in_order = waiters.index("line", lambda waiter: (waiter.disk, waiter.ticket))
_waiters_by_job = waiters.index("job", lambda waiter: waiter.job)


def set_waiting(tx: Transaction, job: str, names: tuple[str, ...]) -> None:
    """Have a job wait for exactly these. It keeps its place only if they are the ones that it was waiting for."""
    places = [waiter for _, waiter in tx.find(_waiters_by_job, job)]
    if [waiter.disk for waiter in places] == sorted(names):
        return
    for waiter in places:
        tx.delete(waiters, (job, waiter.disk))
    ticket = tx.next_token()
    for disk in names:
        tx.put(waiters, (job, disk), Waiter(job, disk, ticket))
