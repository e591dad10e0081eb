"""A node on its machine, whatever its role: its directory, its port, and what it remembers of the cluster."""

import contextlib
import shutil
import socket
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from statemachine import files, forks
from statemachine.directory import DataDirectory, NodeFile, write_document
from statemachine.model import nodes
from statemachine.protocol.documents import HealthCheck
from statemachine.protocol.requests import Posting
from statemachine.protocol.routes import all_routes
from statemachine.raft.disk import DiskStorage
from statemachine.replica.endpoint import Endpoint
from transports import interfaces, unix
from transports.address import Address, is_loopback, is_wildcard


class Site:
    def __init__(self, directory: DataDirectory, node: NodeFile, endpoint: Endpoint) -> None:
        self.directory, self.node, self.endpoint = directory, node, endpoint
        unchanged = (node.listen, node.advertise) == (endpoint.listen, endpoint.advertise)
        self.address = endpoint.address(self.other_managers(), node.address if unchanged else None)
        self.update(address=self.address, listen=endpoint.listen, advertise=endpoint.advertise)
        if node.role == nodes.RUNNER:
            self._drop_replica()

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

    def update(self, **changes: Any) -> None:
        if (node := replace(self.node, **changes)) != self.node:
            write_document(self.directory.node_file, node)
            self.node = node

    def note(self, posting: Posting) -> None:
        """A runner goes on with a cluster that was restored, whose count of its demotions may be an older one."""
        if posting.incarnation > self.node.incarnation:
            self.update(incarnation=posting.incarnation, tenure=posting.tenure)
        with contextlib.suppress(OSError):  # On a full disk, the addresses that it knew will have to do.
            self.update(managers=posting.managers)

    def promote(self, tenure: int) -> None:
        DiskStorage(self.directory.raft, create=True).close()
        self.update(role=nodes.MANAGER, tenure=tenure)

    def demote(self) -> None:
        self.update(role=nodes.RUNNER, tenure=self.node.tenure + 1)
        self._drop_replica()

    @contextlib.contextmanager
    def local_socket(self) -> Iterator[socket.socket]:
        try:
            with unix.bind(self.directory.socket) as local, forks.withheld(local.fileno()):
                yield local
        finally:
            self.directory.socket.unlink(missing_ok=True)

    def _drop_replica(self) -> None:
        self.directory.pact.unlink(missing_ok=True)
        if self.directory.raft.exists():
            shutil.rmtree(self.directory.raft)
            files.sync_directory(self.directory.path)


def disk_check(directory: DataDirectory) -> HealthCheck:
    """Space is short below 100 MiB, or a fiftieth of a disk that is small."""
    total, _, free = shutil.disk_usage(directory.path)
    return HealthCheck("disk", free >= min(100 * 2**20, total / 50), f"{free / 2**20:,.0f} MiB free")
