"""Ensures that only one process acts as each node, even if the node's data directory was copied.

Each start of a node is an instance with a random ID, which the data directory records before any other node hears of
it. The cluster records the instance that holds the node's identity. A new instance may take over only if its directory
lists the holder among its earlier instances. When two copies of a directory both start, the first to claim replaces the
holder that they both list, and so the other is refused.

A copy that was taken while the holder ran also lists the holder. The gateway therefore first checks that the holder no
longer answers. Managers also check each other's links, in `replica/consensus/peer_instances.py`.
"""

from statemachine.kernel import App, Record, Transaction, View, costs
from statemachine.kernel.errors import Duplicate
from statemachine.model import events
from statemachine.model.cluster import nodes
from statemachine.model.cluster.instances import Instance
from transports.address import Address

app = App("raftctl.identity")

MAX_ID = 64


class Holder(Record):
    """The record of which instance, or start of a node, currently acts as that node."""

    instance: str
    address: Address
    generation: int
    """A number that grows with each new holder.

    A manager compares it with the one in a peer's handshake, to tell whether its own state is out of date.
    """


holders = app.table("holders", Holder)
"""The table of which instance, or start of a node, currently acts as each node. It is keyed by node ID."""


def may_take_over(holder: Holder, instance: Instance) -> bool:
    """Return whether `instance` is the holder, or was started from a data directory that lists the holder."""
    return holder.instance == instance.id or holder.instance in instance.earlier


def conflicting_holder(view: View, node_id: str, instance: Instance | None) -> Holder | None:
    """Return the node's holder if it proves that `instance` runs on an outdated copy, or else None.

    The state may be behind the log, so a holder of an earlier generation than the instance's proves nothing.
    """
    holder = view.get(holders, node_id)
    if holder is None or instance is None or holder.generation < instance.generation:
        return None
    return None if may_take_over(holder, instance) else holder


@costs.estimate(100)
@app.command(name="claim", quota=False)
def claim(tx: Transaction, node_id: str, instance: Instance) -> Holder:
    """Make `instance` the holder of a node's identity if it may take over. Return the holder, whichever it now is."""
    node, former = nodes.require(tx, node_id), tx.get(holders, node_id)
    if former and (former.instance == instance.id or not may_take_over(former, instance)):
        return former
    generation = max(former.generation if former else 0, min(instance.generation, 2**48)) + 1
    holder = Holder(instance.id[:MAX_ID], instance.address, generation)
    tx.put(holders, node_id, holder)
    if former and not instance.in_place:
        # The node gets no task until it registers again, by when it has given up the former holder's tasks.
        why = f"it has started at {instance.address}, after a reboot or on a copy of its data directory"
        if not (node.state is nodes.NodeState.READY and nodes.transition(tx, node, nodes.NodeState.JOINING, why)):
            events.record(tx, "node", node.name, why.removeprefix("it "), code="node_identity_changed")
    return holder


def already_running(name: str, address: Address | None) -> Duplicate:
    """Build the error for a copy of a node that is refused because the original still answers at `address`."""
    return refusal(name, f"is already running at {address}, on another copy of this data directory")


def superseded(name: str, holder: Holder) -> Duplicate:
    """Build the error for a copy of a node that is refused because another copy has taken over."""
    return refusal(name, f"has since been started at {holder.address}, on another copy of this data directory")


def refusal(name: str, cause: str) -> Duplicate:
    """Build the error that refuses a copy of a node's data directory, with advice on what to do instead."""
    return Duplicate(
        f"node {name} {cause}. This copy cannot be used.\n"
        "To add this machine as a new node, delete this data directory and run `raftctl join`. "
        "To move a node, stop it before you copy its directory."
    )
