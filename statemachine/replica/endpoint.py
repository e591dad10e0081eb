"""A node's TLS port: the socket that it binds, and the address that it tells others."""

import socket
from typing import NamedTuple, Self

from statemachine.kernel.errors import Conflict, Invalid, Unavailable
from transports import interfaces, tls
from transports.address import Address, ListenAddress, is_wildcard


class Endpoint(NamedTuple):
    socket: socket.socket
    listen: ListenAddress
    """With the port that was really bound."""
    advertise: str | None

    @classmethod
    def bind(cls, listen: ListenAddress, advertise: str | None) -> Self:
        try:
            listener = tls.bind(listen)
        except OSError as error:
            cause = (error.strerror or str(error)).partition(" (")[0]
            raise Conflict(f"cannot listen on {listen}: {cause}.\nPick another address with --listen.") from None
        return cls(listener, ListenAddress(listen.host, listener.getsockname()[1]), advertise)

    def address(self, peer: Address | None = None) -> Address:
        """Where others can dial this node. Bound to every interface, it picks the one that faces `peer`."""
        try:
            if self.advertise:
                return Address.parse(self.advertise, self.listen.port)
        except ValueError as error:
            raise Invalid(f"cannot advertise that address: {error}") from None
        if not is_wildcard(self.listen.host):
            return Address(self.listen.host, self.listen.port)
        try:
            host = interfaces.host_facing(peer) if peer else interfaces.machine_host()
        except OSError as error:
            raise Unavailable(f"there is no route to {peer}: {error.strerror}") from None
        if host is None:
            raise Invalid("this machine has no address that others could dial.\nGive one with --advertise.")
        return Address(host, self.listen.port)
