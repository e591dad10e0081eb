"""`/v1/disks`."""

import msgspec
from litestar import Response, Router, delete, get, post
from litestar.params import FromPath

import statemachine as sm
from raftctl.api.http.access import Client, CurrentVisitor
from raftctl.api.http.documents import Removed
from raftctl.api.http.parameters import DEFAULT_LIMIT, After, AnyRequest, Limit, page, rows
from statemachine.model.disks import views as disk_views
from statemachine.model.disks.records import Kind


class NewDisk(msgspec.Struct, forbid_unknown_fields=True):
    """A disk to create. `path` is where the nodes have a shared disk's folder."""

    name: str
    kind: Kind = "dir"
    node: str | None = None
    size: int | str | None = None
    path: str | None = None


class CreatedDisk(msgspec.Struct):
    """A disk, and whether it is new."""

    changed: bool
    disk: sm.DiskInfo


class Destination(msgspec.Struct, forbid_unknown_fields=True):
    node: str


@get("/")
async def list_disks(
    request: AnyRequest, visitor: CurrentVisitor, after: After = "", limit: Limit = DEFAULT_LIMIT
) -> Response[list[sm.DiskInfo]]:
    """List the disks by name."""

    async def read_after(last: sm.DiskInfo | None) -> list[sm.DiskInfo]:
        return await visitor.caller.read(disk_views.disk_page, last.name if last else after)

    return await page(request, rows(read_after, disk_views.PAGE), limit, lambda disk: disk.name)


@post("/", status_code=200)
async def create_disk(cluster: Client, data: NewDisk) -> CreatedDisk:
    """Create a disk, and wait until it can be used."""
    changed = await cluster.disks.create(data.name, kind=data.kind, node=data.node, size=data.size, path=data.path)
    return CreatedDisk(changed, await cluster.disks.inspect(data.name))


@get("/{disk:str}")
async def get_disk(cluster: Client, disk: FromPath[str]) -> sm.DiskInfo:
    """Return a disk's location, state and holder."""
    return await cluster.disks.inspect(disk)


@delete("/{disk:str}", status_code=200)
async def remove_disk(cluster: Client, disk: FromPath[str]) -> Removed:
    """Remove a disk, and delete its data unless it is shared."""
    await cluster.disks.remove(disk)
    return Removed(disk)


@post("/{disk:str}/move", status_code=200)
async def move_disk(cluster: Client, disk: FromPath[str], data: Destination) -> sm.DiskInfo:
    """Move a local disk to another node, and wait until it is there. The move goes on if the client leaves."""
    return await cluster.disks.move(disk, data.node)


@delete("/{disk:str}/move", status_code=200)
async def cancel_move(cluster: Client, disk: FromPath[str]) -> sm.DiskInfo:
    """Cancel a disk's move, if it has one."""
    await cluster.disks.cancel_move(disk)
    return await cluster.disks.inspect(disk)


router = Router(
    "/disks", route_handlers=[list_disks, create_disk, get_disk, remove_disk, move_disk, cancel_move], tags=["disks"]
)
