"""The container network: the cluster's range of IP addresses, and the subnet of it that each node is assigned.

Addresses are parsed here instead of with `ipaddress`, because what that accepts and prints varies between versions of
Python, and all replicas must agree.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, Self

import msgspec
from msgspec.structs import replace

from statemachine.kernel import App, Record, Transaction, View
from statemachine.kernel.errors import Conflict, Invalid
from statemachine.kernel.public import public
from statemachine.kernel.tables import watchable
from statemachine.model import events
from statemachine.model.cluster import nodes
from statemachine.model.jobs import records as jobs
from statemachine.model.texts import quoted

app = App("raftctl.subnets")

ALL = "all"
_MAX_SUBNET_BITS = 14
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = re.compile(r"\.".join([_OCTET] * 4))
_RANGE = re.compile(rf"{_IPV4.pattern}/(3[0-2]|[12]?[0-9])")
_HEXTET = re.compile(r"[0-9a-f]{1,4}")


def is_ip(text: str) -> bool:
    """Return whether `text` is an IPv4 address, or an IPv6 address in lower case and without a zone."""
    head, gap, tail = text.partition("::")
    groups = [group for part in (head, tail) if part for group in part.split(":")]
    is_ipv6 = (len(groups) < 8 if gap else len(groups) == 8) and all(map(_HEXTET.fullmatch, groups))
    return is_ipv6 or _IPV4.fullmatch(text) is not None


class IpRange(NamedTuple):
    """A range of IPv4 addresses, given by its first address and the length of its prefix."""

    start: int
    prefix: int

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.start.to_bytes(4)))}/{self.prefix}"

    @classmethod
    def parse(cls, cidr: str) -> Self | None:
        """Parse CIDR notation. Return None if it is malformed, or if the address is not the first of its range."""
        if (found := _RANGE.fullmatch(cidr)) is None:
            return None
        *octets, prefix = map(int, found.groups())
        start = int.from_bytes(octets)
        return None if start % _size(prefix) else cls(start, prefix)

    def split(self, prefix: int) -> Iterator["IpRange"]:
        """Yield the subnets of this range that have the given prefix length, in order."""
        return (IpRange(start, prefix) for start in range(self.start, self.start + _size(self.prefix), _size(prefix)))


def _size(prefix: int) -> int:
    return 1 << (32 - prefix)


class Network(Record):
    """The settings of the container network. `range` is in CIDR notation."""

    range: str
    prefix: int
    """The prefix length of each node's subnet."""
    in_use: bool
    """Whether any job has ever named an image. Until one does, no node changes its machine's network."""


class Subnet(Record):
    """The part of the container network that is assigned to one node."""

    node: str
    cidr: str
    host: str
    """The node's IP address, to which other nodes send the traffic for this subnet."""


@public
class NetworkInfo(msgspec.Struct, frozen=True):
    """The container network's range, the prefix length of its subnets, and the subnets that are assigned."""

    range: str
    prefix: int
    subnets: dict[str, str]
    """Each node's subnet in CIDR notation, keyed by the node's name."""


DEFAULT_NETWORK = Network("10.210.0.0/16", 24, in_use=False)
networks = watchable(app.table("network", Network), "runner")
subnets = watchable(app.table("subnets", Subnet), "runner")
"""The table of each node's subnet of the container network, keyed by node ID."""
everything = watchable(subnets.index("all", lambda _: ALL), "runner")


def network(view: View) -> Network:
    return view.get(networks, "") or DEFAULT_NETWORK


@app.query(name="describe", role="reader")
def describe(view: View) -> NetworkInfo:
    assigned = sorted((nodes.name_of(view, subnet.node), subnet.cidr) for subnet in view.values(subnets))
    return NetworkInfo(network(view).range, network(view).prefix, dict(assigned))


def mark_in_use(tx: Transaction) -> None:
    if not network(tx).in_use:
        tx.put(networks, "", replace(network(tx), in_use=True))


@app.command(name="configure", role="admin", quota=False)
def configure(tx: Transaction, cidr: str | None, prefix: int | None) -> bool:
    """Change the network's range or its subnet size, and return whether anything changed.

    A change takes back every node's subnet, so it is refused while containers run.
    """
    old = network(tx)
    whole = _parse(old.range if cidr is None else cidr)
    new = replace(old, range=str(whole), prefix=old.prefix if prefix is None else prefix)
    most = min(29, whole.prefix + _MAX_SUBNET_BITS)
    if not whole.prefix <= new.prefix <= most:
        raise Invalid(f"a subnet of {whole} has a prefix from {whole.prefix} to {most}, and not {new.prefix}")
    if new == old:
        return False
    for _, job in tx.find(jobs.active):
        if (job.running or job.outgoing) and _has_had_containers(tx, job):
            raise Conflict(f"job {job.name} has containers in this range.\nStop it first.", code="network_in_use")
    for node_id, _subnet in list(tx.items(subnets)):
        tx.delete(subnets, node_id)
    tx.put(networks, "", new)
    events.record(tx, "node", "network", f"is now {new.range}, in subnets of /{new.prefix}", code="network_changed")
    return True


@app.command(name="assign", role="runner", quota=False)
def assign(tx: Transaction, node_id: str, host: str) -> Subnet:
    """Return the node's subnet, assigning it the first free one if it has none, and record its host address."""
    node = nodes.require(tx, node_id)
    if not is_ip(host):
        raise Invalid("a subnet's traffic goes to an IP address")
    old = tx.get(subnets, node_id)
    subnet = Subnet(node_id, old.cidr if old else _first_free(tx), host)
    if subnet != old:
        tx.put(subnets, node_id, subnet)
        events.record(tx, "node", node.name, f"has the subnet {subnet.cidr}", code="subnet_assigned")
    return subnet


def _has_had_containers(view: View, job: jobs.JobRecord) -> bool:
    return any(spec.container for spec in jobs.specs_of(view, job.name).values())


def _first_free(view: View) -> str:
    plan, taken = network(view), {subnet.cidr for subnet in view.values(subnets)}
    for candidate in map(str, _parse(plan.range).split(plan.prefix)):
        if candidate not in taken:
            return candidate
    raise Conflict(
        f"all {len(taken)} subnets of {plan.range} are assigned. Remove a node, or widen that with `raftctl network`"
    )


def _parse(cidr: str) -> IpRange:
    if (whole := IpRange.parse(cidr.strip(" "))) is None:
        raise Invalid(f"{quoted(cidr)} is not the start of an IPv4 range, such as 10.210.0.0/16")
    if not 8 <= whole.prefix <= 29 or whole.start >> 24 in (0, 127, *range(224, 256)):
        raise Invalid(f"{whole} cannot be the containers' range: it must be unicast, from /8 to /29")
    return whole
