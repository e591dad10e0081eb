"""Nodes: one record each, from joining until removal."""

import enum
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec.structs import replace

from statemachine.kernel.app import App
from statemachine.kernel.commands import StoredAs
from statemachine.kernel.errors import Invalid, NotFound, TooLarge
from statemachine.kernel.records import Record
from statemachine.kernel.signatures import Signature
from statemachine.kernel.tables import watchable
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model import events
from statemachine.model.cluster import record as cluster
from statemachine.model.names import by_id_prefix
from statemachine.model.resources import Resources
from statemachine.model.texts import quoted
from transports.address import Address

app = App("raftctl.nodes")

MANAGER, RUNNER = "manager", "runner"
MAX_LABELS = 64
MAX_LABEL = 256

Labels = tuple[tuple[str, str], ...]
ReportedError = Annotated[str | None, StoredAs("trouble")]


class NodeState(enum.StrEnum):
    JOINING = "joining"
    READY = "ready"
    STOPPED = "stopped"
    DOWN = "down"


TRANSITIONS = {
    NodeState.JOINING: {NodeState.READY, NodeState.STOPPED, NodeState.DOWN},
    NodeState.READY: {NodeState.JOINING, NodeState.STOPPED, NodeState.DOWN},
    NodeState.STOPPED: {NodeState.JOINING, NodeState.READY, NodeState.DOWN},
    NodeState.DOWN: {NodeState.JOINING, NodeState.READY},
}
"""A node whose runner is up is JOINING for as long as the cluster has not reached its address."""


class Drain(Record):
    deadline: int | None
    """When its batch tasks are stopped. None once they have been."""
    until_restart: bool = False
    with_disks: bool = False


class DriverStatus(Record):
    """How a node stands with one of the drivers that not every node has."""

    driver: str
    state: Literal["lacking", "starting", "failing", "ready"]
    why: str | None = None


class Node(Record):
    id: str
    name: str
    key: str
    """The fingerprint of its public key."""
    address: Address | None = None
    role: str = MANAGER
    state: NodeState = NodeState.JOINING
    leaving: bool = False
    """An operator has removed it, and the other managers have yet to stop counting its vote."""
    code: str = ""
    """The hash of the join code that let it in, until it has first registered."""
    demoting: bool = False
    """An operator has demoted it, and it may still vote."""
    tenure: int = 0
    """How often it has been demoted."""
    cordoned: bool = False
    drain: Drain | None = None
    """With this it is cordoned too, and its tasks are moved away."""
    embedded: bool = False
    """It is a replica inside another program, and so can only be a manager."""
    user: str = ""
    """Whom its daemon runs as."""
    error: str | None = msgspec.field(name="trouble", default=None)
    """Why its address could not be reached."""
    version: str = ""
    own_labels: Labels = ()
    """What it was started with."""
    relabelled: tuple[tuple[str, str | None], ...] = ()
    """What operators have set or, with None, taken away. This goes before its own."""
    capacity: Resources = Resources()
    used: Resources = Resources()
    tasks: int = 0
    driver_statuses: tuple[DriverStatus, ...] = msgspec.field(name="abilities", default=())

    def driver_status(self, driver: str) -> DriverStatus:
        """Until it has said, it is taken to be starting."""
        return next((each for each in self.driver_statuses if each.driver == driver), DriverStatus(driver, "starting"))

    @property
    def voter(self) -> str:
        return voter_id(self.id, self.tenure)

    @property
    def labels(self) -> dict[str, str]:
        merged = dict(self.own_labels) | dict(self.relabelled)
        return {key: value for key, value in sorted(merged.items()) if value is not None}

    @property
    def shown_state(self) -> str:
        if self.cordoned and self.state is NodeState.READY:
            return "draining" if self.drain and self.tasks else "cordoned"
        return self.state.value

    @property
    def gives_up_vote(self) -> bool:
        return self.leaving or self.demoting

    @property
    def free(self) -> Resources:
        return self.capacity - self.used

    @property
    def is_gone(self) -> bool:
        """Whether its tasks count as lost."""
        return self.state is NodeState.DOWN or self.leaving


class CommandSet(Record):
    """The commands that a manager's code has, by name."""

    commands: tuple[tuple[str, Signature], ...]


class Tombstone(Record):
    name: str


nodes = watchable(app.table("nodes", Node), "admin")
by_name = nodes.index("name", lambda node: node.name)
by_role = nodes.index("role", lambda node: node.role)
by_address = nodes.index("address", lambda node: node.address and str(node.address))
gone_with_tasks = nodes.index("stranding_tasks", lambda node: (node.is_gone and node.tasks > 0) or None)
command_sets = app.table("vocabularies", CommandSet)
removed = app.table("removed", Tombstone)
_removed_by_name = removed.index("name", lambda tombstone: tombstone.name)


