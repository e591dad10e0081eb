"""The requests that a peer with no certificate may make: to join, to form a cluster, and to be certified again."""

from typing import Annotated

import msgspec

from statemachine.model.cluster.join import JoinRequest
from statemachine.protocol.rpc import Request
from transports.address import Address

MAX_HOSTS = 32


class Admission(msgspec.Struct):
    name: str
    role: str
    incarnation: str
    authority: bytes
    certificate: bytes
    managers: dict[str, Address]
    admitted_by: str


class Subject(msgspec.Struct):
    """What a node wants certified."""

    public_key: bytes
    hosts: Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=MAX_HOSTS)]


class Recertify(Request[bytes], tag="Recertify"):
    """A new certificate, for a node that proves it holds its key. It needs no valid one for that."""

    name: str
    role: str
    subject: Subject
    signature: bytes = b""

    def statement(self, listener_key: str) -> bytes:
        """What is signed. It is good with one manager only."""
        return msgspec.msgpack.encode(("raftctl recertify 1", listener_key, self.name, self.role, self.subject))


class JoinByCode(Request[Admission], tag="Enrol"):
    secret: bytes
    join_request: JoinRequest = msgspec.field(name="applicant")
    subject: Subject
    apps: tuple[str, ...] = ()
    """The names of the user's apps that it runs."""
    version: str = "0.1.0"
    """Its release. That one does not say."""


class Challenge(Request[bytes], tag="Challenge"):
    """The first step between peers that share a secret: each gives a nonce."""

    nonce: bytes


class PeerStatus(msgspec.Struct):
    """What a peer says of itself, once the asker has proved that it has the secret."""

    proof: bytes
    peers: list[str]
    empty_as: str | None
    """While it has no cluster and is not joining one, an ID that changes with each start and each attempt to join."""
    is_member: bool


class Prove(Request[PeerStatus], tag="Prove"):
    proof: bytes


class JoinBySecret(Request[Admission], tag="Enlist"):
    """As `JoinByCode`, on a link where the secret has been proved."""

    join_request: JoinRequest = msgspec.field(name="applicant")
    subject: Subject
    apps: tuple[str, ...] = ()
    version: str = "0.1.0"


FromAnonymous = JoinByCode | Challenge | Prove | JoinBySecret | Recertify
