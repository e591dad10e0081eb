"""A member on a real machine: its data directory, its TLS port and its Unix socket."""

import contextlib
import ssl
import time
from collections.abc import AsyncIterator
from functools import partial
from random import Random

from msgspec.structs import replace

from statemachine import files
from statemachine.concurrency import race
from statemachine.directory import DataDirectory, NodeFile, write_document
from statemachine.kernel.errors import Diverged, Removed, StorageError
from statemachine.model import nodes
from statemachine.raft.disk import DiskStorage
from statemachine.replica.endpoint import Endpoint
from statemachine.replica.member import Member
from statemachine.replica.profile import Host, Profile
from transports import tls, unix
from transports.address import Address
from transports.certificates import Authority


class Server:
    def __init__(self, directory: DataDirectory, endpoint: Endpoint, member: Member, context: ssl.SSLContext) -> None:
        self.member = member
        self._directory, self._endpoint, self._context = directory, endpoint, context

    async def run(self) -> None:
        """Serve until cancelled, or raise why this node must stop."""
        gateway = self.member.gateway
        try:
            with unix.bind(self._directory.socket) as local:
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
async def open_server(directory: DataDirectory, node: NodeFile, endpoint: Endpoint) -> AsyncIterator[Server]:
    """Verify and load a directory whose lock the caller holds."""
    directory.check_not_banned()
    with contextlib.closing(DiskStorage(directory.raft)) as storage:
        address = _remember_address(directory, node, endpoint)
        authority, client_context, server_context = _credentials(directory, node, address)
        profile = Profile(node.id, node.name, address, node.incarnation, authority, node.managers)
        member = Member(profile, Host(storage, partial(tls.dial, context=client_context), time.time, Random()))
        await member.engine.restore()
        yield Server(directory, endpoint, member, server_context)


def _remember_address(directory: DataDirectory, node: NodeFile, endpoint: Endpoint) -> Address:
    if node.address and (node.listen, node.advertise) == (endpoint.listen, endpoint.advertise):
        return node.address
    address = endpoint.address(next((peer for other, peer in node.managers.items() if other != node.id), None))
    moved = replace(node, address=address, listen=endpoint.listen, advertise=endpoint.advertise)
    write_document(directory.node_file, moved)
    return address


def _credentials(
    directory: DataDirectory, node: NodeFile, address: Address
) -> tuple[Authority, ssl.SSLContext, ssl.SSLContext]:
    """A manager holds the CA's key, so it issues its own certificate, and needs no quorum for that."""
    own = directory.certificate, directory.key
    try:
        authority = Authority(directory.authority_certificate.read_bytes(), directory.authority_key.read_bytes())
        certificate = authority.issue(directory.key.read_bytes(), node.id, nodes.MANAGER, [address.host])
        files.replace(directory.certificate, certificate)
        return authority, tls.client_context(authority.certificate, own), tls.server_context(authority.certificate, own)
    except (OSError, ValueError) as error:
        raise StorageError(f"cannot use the keys and certificates in {directory.path}: {error}") from None
