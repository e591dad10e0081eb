"""A running node's local state in either role: its directory, its address, and what it remembers of the cluster."""

import asyncio
import contextlib
import shutil
from collections.abc import Awaitable, Callable
from itertools import count
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from statemachine.kernel.errors import StorageError
from statemachine.model.cluster import nodes
from statemachine.model.cluster.instances import Instance
from statemachine.model.cluster.trust import Trust
from statemachine.node import free_space, instance_file
from statemachine.node.directory import DataDirectory, Document, NodeFile, write_document
from statemachine.node.endpoint import Endpoint
from statemachine.node.instance_file import InstanceFile
from statemachine.protocol.encryption import Key
from statemachine.protocol.requests.cluster import NodeAssignment
from statemachine.protocol.routes import all_routes
from statemachine.protocol.types import HealthCheck
from statemachine.raft.storage.disk import DiskStorage
from statemachine.runtime import files
from statemachine.runtime.concurrency import off_loop
from statemachine.runtime.logs import logger
from statemachine.runtime.reserve import reserve
from transports import interfaces
from transports.address import Address, is_loopback, is_wildcard

_SPARE, _SPARE_BYTES = "spare-space", 64 * 2**10
"""The name (`_SPARE`) and size (`_SPARE_BYTES`) of a file that only reserves disk space.

On a full disk, it is deleted to make room for `node.json` or `instances.json`.
"""
_FULL_PAUSE = 1.0


class NodeContext:
    """A running node's directory, endpoint and instance. It keeps `node.json` and `instances.json` up to date.

    The constructor blocks on disk writes, since nothing is being served yet. Later writes are done on a thread.
    """

    def __init__(
        self,
        directory: DataDirectory,
        node: NodeFile,
        endpoint: Endpoint,
        *,
        is_new: bool = False,
        encryption_key: Key | None = None,
    ) -> None:
        self.directory, self.node, self.endpoint = directory, node, endpoint
        self.encryption_key = encryption_key
        """The key of the node's log. A runner holds it too, for the log that it gets if it is promoted."""
        unchanged = (node.listen, node.advertise) == (endpoint.listen, endpoint.advertise)
        self.address = endpoint.address(self.other_managers(), node.address if unchanged else None)
        self._updating = asyncio.Lock()
        node = replace(node, address=self.address, listen=endpoint.listen, advertise=endpoint.advertise)
        self._save(replace(node, cluster=node.cluster_id))
        self._place = instance_file.place_of(directory)
        record = self._record_start(is_new)
        in_place = instance_file.is_in_place(directory)
        self.instance = Instance(record.instances[-1], self.address, record.instances[:-1], record.generation, in_place)
        self.has_moved = record.place is not None and not in_place
        """Whether the directory was copied or the machine rebooted. It is False for a directory of release 0.1."""
        if node.role == nodes.RUNNER:
            self._drop_replica()

    def accept_instance(self, generation: int | None) -> None:
        """Note in memory that the cluster has accepted this start of the node."""
        self.instance = self.instance.accepted(generation)

    async def record_acceptance(self) -> None:
        """Save that this start was accepted. If that fails, the next start only makes some needless checks."""
        instance = self.instance
        record = InstanceFile((*instance.earlier, instance.id), instance.generation, self._place)
        async with self._updating:
            with contextlib.suppress(OSError):
                await off_loop(self._write, self.directory.instances, record)

    def other_managers(self) -> list[Address]:
        """Return every address at which another manager may be found."""
        others = {manager: address for manager, address in self.node.managers.items() if manager != self.node.id}
        return all_routes(others, self.node.dialled)

    def local_host(self) -> str:
        """Return a host at which this machine can dial the node. The advertised host may be a router's."""
        if not is_wildcard(self.endpoint.listen.host):
            return self.endpoint.listen.host
        host, own = self.address.host, interfaces.machine_hosts()
        return host if host in own or is_loopback(host) else [*own, "localhost"][0]

    async def record_assignment(self, node_assignment: NodeAssignment) -> None:
        """Save the managers' addresses that the cluster has sent and, after a restore, its new incarnation.

        A runner stays in a restored cluster. It then takes over that cluster's count of its demotions, which may be
        lower.
        """
        if node_assignment.incarnation > self.node.incarnation:
            await self._update_when_possible(incarnation=node_assignment.incarnation, tenure=node_assignment.tenure)
        with contextlib.suppress(OSError):  # On a full disk, keep the addresses that were saved earlier.
            await self._update(managers=node_assignment.managers)

    async def record_trust(self, trust: Trust) -> None:
        """Save a trust document, unless the node holds a later one."""

        async def save() -> None:
            async with self._updating:
                if trust.serial > self.node.trusted.serial:
                    await off_loop(self._save, replace(self.node, **self.node.changes_to_trust(trust)))

        await self._retry_while_full(save)

    async def promote(self, tenure: int) -> None:
        """Create an empty Raft log, and then record that this node is a manager."""
        await self._retry_while_full(lambda: off_loop(self._create_replica))
        await self._update_when_possible(role=nodes.MANAGER, tenure=tenure)

    async def demote(self) -> None:
        """Record that this node is a runner, and then delete its Raft log."""
        await self._update_when_possible(role=nodes.RUNNER, tenure=self.node.tenure + 1)
        await off_loop(self._drop_replica)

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
                is_full = isinstance(error, OSError) and files.is_disk_full(error)
                if not (is_full or free_space.is_low(self.directory.path)):
                    raise
                if not tries:
                    logger.warning("waiting for disk space", cause=str(error))
            await asyncio.sleep(_FULL_PAUSE)

    def _record_start(self, is_new: bool) -> InstanceFile:
        """Add this start to `instances.json` before any other node hears of it, so that the next start lists it."""
        before = InstanceFile(place=self._place) if is_new else instance_file.read(self.directory)
        record = before.with_new_instance()
        self._write(self.directory.instances, record)
        return record

    def _save(self, node: NodeFile) -> None:
        if node != self.node:
            self._write(self.directory.node_file, node)
            self.node = node

    def _write(self, path: Path, document: Document) -> None:
        """Write a JSON file. On a full disk, delete the spare file to make room, and try again."""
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
        DiskStorage(self.directory.raft, self.encryption_key, create=True).close()

    def _drop_replica(self) -> None:
        self.directory.static_cluster.unlink(missing_ok=True)
        shutil.rmtree(self.directory.stored_files, ignore_errors=True)
        if self.directory.raft.exists():
            shutil.rmtree(self.directory.raft)
            files.sync_directory(self.directory.path)


async def disk_check(directory: DataDirectory) -> HealthCheck:
    """Return the status check of a directory's free space. If space is low it is slow, and runs on a thread."""
    if free_space.is_low(directory.path):
        return await off_loop(free_space.disk_check, directory.path)
    return free_space.disk_check(directory.path)
