"""A node's TLS port: the socket that it binds, and the address that it tells others."""

import socket
from collections.abc import Iterable
from typing import NamedTuple, Self

from statemachine.kernel.errors import Conflict, Invalid
from transports import interfaces, listening
from transports.address import Address, ListenAddress, is_loopback, is_wildcard


class Endpoint(NamedTuple):
    socket: socket.socket
    listen: ListenAddress
    """With the port that was really bound."""
    advertise: str | None

    @classmethod
    def bind(cls, listen: ListenAddress, advertise: str | None, option: str = "--listen") -> Self:
        try:
            listener = listening.bind(listen)
        except OSError as error:
            cause = (error.strerror or str(error)).partition(" (")[0]
            raise Conflict(f"cannot listen on {listen}: {cause}.\nPick another address with {option}.") from None
        return cls(listener, ListenAddress(listen.host, listener.getsockname()[1]), advertise)

    def address(self, peers: Iterable[Address] = (), former: Address | None = None) -> Address:
        """Where others can dial this node.

        Bound to every interface, it keeps its `former` address while the machine has it, or else faces a peer.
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
        # Loopback will do only in a cluster that is all on this machine. A tunnel's near end says nothing of that.
        remote = [peer for peer in peers if not is_loopback(peer.host)]
        facing = (interfaces.source_host_for(peer, family) for peer in remote or peers)
        usable = (host for host in facing if host and not (remote and is_loopback(host)))
        if (host := next(usable, None) or next(iter(own), None)) is None:
            raise Invalid("this machine has no address that others could dial.\nGive one with --advertise.")
        return Address(host, self.listen.port)
