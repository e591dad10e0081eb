"""The requests that a peer with no certificate may make: to join, to form a cluster, and to renew its certificate."""

from typing import Annotated

import msgspec

from statemachine.model.cluster.join import JoinRequest
from statemachine.protocol.rpc import Request
from transports.address import Address

MAX_HOSTS = 32


class Admission(msgspec.Struct):
    """The answer to a successful join: the node's name, role and certificate, and how to reach the managers."""

    name: str
    role: str
    incarnation: str
    authority: bytes
    certificate: bytes
    managers: dict[str, Address]
    admitted_by: str


class Subject(msgspec.Struct):
    """The public key and the host names that a node wants a certificate for."""

    public_key: bytes
    hosts: Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=MAX_HOSTS)]


class Recertify(Request[bytes], tag="Recertify"):
    """Asks for a new certificate. The node proves that it holds its key, so its old certificate may have expired."""

    name: str
    role: str
    subject: Subject
    signature: bytes = b""

    def statement(self, listener_key: str) -> bytes:
        """Return the bytes that the node signs. They include the listener's key, so no other manager accepts them."""
        return msgspec.msgpack.encode(("raftctl recertify 1", listener_key, self.name, self.role, self.subject))


class JoinByCode(Request[Admission], tag="Enrol"):
    """Asks to join the cluster with the secret of a join code."""

    secret: bytes
    join_request: JoinRequest = msgspec.field(name="applicant")
    subject: Subject
    apps: tuple[str, ...] = ()
    """The names of the user's apps that the joining node runs."""
    version: str = "0.1.0"
    """The joining node's release. Release 0.1.0 does not send this field."""


class Challenge(Request[bytes], tag="Challenge"):
    """Exchanges nonces, which is the first step in proving that two peers share the cluster's secret."""

    nonce: bytes


class PeerStatus(msgspec.Struct):
    """A peer's description of itself, sent only after the dialler has proved that it has the secret."""

    proof: bytes
    peers: list[str]
    empty_as: str | None
    """An ID for the peer's current spell without a cluster, or None if it has a cluster or is joining one.

    The ID changes with each start and each attempt to join.
    """
    is_member: bool


class Prove(Request[PeerStatus], tag="Prove"):
    """Sends the dialler's proof that it has the cluster's secret. The answer carries the listener's proof."""

    proof: bytes


class JoinBySecret(Request[Admission], tag="Enlist"):
    """Asks to join the cluster as a manager, on a link where `Prove` has succeeded."""

    join_request: JoinRequest = msgspec.field(name="applicant")
    subject: Subject
    apps: tuple[str, ...] = ()
    version: str = "0.1.0"


FromAnonymous = JoinByCode | Challenge | Prove | JoinBySecret | Recertify
