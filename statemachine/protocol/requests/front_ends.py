"""The requests with which a front end learns about its manager. It sends its callers' requests as any client does."""

import msgspec

from statemachine.protocol.rpc import Request
from transports.address import Address

STATE_INTERVAL = 1.0
"""The longest wait for an answer to `NextManagerState`, so that silence shows a manager to be frozen."""


class ManagerState(msgspec.Struct, frozen=True):
    """What one manager believes, with or without a quorum. Nodes are given by ID."""

    cluster: str
    node: str
    leader: str | None
    term: int
    revision: int
    trust_serial: int


class NextManagerState(Request[ManagerState], tag="NextManagerState"):
    """Returns the manager's state as soon as its leader or term is not the `known` one, or else after an interval."""

    known: ManagerState


class ManagerInfo(msgspec.Struct, frozen=True):
    """One of the cluster's managers."""

    id: str
    name: str
    address: Address | None
    etcd_url: str | None
    is_voter: bool


class Managers(msgspec.Struct, frozen=True):
    """The cluster's managers, and the state of the one that answers. Sizes are in bytes."""

    members: list[ManagerInfo]
    state: ManagerState
    applied_index: int
    size: int
    quota: int
    is_full: bool
    """Whether the quota is so nearly reached that a put may be refused."""


class DescribeManagers(Request[Managers], tag="DescribeManagers"):
    """Returns the managers as the gateway's own replica has them."""

    required_role = "reader"
    with_sizes: bool = True
    """The gateway clears this for a user who has prefixes, to whom the sizes would show others' writes."""


class CertifyFrontEnd(Request[tuple[bytes, bytes]], tag="CertifyFrontEnd"):
    """Returns a server's certificate for these hosts, and the certificates of the CAs that clients may have."""

    public_key: bytes
    hosts: tuple[str, ...]


FromFrontEnd = NextManagerState | DescribeManagers | CertifyFrontEnd
