"""The requests that a peer with no certificate may make: to join or form a cluster, and to get a new certificate."""

from typing import Annotated

import msgspec

from statemachine.model.cluster.join import JoinRequest
from statemachine.model.cluster.trust import SignedTrust, Trust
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
    trust: Trust | None = None
    """The latest trust document, unless a manager still runs release 0.1."""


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


class RecertifyUser(Request[bytes], tag="RecertifyUser"):
    """Asks for a user's certificate from the current CA. The user proves that it holds the key in its record."""

    name: str
    public_key: bytes
    signature: bytes = b""

    def statement(self, listener_key: str) -> bytes:
        """Return the bytes that the user signs. They include the listener's key, so no other manager accepts them."""
        return msgspec.msgpack.encode(("raftctl recertify user 1", listener_key, self.name, self.public_key))


class ReadTrust(Request[list[SignedTrust]], tag="ReadTrust"):
    """Returns the next page of the trust documents whose serial numbers are greater than `after`."""

    required_role = "reader"
    after: int
    await_step: int | None = None
    """If set, wait until there is such a document, and the latest has at least this `client_step`.

    A peer with no certificate is answered at once.
    """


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


FromAnonymous = JoinByCode | Challenge | Prove | JoinBySecret | Recertify | RecertifyUser | ReadTrust
