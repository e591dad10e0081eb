"""Who a member is, and what it is given by its host."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from random import Random

from statemachine.raft.settings import Settings
from statemachine.raft.storage import Storage
from statemachine.replica.shared_secret import Pact
from transports.address import Address
from transports.certificates import Authority
from transports.link import Link


@dataclass(frozen=True)
class Profile:
    id: str
    name: str
    address: Address
    incarnation: str
    authority: Authority
    managers: Mapping[str, Address] = field(default_factory=dict)
    """Whom to dial until the state says."""
    pact: Pact | None = None
    """With one, it admits peers that prove the cluster's secret."""
    binding: bytes = b""
    """The hash of its certificate, which those proofs cover."""


@dataclass(frozen=True)
class Host:
    """All that is not deterministic, apart from the loop and its clock. A simulator passes its own."""

    storage: Storage
    dial: Callable[[Address], Awaitable[Link]]
    wall_clock: Callable[[], float]
    random: Random
    settings: Settings = field(default_factory=Settings)