def voter_id(node_id: str, tenure: int) -> str:
    """What Raft knows a manager by. A demoted one drops its log and votes, so it must come back as someone else."""
    return f"{node_id}.{tenure}" if tenure else node_id


def id_of(voter: str) -> str:
    return voter.partition(".")[0]


def is_outdated(view: View, voter: str) -> bool:
    """Whether the manager that went by `voter` has been demoted since."""
    node = view.get(nodes, id_of(voter))
    return node is not None and voter in (voter_id(node.id, tenure) for tenure in range(node.tenure))


def named(view: View, name: str) -> Node | None:
    return next((node for _, node in view.find(by_name, name)), None)


@app.query(name="resolve", role="reader")
def resolve(view: View, reference: str) -> Node:
    """The node with this name, or with this unique prefix of an ID."""
    if node := named(view, reference):
        return node
    if next(view.find(_removed_by_name, reference), None):
        raise NotFound(f"the node {reference} has been removed", code="node_removed")
    return by_id_prefix(view, nodes, "node", reference)


def managers(view: View) -> list[Node]:
    return [node for _, node in view.find(by_role, MANAGER)]


def manager_addresses(view: View) -> dict[str, Address]:
    return {node.id: node.address for node in managers(view) if node.address}


def name_of(view: View, node_or_voter: str) -> str:
    node_id = id_of(node_or_voter)
    node = view.get(nodes, node_id) or view.get(removed, node_id)
    return node.name if node else node_id


def require(view: View, node_id: str) -> Node:
    if (node := view.get(nodes, node_id)) is None:
        raise NotFound(f"node {name_of(view, node_id)} is not in the cluster", code="node_not_in_cluster")
    return node


def save(tx: Transaction, node: Node) -> None:
    """Store a node, and keep what the cluster counts of its nodes in step."""
    old = tx.get(nodes, node.id)
    tx.put(nodes, node.id, node)
    if old is None or _standing(old) != _standing(node):
        whole = cluster.get(tx)
        ready = whole.ready_millicores + _ready_millicores(node) - _ready_millicores(old)
        cluster.put(tx, replace(whole, ready_millicores=ready, node_changes=whole.node_changes + 1))


def transition(tx: Transaction, node: Node, state: NodeState, why: str) -> bool:
    """Change a node's state if it may change so, and return whether it did."""
    allowed = state in TRANSITIONS[node.state]
    if allowed:
        save(tx, replace(node, state=state))
        events.record(tx, "node", node.name, f"is {state}: {why}")
    return allowed


def check_labels(labels: Iterable[tuple[str, str | None]]) -> None:
    for number, (key, value) in enumerate(labels):
        if number == MAX_LABELS or len(key) > MAX_LABEL or len(value or "") > MAX_LABEL:
            raise TooLarge(f"a node may have {MAX_LABELS} labels, with keys and values of {MAX_LABEL} characters")
        if not key or "=" in key:
            raise Invalid(f"{quoted(key, 200)} cannot name a label")
        if key == "node":
            raise Invalid("a label cannot be called `node`: that constraint matches the node's name")


@app.command(name="declare", quota=False)
def declare(tx: Transaction, node_id: str, vocabulary: CommandSet) -> None:
    if require(tx, node_id).role == MANAGER:
        tx.put(command_sets, node_id, vocabulary)


@app.command(name="cordon", role="admin", quota=False)
def cordon(tx: Transaction, reference: str, cordoned: bool) -> None:
    """A cordoned node keeps its tasks, and is given no more."""
    node = resolve(tx, reference)
    if node.cordoned != cordoned:
        save(tx, replace(node, cordoned=cordoned, drain=None))
        events.record(tx, "node", node.name, "was cordoned" if cordoned else "was uncordoned")


@app.command(name="label", role="admin", quota=False)
def label(tx: Transaction, reference: str, changes: tuple[tuple[str, str | None], ...]) -> None:
    node = resolve(tx, reference)
    check_labels(changes)
    merged, own = dict(node.relabelled) | dict(changes), dict(node.own_labels)
    relabelled = tuple((key, merged[key]) for key in sorted(merged) if merged[key] is not None or key in own)
    check_labels(relabelled)
    if relabelled != node.relabelled:
        save(tx, replace(node, relabelled=relabelled))
        events.record(tx, "node", node.name, f"was relabelled: {', '.join(key for key, _ in changes)}")


def _ready_millicores(node: Node | None) -> int:
    is_open = node and node.state is NodeState.READY and not (node.leaving or node.cordoned)
    return node.capacity.millicores if node and is_open else 0


def _standing(node: Node) -> tuple[object, ...]:
    availability = node.state, node.leaving, node.cordoned, node.drain
    return *availability, node.capacity, node.own_labels, node.relabelled, node.user, node.driver_statuses
