"""Who a member is, and what it is given by its host."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from random import Random

from statemachine.kernel.errors import Invalid, Unavailable
from statemachine.kernel.views import View
from statemachine.model.cluster import nodes, record as cluster
from statemachine.model.cluster.instances import Instance
from statemachine.raft.settings import Settings
from statemachine.raft.storage.interface import Storage
from statemachine.replica.api.shared_secret import StaticCluster
from transports.address import Address
from transports.certificates import Authority
from transports.link import DialAddress


@dataclass(frozen=True)
class MemberConfig:
    id: str
    name: str
    key: str
    """The fingerprint of its key."""
    address: Address
    incarnation: str
    authority: bytes
    """The certificate of the cluster's CA."""
    tenure: int = 0
    managers: Mapping[str, Address] = field(default_factory=dict)
    """Whom to dial until the state says."""
    dialled: Mapping[str, Address] = field(default_factory=dict)
    static_cluster: StaticCluster | None = None
    """With one, it admits peers that prove the cluster's secret."""
    instance: Callable[[], Instance | None] = lambda: None
    """This start of the node, as it is now."""

    @property
    def voter(self) -> str:
        return nodes.voter_id(self.id, self.tenure)


def certify(view: View, public_key: bytes, name: str, role: str, hosts: Iterable[str]) -> bytes:
    if (stored := view.get(cluster.authority, "")) is None:
        raise Unavailable("this manager has not been sent the cluster's state yet")
    try:
        return Authority(stored.certificate, stored.key).issue(public_key, name, role, hosts)
    except ValueError as error:
        raise Invalid(f"cannot certify that key: {error}") from None


@dataclass(frozen=True)
class Host:
    """All that is not deterministic, apart from the loop and its clock. A simulator passes its own."""

    storage: Storage
    dial: DialAddress
    dial_unverified: DialAddress
    """As `dial`, but to whoever is there, certified or not."""
    wall_clock: Callable[[], float]
    random: Random
    settings: Settings = field(default_factory=Settings)
    certify: Callable[[View, bytes, str, str, Iterable[str]], bytes] = certify
