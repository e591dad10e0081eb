"""A manager's identity, and the storage, network and clock that its host provides."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from random import Random

from statemachine.kernel import View
from statemachine.kernel.errors import Invalid, Unavailable
from statemachine.model.cluster import nodes, record as cluster
from statemachine.model.cluster.instances import Instance
from statemachine.protocol.encryption import Key
from statemachine.raft.settings import Settings
from statemachine.raft.storage.interface import Storage
from statemachine.replica.block_storage import BlockStorage, MemoryBlocks
from statemachine.replica.shared_secret import StaticCluster
from transports.address import Address
from transports.certificates import Authority
from transports.link import DialAddress, Link


@dataclass(frozen=True)
class MemberConfig:
    """A manager's identity and addresses, as its data directory records them."""

    id: str
    name: str
    key: str
    """The fingerprint of the manager's public key."""
    address: Address
    incarnation: str
    authority: bytes
    """The certificate of the cluster's CA when the node started. Read `current_authority` instead."""
    tenure: int = 0
    managers: Mapping[str, Address] = field(default_factory=dict)
    """The other managers' addresses by ID, which are used until the replicated state has them."""
    dialled: Mapping[str, Address] = field(default_factory=dict)
    """The addresses through which this node joined, by manager ID."""
    static_cluster: StaticCluster | None = None
    """The `--peers` and their shared secret, if given. The manager admits peers that prove they know the secret."""
    instance: Callable[[], Instance | None] = lambda: None
    """A function that returns the current description of this start of the node."""
    encryption_key: Key | None = None
    """The key of this manager's log, with which it also encrypts the backups that have no passphrase."""

    @property
    def voter(self) -> str:
        """The manager's ID in Raft, which changes each time that the node is promoted again."""
        return nodes.voter_id(self.id, self.tenure)

    def current_authority(self, view: View) -> bytes:
        """Return the certificate of the CA that issues now, as far as this manager knows."""
        stored = view.get(cluster.authority, "")
        return stored.certificate if stored else self.authority


def certify(view: View, public_key: bytes, name: str, role: str, hosts: Iterable[str]) -> bytes:
    """Issue a certificate that is signed by the cluster's CA, whose key is in the replicated state."""
    if (stored := view.get(cluster.authority, "")) is None:
        raise Unavailable("this manager has not been sent the cluster's state yet")
    try:
        return Authority(stored.certificate, stored.key).issue(
            public_key, name, role, nodes.certified_hosts(role, hosts)
        )
    except ValueError as error:
        raise Invalid(f"cannot certify that key: {error}") from None


@dataclass(frozen=True)
class Host:
    """A manager's sources of nondeterminism, apart from the event loop and its clock. The simulator passes its own."""

    storage: Storage
    dial: DialAddress
    dial_unverified: DialAddress
    """A function that opens a link to an address, even if the cluster's CA has not signed its certificate."""
    wall_clock: Callable[[], float]
    random: Random
    settings: Settings = field(default_factory=Settings)
    certify: Callable[[View, bytes, str, str, Iterable[str]], bytes] = certify
    is_certificate_enough: Callable[[Link], bool] = lambda _: True
    """A function that says whether a link's certificate may stand for a manager that the state does not list."""
    blocks: BlockStorage = field(default_factory=MemoryBlocks)
    """Where the file store's blocks are kept."""
