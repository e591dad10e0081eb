"""A member on a real machine: its data directory, its TLS port and its Unix socket."""

import contextlib
import time
from collections.abc import AsyncIterator
from functools import partial
from random import Random

from msgspec.structs import replace

from statemachine import files, forks
from statemachine.concurrency import race
from statemachine.directory import DataDirectory, NodeFile, write_document
from statemachine.kernel.app import App
from statemachine.kernel.errors import Diverged, Removed, StorageError
from statemachine.model import nodes
from statemachine.raft.disk import DiskStorage
from statemachine.raft.storage import Storage
from statemachine.replica.endpoint import Endpoint
from statemachine.replica.member import Member
from statemachine.replica.profile import Host, Profile
from statemachine.replica.shared_secret import Pact
from transports import tls, unix
from transports.address import Address
from transports.certificates import Authority, certificate_fingerprint, public_key

Apps = tuple[App, ...]


class Server:
    def __init__(
        self,
        directory: DataDirectory,
        node: NodeFile,
        endpoint: Endpoint,
        storage: Storage,
        apps: Apps,
        pact: Pact | None,
    ) -> None:
        self._directory, self._endpoint = directory, endpoint
        address = _remember_address(directory, node, endpoint)
        try:
            authority = Authority(directory.authority_certificate.read_bytes(), directory.authority_key.read_bytes())
            own = _certify(directory, authority, node, address)
            self.client_context = tls.client_context(authority.certificate, own)
            self._context = tls.server_context(authority.certificate, own)
        except (OSError, ValueError) as error:
            raise StorageError(f"cannot use the keys and certificates in {directory.path}: {error}") from None
        binding = certificate_fingerprint(own[0])
        profile = Profile(node.id, node.name, address, node.incarnation, authority, node.managers, pact, binding)
        host = Host(storage, partial(tls.dial, context=self.client_context), time.time, Random())
        self.member = Member(profile, host, apps)

    async def run(self) -> None:
        """Serve until cancelled, or raise why this node must stop."""
        gateway = self.member.gateway
        try:
            with (
                unix.bind(self._directory.socket) as local,
                forks.withheld(local.fileno()),
            ):
                await race(
                    self.member.run(),
                    tls.serve(self._endpoint.socket, self._context, gateway.attend_remote),
                    unix.serve(local, gateway.attend_local),
                )
        except (Removed, Diverged) as error:
            self._directory.ban(error)
            raise
        finally:
            self._directory.socket.unlink(missing_ok=True)


@contextlib.asynccontextmanager
async def open_server(
    directory: DataDirectory, node: NodeFile, endpoint: Endpoint, apps: Apps = (), pact: Pact | None = None
) -> AsyncIterator[Server]:
    """Verify and load a directory whose lock the caller holds."""
    directory.check_not_banned()
    with contextlib.closing(DiskStorage(directory.raft)) as storage:
        server = Server(directory, node, endpoint, storage, apps, pact)
        await server.member.engine.restore()
        yield server


def _remember_address(directory: DataDirectory, node: NodeFile, endpoint: Endpoint) -> Address:
    if node.address and (node.listen, node.advertise) == (endpoint.listen, endpoint.advertise):
        return node.address
    address = endpoint.address(next((peer for other, peer in node.managers.items() if other != node.id), None))
    moved = replace(node, address=address, listen=endpoint.listen, advertise=endpoint.advertise)
    write_document(directory.node_file, moved)
    return address


def _certify(directory: DataDirectory, authority: Authority, node: NodeFile, address: Address) -> tls.Credential:
    """A manager holds the CA's key, so it issues its own certificate, and needs no quorum for that."""
    key = directory.key.read_bytes()
    certificate = authority.issue(public_key(key), node.id, nodes.MANAGER, [address.host])
    files.replace(directory.certificate, certificate)
    return certificate, key
