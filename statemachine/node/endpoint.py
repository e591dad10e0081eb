"""A node's listening sockets: its TLS port, with the address that it advertises, and its local Unix socket."""

import contextlib
import socket
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from statemachine.kernel.errors import Conflict, Invalid
from statemachine.node.directory import DataDirectory
from statemachine.runtime import forks
from transports import interfaces, listening, unix
from transports.address import Address, ListenAddress, is_loopback, is_wildcard


class Endpoint(NamedTuple):
    """A bound TCP socket, with the options that decide which address other nodes are told to dial."""

    socket: socket.socket
    listen: ListenAddress
    """The address that was bound, with the actual port if port 0 was asked for."""
    advertise: str | None

    @classmethod
    def bind(cls, listen: ListenAddress, advertise: str | None, option: str = "--listen") -> Self:
        """Bind a listening socket, or raise `Conflict` with advice that names the command-line `option`."""
        try:
            listener = listening.bind(listen)
        except OSError as error:
            cause = (error.strerror or str(error)).partition(" (")[0]
            raise Conflict(
                f"cannot listen on {listen}: {cause}.\nPick another address with {option}.", code="cannot_listen"
            ) from None
        return cls(listener, ListenAddress(listen.host, listener.getsockname()[1]), advertise)

    def address(self, peers: Iterable[Address] = (), former: Address | None = None) -> Address:
        """Return the address at which other nodes can dial this one.

        A node that listens on every interface keeps its `former` address while the machine still has it. Otherwise it
        uses the address of the interface that leads to one of `peers`.
        """
        try:
            if self.advertise:
                return Address.parse(self.advertise, self.listen.port)
        except ValueError as error:
            raise Invalid(f"cannot advertise that address: {error}.\nGive another with --advertise.") from None
        if not is_wildcard(self.listen.host):
            return Address(self.listen.host, self.listen.port)
        family = self.socket.family if self.listen.host else socket.AF_UNSPEC
        own = interfaces.machine_hosts(family)
        if former and former.host in own:
            return Address(former.host, self.listen.port)
        peers = list(peers)
        # Advertise loopback only if every peer is on loopback. A single such peer may be the near end of a tunnel.
        remote = [peer for peer in peers if not is_loopback(peer.host)]
        facing = (interfaces.source_host_for(peer, family) for peer in remote or peers)
        usable = (host for host in facing if host and not (remote and is_loopback(host)))
        if (host := next(usable, None) or next(iter(own), None)) is None:
            raise Invalid("this machine has no address that others could dial.\nGive one with --advertise.")
        return Address(host, self.listen.port)


@contextlib.contextmanager
def local_socket(directory: DataDirectory) -> Iterator[socket.socket]:
    """Bind the Unix socket through which clients on this machine reach the node, and delete it when the block ends."""
    try:
        with unix.bind(directory.socket) as local, forks.not_inherited(local.fileno()):
            yield local
    finally:
        directory.socket.unlink(missing_ok=True)
