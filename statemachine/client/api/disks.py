"""`cluster.disks`: named storage that one task at a time may write to."""

import asyncio
import builtins
import contextlib
import os
from collections.abc import Callable
from pathlib import PurePosixPath

from statemachine.client.api import large_changes
from statemachine.client.jobspec.quantities import parse_size
from statemachine.client.rpc.client import Caller
from statemachine.client.rpc.connection import retry
from statemachine.client.rpc.retry import after_a_change
from statemachine.client.sync import Blocking, blocking
from statemachine.kernel.errors import Conflict, Invalid, Unavailable
from statemachine.model.cluster import nodes
from statemachine.model.disks import migration, provisioning, views as disk_views
from statemachine.model.disks.records import DiskSpec, Kind
from statemachine.model.disks.views import DiskInfo
from statemachine.protocol.requests import cluster as requests

_POLL = 0.03


class AsyncDisks:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def create(
        self,
        name: str,
        *,
        kind: Kind = "dir",
        node: str | None = None,
        size: int | str | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> bool:
        """Make a disk, and return once it can be used. Returns False if the same one was there already.

        With no `node`, a local disk goes to the node that this client talks to, if that can have it.
        """
        try:
            size = parse_size(size) if isinstance(size, str) else size
            if size and size >= 2**60:
                raise ValueError("that size is too large for any disk")
            shape = DiskSpec(kind, size or 0, None if path is None else str(PurePosixPath(path)))
        except (ValueError, TypeError) as error:
            raise Invalid(str(error)) from None
        nearest = (await self._caller.request(requests.GetStatus())).node.id
        own = self._caller.anew()  # Repeating this is safe with no request ID, and `nearest` may differ by then.
        is_new = await own.call(provisioning.create, name, shape, node, nearest)
        with after_a_change():
            while (found := await self.inspect(name)).state == "provisioning" and not found.reason:
                await asyncio.sleep(_POLL)
        if found.state in ("provisioning", "failed", "lost"):
            if not is_new:
                raise Conflict(f"disk {name} is there already, but not ready: {found.reason}.\nSee `raftctl disk ls`.")
            if await own.call(provisioning.remove_unmade, name):
                raise Conflict(f"cannot make disk {name}: {found.reason}")
        return is_new

    async def list(self) -> builtins.list[DiskInfo]:
        found: builtins.list[DiskInfo] = []
        while True:
            found += (page := await self._caller.read(disk_views.disk_page, found[-1].name if found else ""))
            if len(page) < disk_views.PAGE:
                return found

    async def inspect(self, name: str) -> DiskInfo:
        return await self._caller.read(disk_views.inspect_disk, name)

    async def move(
        self, name: str, node: str, *, on_progress: Callable[[DiskInfo], object] = lambda _: None
    ) -> DiskInfo:
        """Copy a local disk to another node, verify the copy, and make that node its owner.

        A service that holds it is stopped meanwhile, and a batch task is waited for. The move belongs to the cluster:
        it goes on if this call is interrupted. If it fails, the disk stays where it was, and `Conflict` says why.
        """
        target = await self._caller.read(nodes.resolve, node)
        await self._caller.call(migration.begin, name, target.name)
        while (found := await retry(lambda: self.inspect(name))).move and found.move.node == target.name:
            on_progress(found)
            await asyncio.sleep(3 * _POLL)
        if found.node != target.name:
            raise Conflict(f"disk {name} is still on {found.node}: {found.reason}")
        return found

    async def cancel_move(self, name: str) -> bool:
        """Leave a disk where it is. Returns whether it was moving."""
        return await self._caller.call(migration.cancel, name, "an operator asked")

    async def remove(self, name: str) -> None:
        """Delete a disk and, unless it is shared, all that is on it. A node that is away does so when it is back."""
        volume = await large_changes.remove(self._caller, provisioning.remove, "remove_disk", name)
        with contextlib.suppress(Unavailable):
            while await self._caller.read(disk_views.is_being_deleted, volume or ""):
                await asyncio.sleep(_POLL)


class Disks(Blocking[AsyncDisks]):
    """The blocking form of `AsyncDisks`."""

    create = blocking(AsyncDisks.create)
    list = blocking(AsyncDisks.list)
    inspect = blocking(AsyncDisks.inspect)
    move = blocking(AsyncDisks.move)
    cancel_move = blocking(AsyncDisks.cancel_move)
    remove = blocking(AsyncDisks.remove)
