"""`cluster.disks`: named storage that one task at a time may write to."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import PurePosixPath

from statemachine.client.api import large_changes
from statemachine.client.api.base import Api, read_pages
from statemachine.client.jobspec.quantities import parse_size
from statemachine.client.rpc.connection import retry
from statemachine.client.rpc.retry import after_write
from statemachine.client.sync import Blocking
from statemachine.kernel.errors import Conflict, Invalid, Unavailable
from statemachine.kernel.public import public
from statemachine.model.cluster import nodes
from statemachine.model.disks import migration, provisioning, views as disk_views
from statemachine.model.disks.records import DiskSpec, Kind
from statemachine.model.disks.views import DiskInfo
from statemachine.protocol.requests import cluster as requests

_POLL = 0.03


@public
class AsyncDisks(Api):
    """Creates, lists, moves and removes disks."""

    async def create(
        self,
        name: str,
        *,
        kind: Kind = "dir",
        node: str | None = None,
        size: int | str | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> bool:
        """Create a disk, and wait until it can be used. Returns False if an identical disk existed already.

        Without `node`, a local disk goes to the node that this client is connected to, if that node can hold it.
        """
        try:
            size = parse_size(size) if isinstance(size, str) else size
            if size and size >= 2**60:
                raise ValueError("that size is too large for any disk")
            spec = DiskSpec(kind, size or 0, None if path is None else str(PurePosixPath(path)))
        except (ValueError, TypeError) as error:
            raise Invalid(str(error)) from None
        nearest = (await self._caller.request(requests.GetStatus())).node.id
        # A retry is safe without the request ID, and `nearest` may differ by then.
        own = self._caller.without_request_id()
        is_new = await own.call(provisioning.create, name, spec, node, nearest)
        with after_write():
            while (found := await self.inspect(name)).state == "provisioning" and not found.reason:
                await asyncio.sleep(_POLL)
        if found.state in ("provisioning", "failed", "lost"):
            if not is_new:
                raise Conflict(f"disk {name} is there already, but not ready: {found.reason}.\nSee `raftctl disk ls`.")
            if await own.call(provisioning.remove_unmade, name):
                raise Conflict(f"cannot make disk {name}: {found.reason}")
        return is_new

    async def list(self) -> list[DiskInfo]:
        """Return every disk, ordered by name."""
        return await read_pages(
            lambda last: self._caller.read(disk_views.disk_page, last.name if last else ""), disk_views.PAGE
        )

    async def inspect(self, name: str) -> DiskInfo:
        """Return one disk's location, state and holder."""
        return await self._caller.read(disk_views.inspect_disk, name)

    async def move(
        self, name: str, node: str, *, on_progress: Callable[[DiskInfo], object] = lambda _: None
    ) -> DiskInfo:
        """Copy a local disk to another node, verify the copy, and make that node its owner.

        A service that holds the disk is stopped during the move, and a batch task that holds it is waited for. The move
        continues if this call is interrupted. If the move fails, the disk stays where it was, and `Conflict` says why.
        """
        target = await self._caller.read(nodes.resolve_for_client, node)
        await self._caller.call(migration.begin, name, target.name)
        while (found := await retry(lambda: self.inspect(name))).move and found.move.node == target.name:
            on_progress(found)
            await asyncio.sleep(3 * _POLL)
        if found.node != target.name:
            raise Conflict(f"disk {name} is still on {found.node}: {found.reason}")
        return found

    async def cancel_move(self, name: str) -> bool:
        """Cancel a disk's move, so that it stays where it is. Returns whether it was moving."""
        return await self._caller.call(migration.cancel, name, "an operator asked")

    async def remove(self, name: str) -> None:
        """Remove a disk, and delete its data unless it is shared. A node that is down deletes it when it returns."""
        volume = await large_changes.remove(self._caller, provisioning.remove, "remove_disk", name)
        with contextlib.suppress(Unavailable):
            while await self._caller.read(disk_views.is_being_deleted, volume or ""):
                await asyncio.sleep(_POLL)


@public
class Disks(Blocking[AsyncDisks]):
    """The blocking form of `AsyncDisks`."""

    # `python -m tests.surface.blocking` writes the rest of this class from `AsyncDisks`.

    def create(
        self,
        name: str,
        *,
        kind: Kind = "dir",
        node: str | None = None,
        size: int | str | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> bool:
        """Create a disk, and wait until it can be used. Returns False if an identical disk existed already.

        Without `node`, a local disk goes to the node that this client is connected to, if that node can hold it.
        """
        return self._runner.run(lambda: self._inner.create(name, kind=kind, node=node, size=size, path=path))

    def list(self) -> list[DiskInfo]:
        """Return every disk, ordered by name."""
        return self._runner.run(lambda: self._inner.list())

    def inspect(self, name: str) -> DiskInfo:
        """Return one disk's location, state and holder."""
        return self._runner.run(lambda: self._inner.inspect(name))

    def move(self, name: str, node: str, *, on_progress: Callable[[DiskInfo], object] = lambda _: None) -> DiskInfo:
        """Copy a local disk to another node, verify the copy, and make that node its owner.

        A service that holds the disk is stopped during the move, and a batch task that holds it is waited for. The move
        continues if this call is interrupted. If the move fails, the disk stays where it was, and `Conflict` says why.
        """
        return self._runner.run(lambda: self._inner.move(name, node, on_progress=on_progress))

    def cancel_move(self, name: str) -> bool:
        """Cancel a disk's move, so that it stays where it is. Returns whether it was moving."""
        return self._runner.run(lambda: self._inner.cancel_move(name))

    def remove(self, name: str) -> None:
        """Remove a disk, and delete its data unless it is shared. A node that is down deletes it when it returns."""
        return self._runner.run(lambda: self._inner.remove(name))
