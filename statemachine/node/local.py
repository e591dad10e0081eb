"""A node on its machine, whatever its role: its directory, its port, and what it remembers of the cluster."""

import asyncio
import contextlib
import shutil
import socket
from collections.abc import Awaitable, Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from statemachine.kernel.errors import StorageError
from statemachine.model.cluster import nodes
from statemachine.model.cluster.instances import Instance
from statemachine.node import free_space, instance_file
from statemachine.node.directory import DataDirectory, Document, NodeFile, write_document
from statemachine.node.endpoint import Endpoint
from statemachine.node.instance_file import InstanceFile
from statemachine.protocol.requests.cluster import NodeAssignment
from statemachine.protocol.routes import all_routes
from statemachine.protocol.types import HealthCheck
from statemachine.raft.storage.sqlite import DiskStorage
from statemachine.runtime import files, forks
from statemachine.runtime.concurrency import off_loop
from statemachine.runtime.logs import logger
from statemachine.runtime.reserve import reserve
from transports import interfaces, unix
from transports.address import Address, is_loopback, is_wildcard

_SPARE, _SPARE_BYTES = "spare-space", 64 * 2**10
"""A file that is deleted to make room for `node.json` or `instances.json` on a full disk."""
_FULL_PAUSE = 1.0


class NodeContext:
    """It blocks while it is made, when nothing is being served yet. Later changes are written on a thread."""

    def __init__(self, directory: DataDirectory, node: NodeFile, endpoint: Endpoint, *, is_new: bool = False) -> None:
        self.directory, self.node, self.endpoint = directory, node, endpoint
        unchanged = (node.listen, node.advertise) == (endpoint.listen, endpoint.advertise)
        self.address = endpoint.address(self.other_managers(), node.address if unchanged else None)
        self._updating = asyncio.Lock()
        self._save(replace(node, address=self.address, listen=endpoint.listen, advertise=endpoint.advertise))
        self._place = instance_file.place_of(directory)
        record = self._record_start(is_new)
        in_place = instance_file.is_in_place(directory)
        self.instance = Instance(record.instances[-1], self.address, record.instances[:-1], record.generation, in_place)
        self.has_moved = record.place is not None and not in_place
        """Its directory was copied, or its machine restarted. For one of release 0.1, that is not known."""
        if node.role == nodes.RUNNER:
            self._drop_replica()

    def accept_instance(self, generation: int | None) -> None:
        self.instance = self.instance.accepted(generation)

    async def record_acceptance(self) -> None:
        """If this write is lost, the next start takes more care than it needed to."""
        instance = self.instance
        record = InstanceFile((*instance.earlier, instance.id), instance.generation, self._place)
        async with self._updating:
            with contextlib.suppress(OSError):
                await off_loop(self._write, instance_file.path_in(self.directory), record)

    def other_managers(self) -> list[Address]:
        others = {manager: address for manager, address in self.node.managers.items() if manager != self.node.id}
        return all_routes(others, self.node.dialled)

    def local_host(self) -> str:
        """Its address as this machine can dial it. The advertised one may be a router's."""
        if not is_wildcard(self.endpoint.listen.host):
            return self.endpoint.listen.host
        own = interfaces.machine_hosts()
        return (
            self.address.host if self.address.host in own or is_loopback(self.address.host) else [*own, "localhost"][0]
        )

    async def note(self, node_assignment: NodeAssignment) -> None:
        """A runner goes on with a cluster that was restored, whose count of its demotions may be an older one."""
        if node_assignment.incarnation > self.node.incarnation:
            await self._update_when_possible(incarnation=node_assignment.incarnation, tenure=node_assignment.tenure)
        with contextlib.suppress(OSError):  # On a full disk, the addresses that it knew will have to do.
            await self._update(managers=node_assignment.managers)

    async def promote(self, tenure: int) -> None:
        await self._retry_while_full(lambda: off_loop(self._create_replica))
        await self._update_when_possible(role=nodes.MANAGER, tenure=tenure)

    async def demote(self) -> None:
        await self._update_when_possible(role=nodes.RUNNER, tenure=self.node.tenure + 1)
        await off_loop(self._drop_replica)

    @contextlib.contextmanager
    def local_socket(self) -> Iterator[socket.socket]:
        try:
            with unix.bind(self.directory.socket) as local, forks.not_inherited(local.fileno()):
                yield local
        finally:
            self.directory.socket.unlink(missing_ok=True)

    async def _update(self, **changes: Any) -> None:
        async with self._updating:
            if (node := replace(self.node, **changes)) != self.node:
                await off_loop(self._save, node)

    async def _update_when_possible(self, **changes: Any) -> None:
        await self._retry_while_full(lambda: self._update(**changes))

    async def _retry_while_full(self, write: Callable[[], Awaitable[None]]) -> None:
        for tries in count():
            try:
                await write()
                return
            except (OSError, StorageError) as error:
                if not (
                    free_space.is_low(self.directory.path) or (isinstance(error, OSError) and files.is_disk_full(error))
                ):
                    raise
                if not tries:
                    logger.warning("waiting for disk space", cause=str(error))
            await asyncio.sleep(_FULL_PAUSE)

    def _record_start(self, is_new: bool) -> InstanceFile:
        """An instance is on the disk before anyone hears of it, so the next start always lists it."""
        before = InstanceFile(place=self._place) if is_new else instance_file.read(self.directory)
        record = before.with_new_instance()
        self._write(instance_file.path_in(self.directory), record)
        return record

    def _save(self, node: NodeFile) -> None:
        if node != self.node:
            self._write(self.directory.node_file, node)
            self.node = node

    def _write(self, path: Path, document: Document) -> None:
        spare = self.directory.path / _SPARE
        try:
            write_document(path, document)
        except OSError as error:
            if not files.is_disk_full(error):
                raise
            spare.unlink(missing_ok=True)
            write_document(path, document)
        with contextlib.suppress(OSError), open(spare, "ab", opener=files.private) as file:
            reserve(file.fileno(), 0, _SPARE_BYTES)

    def _create_replica(self) -> None:
        shutil.rmtree(self.directory.raft, ignore_errors=True)  # An earlier try may have run out of space.
        DiskStorage(self.directory.raft, create=True).close()

    def _drop_replica(self) -> None:
        self.directory.static_cluster.unlink(missing_ok=True)
        if self.directory.raft.exists():
            shutil.rmtree(self.directory.raft)
            files.sync_directory(self.directory.path)


async def disk_check(directory: DataDirectory) -> HealthCheck:
    """When space is low, the check walks the node's directories."""
    if free_space.is_low(directory.path):
        return await off_loop(free_space.disk_check, directory.path)
    return free_space.disk_check(directory.path)
