"""Nodes: one record each, from joining until removal."""

import enum

from msgspec.structs import replace

from statemachine.kernel.app import App
from statemachine.kernel.errors import Conflict, NotFound
from statemachine.kernel.forms import Form
from statemachine.kernel.records import Record
from statemachine.kernel.transaction import Transaction
from statemachine.kernel.views import View
from statemachine.model import cluster, sessions
from statemachine.model.names import by_id_prefix
from statemachine.model.resources import Resources
from transports.address import Address

app = App("raftctl.nodes")

MANAGER = "manager"


class NodeState(enum.StrEnum):
    JOINING = "joining"
    READY = "ready"
    STOPPED = "stopped"
    DOWN = "down"


TRANSITIONS = {
    NodeState.JOINING: {NodeState.READY},
    NodeState.READY: {NodeState.READY, NodeState.STOPPED, NodeState.DOWN},
    NodeState.STOPPED: {NodeState.READY, NodeState.DOWN},
    NodeState.DOWN: {NodeState.READY},
}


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
    """The hash of the join code that let it in."""
    version: str = ""
    labels: tuple[tuple[str, str], ...] = ()
    capacity: Resources = Resources()
    used: Resources = Resources()
    tasks: int = 0

    @property
    def free(self) -> Resources:
        return self.capacity - self.used

    @property
    def is_gone(self) -> bool:
        """Whether its tasks count as lost."""
        return self.state is NodeState.DOWN or self.leaving


class Vocabulary(Record):
    """The commands that a manager's code has, by name."""

    commands: tuple[tuple[str, Form], ...]


class Tombstone(Record):
    name: str


nodes = app.table("nodes", Node)
by_id = nodes.index("id", lambda node: node.id)
by_name = nodes.index("name", lambda node: node.name)
by_role = nodes.index("role", lambda node: node.role)
stranding_tasks = nodes.index("stranding_tasks", lambda node: (node.is_gone and node.tasks > 0) or None)
vocabularies = app.table("vocabularies", Vocabulary)
removed = app.table("removed", Tombstone)


def named(view: View, name: str) -> Node | None:
    return next((node for _, node in view.find(by_name, name)), None)


@app.query
def resolve(view: View, reference: str) -> Node:
    """The node with this name, or with this unique prefix of an ID."""
    if node := named(view, reference):
        return node
    if any(tombstone.name == reference for tombstone in view.values(removed)):
        raise NotFound(f"the node {reference} has been removed")
    return by_id_prefix(view, by_id, "node", reference)


def managers(view: View) -> list[Node]:
    return [node for _, node in view.find(by_role, MANAGER)]


def name_of(view: View, node_id: str) -> str:
    node = view.get(nodes, node_id) or view.get(removed, node_id)
    return node.name if node else node_id


def require(view: View, node_id: str) -> Node:
    if (node := view.get(nodes, node_id)) is None:
        raise NotFound(f"node {name_of(view, node_id)} is not in the cluster")
    return node


def save(tx: Transaction, node: Node) -> None:
    """Store a node, and keep the cluster's count of READY cores in step."""
    old = tx.get(nodes, node.id)
    tx.put(nodes, node.id, node)
    if gained := _ready_millicores(node) - _ready_millicores(old):
        whole = cluster.get(tx)
        cluster.put(tx, replace(whole, ready_millicores=whole.ready_millicores + gained))


def move(tx: Transaction, node: Node, state: NodeState) -> bool:
    """Change a node's state if it may change so, and return whether it did."""
    allowed = state in TRANSITIONS[node.state]
    if allowed:
        save(tx, replace(node, state=state))
    return allowed


@app.command(quota=False)
def register(
    tx: Transaction,
    node_id: str,
    address: Address,
    version: str,
    capacity: Resources,
    labels: tuple[tuple[str, str], ...],
) -> int:
    """A node's runner is up. Starts its session, and returns the session's TTL."""
    node = replace(require(tx, node_id), address=address, version=version, capacity=capacity, labels=labels)
    move(tx, node, NodeState.READY)
    ttl = cluster.get(tx).node_ttl
    sessions.start(tx, node_id, ttl)
    return ttl


@app.command(quota=False)
def declare(tx: Transaction, node_id: str, vocabulary: Vocabulary) -> None:
    require(tx, node_id)
    tx.put(vocabularies, node_id, vocabulary)


@app.command(quota=False)
def stop(tx: Transaction, node_id: str) -> None:
    """A node's daemon is stopping. It is given no more tasks, and keeps those it has for the longest TTL."""
    if move(tx, require(tx, node_id), NodeState.STOPPED):
        sessions.start(tx, node_id, sessions.MAX_TTL)
        ready = [node for node in managers(tx) if node.state is NodeState.READY]
        if 2 * len(ready) <= len(managers(tx)):  # With the quorum gone, these could not say that they stop too.
            for node in ready:
                sessions.prolong(tx, node.id, sessions.MAX_TTL)


@app.command(quota=False)
def leave(tx: Transaction, node_id: str) -> None:
    """Begin to remove a node. The leader takes leavers out of the voters one at a time, and then proposes `forget`."""
    node = require(tx, node_id)
    if all(manager.id == node_id or manager.leaving for manager in managers(tx)):
        raise Conflict(f"{node.name} is the only manager that is not being removed")
    save(tx, replace(node, leaving=True))


@app.command(quota=False)
def forget(tx: Transaction, node_id: str) -> None:
    """Finish removing a node, once its tasks have been given up. Its ID can never be used again."""
    node = tx.get(nodes, node_id)
    if node and node.leaving and not node.tasks:
        tx.delete(nodes, node_id)
        tx.delete(vocabularies, node_id)
        tx.put(removed, node_id, Tombstone(node.name))


def _ready_millicores(node: Node | None) -> int:
    return node.capacity.millicores if node and node.state is NodeState.READY and not node.leaving else 0
